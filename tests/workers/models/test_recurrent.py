"""The qwen35 family: files from llama.cpp's converter, through real engines."""

import gguf
import msgspec
import pytest
import torch

from support.engines.engine import complete, make_scheduler, plan_for, request, start_engine
from support.engines.loading import listed_bytes, load_rank
from support.engines.memory import tensors_in
from support.kernels.emulator import EmulatedKernels
from support.models.tiny import quantised, tiny_model
from tandem.cluster.config import Config
from tandem.cluster.planning.models import Models
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.workers.actors.rank import Rank
from tandem.workers.checkpoint.base import CheckpointError, TensorInfo
from tandem.workers.device.devices import kernels_for
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.drafters.base import Drafter
from tandem.workers.layers.base import RowParallelLinear
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.weights.loader import WeightLoader

MERGED, SEPARATE = 0, 1  # The variants differ in tensor layout.
KINDS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen35")


@pytest.fixture(scope="module")
def mixed(model):
    """Only F16 fits the convolutions' four columns. A rank's share of a Q4_K `ssm_out` cuts through blocks."""
    return quantised(model, ["Q4_K", "Q8_0", "Q4_K", "F16"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        (MERGED, dict(devices=1)),
        (MERGED, dict(devices=2)),
        (MERGED, dict(devices=4)),
        (MERGED, dict(devices=3, split_mode="layer")),
        (SEPARATE, dict(devices=2, tensor_split=(3, 1))),
        (SEPARATE, dict(devices=5)),  # This is one more rank than key heads.
        (SEPARATE, dict(devices=4, split_mode="auto", tensor_parallel_size=2)),
    ],
    ids=str,
)
def test_gguf_matches_transformers(variant, layout, kind):
    model = tiny_model("qwen35", variant)
    assert ("blk.0.attn_qkv_gate.weight" in open_checkpoint(model.gguf).tensors) == (variant == MERGED)
    cases = model.cases * 2  # The second half takes over used slots.
    with start_engine(model.gguf, kind=kind, **layout) as engine:
        assert len(engine.plan.shards) == layout["devices"]
        completions = complete(engine, [request(case.prompt, len(case.tokens), logprobs=5) for case in cases])
    for case, completion in zip(cases, completions, strict=True):
        assert completion.tokens == case.tokens
        for ours, expected in zip(completion.logprobs, case.top_logprobs, strict=True):
            assert ours.top_logprobs == pytest.approx(expected, abs=1e-3 if kind == "cpu" else 0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_a_preempted_request_goes_on_with_transformers_tokens(model, kind):
    """The younger is nearer to its end, and takes the last page. It finishes second only if it is preempted."""
    case = model.cases[2]
    with start_engine(model.gguf, kind=kind, ctx_size=5 * 64, limits=dict(prefill_chunk=256)) as engine:
        outputs = list(engine.stream([request(case.prompt, 16), request(case.prompt + case.tokens[:3], 13)]))
    assert [index for index, output in outputs if output.finish] == [0, 1]
    for index, expected in enumerate([case.tokens, case.tokens[3:]]):
        assert [token for i, output in outputs if i == index for token in output.tokens] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_dense_drafter_changes_no_bit_of_a_split_quantised_model(model, mixed, kind):
    requests = [request(case.prompt, 12, logprobs=2, temperature=3.0, seed=1) for case in model.cases[:3]]
    results = []
    for draft in (None, tiny_model("qwen3").gguf):
        with start_engine(mixed, draft, devices=2, tensor_split=(3, 5), kind=kind) as engine:
            results.append([complete(engine, [each])[0] for each in requests])
    plain, drafted = ([(each.tokens, each.logprobs) for each in result] for result in results)
    assert drafted == plain
    assert sum(each.drafted for each in results[1]) > sum(each.accepted for each in results[1]) > 0


class ScriptedDrafter(Drafter):
    """Knows each slot's text, and spoils every draft from its token number `right` on."""

    def __init__(self, texts, right):
        self.texts, self.right, self.lengths = texts, right, {}

    def add_sequence(self, arrival):
        self.lengths[arrival.slot] = 0

    def append_tokens(self, slot, tokens):
        self.lengths[slot] += len(tokens)

    def propose(self, ask):
        # The last token is never drafted, so that every sequence ends with a step of one row.
        true = {slot: self.texts[slot][self.lengths[slot] : -2][:count] for slot, count in ask.lengths.items()}
        return {slot: [token ^ (i >= self.right) for i, token in enumerate(draft)] for slot, draft in true.items()}

    def remove_sequence(self, slot):
        pass


@pytest.mark.parametrize("kind", KINDS)
def test_with_a_drafter_that_is_right_for_exactly_a_tokens_all_state_is_plain_decodings(
    model, mixed, kind, monkeypatch
):
    plan, prompts, count = plan_for(mixed, kind=kind, ngram=True), [case.prompt for case in model.cases[:3]], 14
    kernels, caches, states = kernels_for(torch.device("cuda:0" if kind == "cuda" else kind), 1), {}, {}
    for name, seen, place in (("paged_attention", caches, 1), ("delta_rule", states, 2)):

        def watched(*arguments, operation=getattr(kernels, name), seen=seen, place=place):  # noqa: B008
            seen[id(arguments[place])] = arguments[place]
            return operation(*arguments)

        monkeypatch.setattr(kernels, name, watched)
    runner = Rank(plan, 0, kernels, Collectives()).runner

    def run(drafter):
        scheduler, outputs, pages = (
            make_scheduler(plan.engine_config, plan.ctx_size, drafter),
            [],
            [[] for _ in prompts],
        )
        for slot, prompt in enumerate(prompts):
            scheduler.add(msgspec.structs.replace(request(prompt, count, logprobs=3), id=slot))
        while scheduled := scheduler.schedule():
            for grant in scheduled.step.page_table_updates:
                pages[grant.slot] += grant.pages
            outputs += scheduler.update_from_output(scheduled, *runner.launch(scheduled.step).wait())
        memory = []
        for slot, prompt in enumerate(prompts):
            end = len(prompt) + count - 1
            memory += [cache[pages[slot]].movedim(3, 1).flatten(0, 1)[:end] for cache in caches.values()]
            for state in states.values():
                window = torch.arange(end - 3, end) % state.inputs.shape[1]
                memory += [state.matrices[slot], state.committed[slot], state.inputs[slot, window]]
        own = [[each for each in outputs if each.id == slot] for slot in range(len(prompts))]
        texts = [prompt + [token for each in own[slot] for token in each.tokens] for slot, prompt in enumerate(prompts)]
        logprobs = [[row for each in steps for row in each.logprobs] for steps in own]
        return texts, logprobs, torch.cat([each.flatten().float() for each in memory]), outputs

    texts, logprobs, memory, _ = run(None)
    assert (len(caches), len(states)) == (1, 3)
    for right in range(plan.engine_config.draft_max + 1):
        drafted = run(ScriptedDrafter(texts, right))
        assert {each.accepted for each in drafted[3] if each.drafted == plan.engine_config.draft_max} == {right}
        assert drafted[:2] == (texts, logprobs)
        assert drafted[2].equal(memory)


def test_the_ranks_ranges_of_columns_add_up_to_the_gguf_packages_matmul(mixed):
    plan, architecture = plan_for(mixed, devices=3), describe(open_checkpoint(mixed))
    output = next(layer[0].out_proj for layer in architecture.layers[:3] if layer[0].out_proj.format.block == 256)
    stored = next(each for each in gguf.GGUFReader(mixed).tensors if each.name == output.name)
    x, total = torch.randn(2, output.shape[1], generator=torch.Generator().manual_seed(0)), 0
    for shard in plan.shards:
        runs = shard.slices[output.name].column_ranges
        assert len(runs) == 2 and any(edge % 256 for edge in runs[0])
        loader = WeightLoader(architecture.checkpoint, shard.slices, ReferenceKernels())
        total += RowParallelLinear(output, loader)(torch.cat([x[:, slice(*run)] for run in runs], 1), False)
    torch.testing.assert_close(total, x @ torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)).T)


def test_the_plan_counts_what_a_gpu_rank_loads(mixed):
    plan, architecture = plan_for(mixed, devices=3, kind="cuda", ngram=True), describe(open_checkpoint(mixed))
    for shard in plan.shards:
        model = load_rank(architecture, plan, shard, EmulatedKernels())
        assert listed_bytes(model.kv_cache) == shard.cache_bytes
        held = tensors_in(model, {id(model.kv_cache), id(architecture.layers[3][0].rope.inv_freq)})
        # Frequencies and lists of columns are small enough to come out of scratch.
        assert sum(each.nbytes for each in held if each.dtype != torch.int64) == shard.weight_bytes + shard.cache_bytes


def changed(model, metadata, tensors):
    checkpoint = open_checkpoint(model.gguf)
    metadata = {key if "general" in key else f"qwen35.{key}": value for key, value in metadata.items()}
    checkpoint.metadata, checkpoint.tensors = {**checkpoint.metadata, **metadata}, {**checkpoint.tensors, **tensors}
    return checkpoint


MTP = {
    "blk.4.nextn.eh_proj.weight": TensorInfo((256, 512), "Q8_0"),
    "blk.4.attn_norm.weight": TensorInfo((256,), "F32"),
}


def test_an_mtp_block_is_left_out_and_layers_may_be_given_by_interval(model):
    keys = {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": []}
    ours, plain = (describe(each).layers for each in (changed(model, keys, MTP), open_checkpoint(model.gguf)))
    assert [layer[0].weights for layer in ours] == [layer[0].weights for layer in plain]


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "clip"}, {}, "is a vision projector"),
        ({}, MTP, "blk.4.attn_norm.weight belongs to a variant"),
        ({"nextn_predict_layers": 4}, {}, "leaves none of the 4 blocks"),
        ({"attention.recurrent_layers": [True]}, {}, "must list all 4 layers"),
        ({"ssm.group_count": 5}, {}, "16 linear value heads cannot share 5 key heads"),
        ({"ssm.inner_size": 1024}, {}, "one head size.*32 and 64"),
    ],
)
def test_a_file_we_would_misread_is_refused_by_name(model, metadata, tensors, cause):
    with pytest.raises(CheckpointError, match=f"model.gguf: .*{cause}"):
        describe(changed(model, metadata, tensors))


def test_a_recurrent_model_is_refused_as_a_drafter_before_anything_starts(model):
    with pytest.raises(CheckpointError, match="a qwen35 model cannot be a draft-simple drafter"):
        Models(Config(model=str(model.gguf), model_draft=str(model.gguf)))
