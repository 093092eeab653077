"""The deepseek4 family: files from llama.cpp's converter, and in ds4's dialect, through real engines."""

import statistics

import msgspec
import pytest
import torch

from support.engines.engine import Completion, complete, make_scheduler, plan_for, request, start_engine
from support.engines.loading import listed_bytes, load_rank
from support.engines.memory import tensors_in
from support.kernels.emulator import EmulatedKernels
from support.models.deepseek import tiny_deepseek
from tandem.workers.actors.rank import Rank
from tandem.workers.checkpoint.base import CheckpointError, TensorInfo
from tandem.workers.device.devices import kernels_for
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.drafters.base import Drafter
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint

KINDS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LAYOUTS = {
    "one device": dict(devices=1),
    "a pair": dict(devices=2),
    "2 tiers of 2": dict(devices=4, split_mode="auto", tensor_parallel_size=2),
    "4 tiers of 2": dict(devices=8, split_mode="auto", tensor_parallel_size=2),
    "more ranks than groups of heads": dict(devices=5),
}
QUICK = {("llama.cpp", "one device"), ("ds4", "a pair"), ("widened", "2 tiers of 2")}


def requests_for(cases, **options):
    return [request(case.prompt, len(case.tokens), logprobs=5, **options) for case in cases]


def assert_is_transformers(cases, completions):
    for case, completion in zip(cases, completions, strict=True):
        assert completion.tokens == case.tokens
        for ours, expected in zip(completion.logprobs, case.top_logprobs, strict=True):
            assert ours.top_logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("dialect", "layout"),
    [
        pytest.param(dialect, layout, marks=() if (dialect, layout) in QUICK else pytest.mark.slow)
        for dialect in ("llama.cpp", "ds4", "widened")
        for layout in LAYOUTS
    ],
)
def test_gguf_matches_transformers(dialect, layout, monkeypatch):
    if dialect != "widened":  # The compiled kernels round a quantised matrix's inputs to 8 bits.
        monkeypatch.setenv("TANDEM_KERNELS", "reference")
    model, options = tiny_deepseek(dialect), LAYOUTS[layout]
    # Chunks end inside compressed spans of 4 and of 128, and the fourth request takes over a used slot.
    with start_engine(model.gguf, limits=dict(prefill_chunk=101, parallel=3), **options) as engine:
        width = options.get("tensor_parallel_size", options["devices"])
        assert [len(tier.ranks) for tier in engine.plan.tiers] == [width] * (options["devices"] // width)
        assert_is_transformers(model.cases[::-1], complete(engine, requests_for(model.cases[::-1])))


def assert_is_near_transformers(cases, completions):
    """In half precision a near tie among experts or entries may flip, and the text then diverges."""
    errors = []
    for case, completion in zip(cases, completions, strict=True):
        for ours, token, logprobs, expected in zip(
            completion.tokens, case.tokens, completion.logprobs, case.top_logprobs, strict=False
        ):
            errors.append(max(abs(a - b) for a, b in zip(logprobs.top_logprobs, expected, strict=True)))
            if ours != token:
                break
    print("errors of log-probabilities:", *(f"{each:.3f}" for each in errors))
    assert len(errors) > 0.6 * sum(len(each.tokens) for each in completions)
    assert statistics.median(errors) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dialect", "layout"), [("llama.cpp", "one device"), ("ds4", "a pair"), ("llama.cpp", "2 tiers of 2")]
)
def test_a_gpu_is_near_transformers(dialect, layout):
    model = tiny_deepseek(dialect)
    with start_engine(model.gguf, kind="cuda", limits=dict(prefill_chunk=101), **LAYOUTS[layout]) as engine:
        assert_is_near_transformers(model.cases, complete(engine, requests_for(model.cases)))


@pytest.mark.slow
def test_the_emulated_gpu_is_near_transformers():
    model = tiny_deepseek()
    engine = InProcess(model, "cuda", EmulatedKernels(), limits=dict(prefill_chunk=101, eager=True))
    requests = [request(case.prompt, 10, logprobs=5) for case in model.cases[1:3]]
    assert_is_near_transformers(model.cases[1:3], engine.complete(engine.scheduler(), requests))


def test_the_plan_counts_what_a_gpu_rank_loads():
    gguf = tiny_deepseek("ds4").gguf
    plan, architecture = plan_for(gguf, devices=3, kind="cuda", ngram=True), describe(open_checkpoint(gguf))
    for shard in plan.shards:
        model = load_rank(architecture, plan, shard, EmulatedKernels())
        assert listed_bytes(model.kv_cache) == shard.cache_bytes
        # Frequencies and lists of columns are small enough to come out of scratch.
        held = tensors_in(model, {id(layer[0].inner.inv_freq) for layer in architecture.layers})
        assert sum(each.nbytes for each in held if each.dtype != torch.int64) == shard.weight_bytes + shard.cache_bytes


def test_the_two_dialects_have_their_own_types():
    llama_cpp, ds4 = (open_checkpoint(tiny_deepseek(each).gguf).tensors.values() for each in ("llama.cpp", "ds4"))
    assert {each.type for each in llama_cpp} == {"F32", "I32", "MXFP4"}
    assert {each.type for each in ds4} == {"F32", "F16", "I32", "Q8_0", "Q2_K", "IQ2_XXS"}


class ScriptedDrafter(Drafter):
    """Knows each slot's text, and spoils every draft from its token number `right` on."""

    def __init__(self, texts, right):
        self.texts, self.right = texts, right

    def propose(self, ask):
        true = {run.slot: self.texts[run.slot][run.start + 1 :][: ask.lengths[run.slot]] for run in ask.last_tokens}
        return {slot: [token ^ (i >= self.right) for i, token in enumerate(draft)] for slot, draft in true.items()}


class InProcess:
    """One rank and a scheduler, without an engine's processes."""

    def __init__(self, model, kind="cpu", kernels=None, **options):
        self.plan = plan_for(model.gguf, kind=kind, **options)
        kernels = kernels or kernels_for(torch.device("cuda:0" if kind == "cuda" else kind), 1)
        self.runner = Rank(self.plan, 0, kernels, Collectives()).runner

    def scheduler(self, drafter=None):
        return make_scheduler(self.plan.engine_config, self.plan.ctx_size, drafter)

    def complete(self, scheduler, requests):
        completions, self.finished = [Completion() for _ in requests], []
        for index, each in enumerate(requests):
            scheduler.add(msgspec.structs.replace(each, id=index))
        while scheduled := scheduler.schedule():
            for output in scheduler.update_from_output(scheduled, *self.runner.launch(scheduled.step).wait()):
                completions[output.id].add(output)
                self.finished += [output.id] * bool(output.finish)
        return completions


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_change_no_bit_however_many_are_rejected(kind):
    """Drafts cross the window's edge, the end of a compressed span of 128, and the first top-k, at position 59."""
    model = tiny_deepseek()
    prompts = [model.cases[1].prompt, model.cases[2].prompt, model.cases[3].prompt[:52]]
    engine, requests = InProcess(model, kind, ngram=True), [request(each, 14, logprobs=3) for each in prompts]
    plain = engine.complete(engine.scheduler(), requests)
    texts = [prompt + each.tokens for prompt, each in zip(prompts, plain, strict=True)]
    for right in (0, 2, 4):
        drafted = engine.complete(engine.scheduler(ScriptedDrafter(texts, right)), requests)
        assert [(each.tokens, each.logprobs) for each in drafted] == [(each.tokens, each.logprobs) for each in plain]
        assert all((each.accepted > 0, each.accepted < each.drafted) == (right > 0, right < 4) for each in drafted)


def test_a_request_resumes_from_a_snapshot_after_another_has_used_its_slot():
    model = tiny_deepseek("widened")
    engine = InProcess(model, limits=dict(parallel=1, reuse_prefixes=True, snapshots=2))
    cases = [model.cases[3], model.cases[1], model.cases[3]]
    completions = engine.complete(engine.scheduler(), requests_for(cases))
    assert [each.cached for each in completions] == [0, 0, 256]
    assert_is_transformers(cases, completions)


@pytest.mark.slow
def test_a_snapshot_that_is_taken_amid_drafts_holds_all_that_its_position_needs():
    """The snapshot is at position 320, inside a compressed span of 128, and later tokens have been written."""
    model = tiny_deepseek("widened")
    engine = InProcess(model, ngram=True, limits=dict(parallel=1, reuse_prefixes=True, snapshots=2))
    prompt = model.cases[1].prompt
    (plain,) = engine.complete(engine.scheduler(), [request(prompt, 380, logprobs=1)])
    text = prompt + plain.tokens
    scheduler = engine.scheduler(ScriptedDrafter([text], 3))
    _, resumed = engine.complete(scheduler, [request(prompt, 330), request(text[:322], 75, logprobs=1)])
    assert (resumed.cached, resumed.tokens) == (320, text[322:])
    expected = [each.chosen for each in plain.logprobs[-75:]]
    assert [each.chosen for each in resumed.logprobs] == pytest.approx(expected, abs=1e-3)


def test_a_preempted_request_goes_on_with_transformers_tokens():
    """The younger is nearer to its end, and takes the last page. It finishes second only if it is preempted."""
    model = tiny_deepseek("widened")
    engine, case = InProcess(model, ctx_size=5 * 64, limits=dict(prefill_chunk=256)), model.cases[2]
    requests = [request(case.prompt, 16), request(case.prompt + case.tokens[:3], 13)]
    assert [each.tokens for each in engine.complete(engine.scheduler(), requests)] == [case.tokens, case.tokens[3:]]
    assert engine.finished == [0, 1]


def changed(metadata, tensors):
    checkpoint = open_checkpoint(tiny_deepseek().gguf)
    checkpoint.metadata = {**checkpoint.metadata, **{f"deepseek4.{key}": value for key, value in metadata.items()}}
    checkpoint.tensors = {name: info for name, info in {**checkpoint.tensors, **tensors}.items() if info}
    return checkpoint


MTP = {"blk.4.nextn.eh_proj.weight": TensorInfo((256, 512), "Q8_0")}


def test_an_mtp_block_and_image_only_biases_are_left_out():
    biases = dict.fromkeys(("blk.0.exp_probs_b.bias", "blk.3.exp_probs_b_vl.bias"), TensorInfo((7,), "F32"))
    assert len(describe(changed({"block_count": 5, "nextn_predict_layers": 1}, MTP | biases)).layers) == 4


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"attention.compress_ratios": [0, 4, 64, 4]}, {}, r"each of 4 layers one of \(0, 4, 128\)"),
        ({"attention.compress_ratios": [0, 4]}, {}, "each of 4 layers"),
        ({"attention.compress_ratios": [0, 4, 0, 4]}, {}, "blk.2.attn_compressor_ape.weight belongs to a variant"),
        ({"expert_gating_func": 2}, {}, "only 4 .sqrt-softplus. is supported"),
        ({"hyper_connection.count": 2}, {}, "hyper_connection.count is 2"),
        ({"attention.output_group_count": 5}, {}, "12 heads must form 5 equal groups"),
        ({"swiglu_clamp_exp": [1.0]}, {}, "swiglu_clamp_exp must give layer 1 a limit"),
        ({}, {"blk.1.ffn_gate_tid2eid.weight": TensorInfo((512, 3), "F32")}, "must have type I32, not F32"),
        ({"block_count": 5}, MTP | {"blk.0.attn_norm.weight": None}, "holds only an MTP block"),
    ],
)
def test_a_file_we_would_misread_is_refused_by_name(metadata, tensors, cause):
    with pytest.raises(CheckpointError, match=f"llama.cpp.gguf: .*{cause}"):
        describe(changed(metadata, tensors))


def test_a_quantised_cache_is_refused_before_anything_starts():
    with pytest.raises(CheckpointError, match=r"q8_0 cache is not supported.*Use -ctk f16"):
        plan_for(tiny_deepseek().gguf, limits=dict(cache_type="q8_0"))
