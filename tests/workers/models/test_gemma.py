"""Gemma 4: files from llama.cpp's converter, through real engines."""

import functools

import numpy as np
import pytest
import torch
import transformers

from support.draft_models.drafters import tiny_assistant, tiny_drafter
from support.engines.drafting import BY_CHANCE, assert_proposals_are_the_references
from support.engines.engine import complete, plan_for, request, start_engine
from support.engines.loading import listed_bytes, load_rank
from support.engines.matching import assert_matches_transformers
from support.engines.memory import tensors_in
from support.kernels.emulator import EmulatedKernels
from support.models.tiny import quantised, tiny_model
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.batch import Batch
from tandem.placement.schema.options import PlanRefused
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.models.model import AUX_HIDDEN_SCALE
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint

# The dense file has a window of 70 and values in every layer. The other has a window of 24, and global keys as values.
VARIANTS = {"gemma4": 3, "gemma4moe": 0}
# A ring has 192 tokens or 256, so the longest prompt goes round it, and its first chunk is longer still.
LONG_CHUNKS = dict(prefill_chunk=280)

slow = pytest.mark.slow
each_kind = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def model_of(family):
    return tiny_model(family, VARIANTS[family])


@functools.cache
def reference(family):
    return transformers.AutoModelForCausalLM.from_pretrained(model_of(family).hf).requires_grad_(False)


def random_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(259, 512, length).tolist()


def described(path, metadata):
    checkpoint = open_checkpoint(path)
    checkpoint.metadata = {**checkpoint.metadata, **metadata}
    return describe(checkpoint)


def loaded(path, kernels, plan, rank=0, metadata=None):
    architecture, shard = described(path, metadata or {}), plan.shards[rank]
    return load_rank(architecture, plan, shard, kernels)


@each_kind
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("gemma4", dict(devices=1, limits=LONG_CHUNKS), marks=slow),
        pytest.param("gemma4", dict(devices=2), marks=slow),
        pytest.param("gemma4", dict(devices=3, split_mode="layer"), marks=slow),
        pytest.param("gemma4moe", dict(devices=1, limits=dict(prefill_chunk=50)), marks=slow),
        ("gemma4moe", dict(devices=2, limits=LONG_CHUNKS)),
        ("gemma4moe", dict(devices=2, split_mode="layer")),
        pytest.param("gemma4moe", dict(devices=8), marks=slow),
        pytest.param("gemma4moe", dict(devices=4, split_mode="auto", tensor_parallel_size=2), marks=slow),
    ],
    ids=str,
)
def test_gguf_matches_transformers(family, layout, kind):
    model = model_of(family)
    assert ("blk.1.attn_v.weight" in open_checkpoint(model.gguf).tensors) == (family == "gemma4")
    assert_matches_transformers(model, model.gguf, kind, **layout)


@pytest.mark.parametrize(
    ("family", "make_kernels", "tolerance"),
    [
        ("gemma4moe", functools.partial(CpuKernels, 1), 1e-4),
        pytest.param("gemma4moe", EmulatedKernels, 0.02, marks=slow),
    ],
)
def test_aux_hidden_states_are_transformers_hidden_states_wherever_chunks_begin_and_end(
    family, make_kernels, tolerance
):
    """Two sequences share each chunk. Their spans are both shorter and longer than a page and a ring."""
    path, kernels = model_of(family).gguf, make_kernels()
    emulated = isinstance(kernels, EmulatedKernels)  # It is slow, so it only just reaches the spare pages.
    chunks = [(1, 70), (2, 3)] if emulated else [(1, 400), (65, 127), (300, 3), (64, 129), (191, 66)]
    limits = dict(prefill_chunk=401, parallel=2, cache_type="f16" if emulated else "f32")
    model = loaded(path, kernels, plan_for(path, limits=limits, ctx_size=2048))
    prompts = [torch.tensor(random_prompt(sum(counts), seed)) for seed, counts in enumerate(zip(*chunks, strict=True))]
    expected = [torch.cat(reference(family)(each[None], output_hidden_states=True).hidden_states) for each in prompts]
    page_table, starts = torch.arange(32).int().view(2, 16), torch.zeros(2, dtype=torch.int64)
    for counts in map(torch.tensor, chunks):
        runs = [torch.arange(start, start + count) for start, count in zip(starts, counts, strict=True)]
        slots, spans = torch.arange(2).repeat_interleave(counts), torch.stack([counts.cumsum(0) - counts, counts], 1)
        batch = Batch(torch.cat(runs).int(), slots.int(), spans.int(), page_table, int(counts.max()), False)
        aux = torch.zeros(4, len(slots), model.hidden_size, dtype=kernels.activation_dtype)
        residual = model.embed(torch.cat([prompt[run] for prompt, run in zip(prompts, runs, strict=True)]).int())
        hidden = model.forward(residual, batch, list(enumerate(aux)))
        theirs = torch.cat([states[:, run] for states, run in zip(expected, runs, strict=True)], 1)
        errors = (torch.cat([aux.float() / AUX_HIDDEN_SCALE, hidden[None]]) - theirs).norm(dim=2) / theirs.norm(dim=2)
        assert errors.quantile(0.95 if emulated else 1.0, 1).max() < tolerance
        starts += counts


@each_kind
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=slow)])
def test_a_drafter_changes_no_bit_and_a_prefix_cache_hit_equals_a_cold_run(devices, kind):
    """One later turn starts from the reply's snapshot and one from the prompt's, in a slot that has moved on."""
    model = model_of("gemma4moe")
    # The penalty makes the text repeat itself, which gives the drafter something to find.
    prompt, options = model.cases[3].prompt, dict(logprobs=0, frequency_penalty=-0.2)
    limits = dict(reuse_prefixes=True, snapshots=2, parallel=1)
    with start_engine(model.gguf, devices=devices, kind=kind, ngram=True, limits=limits) as engine:
        (drafted,) = complete(engine, [request(prompt, 285, **options)])
        turns = [prompt + drafted.tokens[:280], prompt[:-2] + drafted.tokens[:9]]
        warm = complete(engine, [request(turn, 4, logprobs=0) for turn in turns])
    with start_engine(model.gguf, devices=devices, kind=kind) as engine:
        (plain,) = complete(engine, [request(prompt, 285 if kind == "cpu" else 1, **options)])
        cold = complete(engine, [request(turn, 4, logprobs=0) for turn in turns])
    assert drafted.drafted > drafted.accepted > 0 and [each.cached for each in warm] == [576, 256]
    if kind == "cpu":  # A GPU rounds otherwise where a snapshot ends a chunk.
        assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
        assert [(each.tokens, each.logprobs) for each in warm] == [(each.tokens, each.logprobs) for each in cold]
    assert [each.logprobs[0].chosen for each in warm] == pytest.approx([e.logprobs[0].chosen for e in cold], abs=0.05)


@slow
@each_kind
@pytest.mark.parametrize(
    ("variant", "layout"),
    [(0, dict(devices=2, split_mode="layer")), (1, dict(devices=1)), (2, dict(devices=2))],
    ids=str,
)
def test_eagle3_proposes_what_its_authors_code_does(variant, layout, kind):
    """Variant 0 borrows the embedding and the head, which it must get without Gemma's factor and cap."""
    target = model_of("gemma4moe")
    drafter = tiny_drafter("eagle3", target, variant)
    with start_engine(
        target.gguf, drafter.hf if variant == 2 else drafter.gguf, kind=kind, limits=BY_CHANCE, **layout
    ) as engine:
        assert_proposals_are_the_references(engine, drafter, target, [target.cases[3].prompt], kind)


@pytest.mark.parametrize(
    ("kind", "variant", "file"),
    [("dflash", 0, "hf"), ("dflash", 0, "gguf"), pytest.param("dspark", 1, "hf", marks=slow)],
)
def test_a_block_drafter_applies_gemmas_embedding_scale_once(kind, variant, file):
    """The converter writes the scale into the GGUF, and the folder leaves it to the target."""
    target = model_of("gemma4moe")
    drafter = tiny_drafter(kind, target, variant)
    with start_engine(target.gguf, getattr(drafter, file), limits=BY_CHANCE) as engine:
        assert_proposals_are_the_references(engine, drafter, target, [target.cases[1].prompt], "cpu")


@each_kind
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gemma4moe", dict(devices=2)),
        pytest.param("gemma4moe", dict(devices=1, limits=BY_CHANCE | LONG_CHUNKS), marks=slow),
        pytest.param("gemma4moe", dict(devices=3, split_mode="layer"), marks=slow),
        pytest.param("gemma4moe", dict(devices=4, split_mode="auto", tensor_parallel_size=2), marks=slow),
        pytest.param("gemma4", dict(devices=4), marks=slow),
    ],
    ids=str,
)
def test_the_assistant_proposes_what_transformers_does(family, layout, kind):
    target = model_of(family)
    drafter = tiny_assistant(target)
    with start_engine(target.gguf, drafter.gguf, kind=kind, **dict(limits=BY_CHANCE) | layout) as engine:
        assert (engine.plan.spec_type, engine.plan.draft) == ("draft-mtp", None)
        assert_proposals_are_the_references(engine, drafter, target, [target.cases[i].prompt for i in (0, 3)], kind)


@slow
@each_kind
def test_the_assistant_leaves_the_output_alone_and_drafts_as_well_after_a_prefix_cache_hit(kind):
    target, limits = model_of("gemma4moe"), dict(reuse_prefixes=True, snapshots=2)
    drafter, case = tiny_assistant(target), target.cases[3]
    with start_engine(target.gguf, drafter.gguf, kind=kind, limits=limits) as engine:
        (cold,), (warm,) = (complete(engine, [request(case.prompt)]) for _ in range(2))
        assert_proposals_are_the_references(engine, drafter, target, [case.prompt], kind)
    assert cold.tokens == warm.tokens == case.tokens and cold.drafted and warm.cached == 256


@pytest.mark.parametrize("shares", [None, (9, 9, 1)])
def test_the_last_tier_keeps_both_layers_whose_caches_the_assistant_reads(shares):
    target = model_of("gemma4moe")
    files = target.gguf, tiny_assistant(target).gguf
    assert plan_for(*files, devices=3, split_mode="layer", tensor_split=shares).tiers[-1].layers == (2, 4)
    with pytest.raises(PlanRefused, match="has 3 to share out"):
        plan_for(*files, devices=4, split_mode="layer", tensor_split=(1, 1, 1, 1))


@slow
def test_an_assistant_for_another_target_is_refused_by_name():
    path = tiny_assistant(model_of("gemma4moe")).gguf
    for other, cause in (
        (tiny_model("qwen3"), "the target is qwen3"),
        (model_of("gemma4"), "hidden states of size 256, but the target's have"),
    ):
        with pytest.raises(CheckpointError, match=cause):
            plan_for(other.gguf, path)


@slow
@each_kind
def test_eagle3_passes_a_prompt_of_32000_tokens_with_the_plain_output(kind):
    """Its encoder reads three times the width of its layer, and the hidden states go through a buffer of one chunk."""
    target, results = model_of("gemma4"), []
    for drafter in (None, tiny_drafter("eagle3", target, 1).gguf):
        with start_engine(target.gguf, drafter, kind=kind, ctx_size=32768, limits=dict(prefill_chunk=2048)) as engine:
            results += complete(engine, [request(random_prompt(32000), 24, logprobs=0)])
    plain, drafted = results
    assert len(plain.tokens) == 24 and drafted.drafted > 24
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)


@pytest.mark.parametrize("cache_type", [pytest.param("f16", marks=slow), "q4_0"])
def test_the_plan_counts_what_each_gpu_rank_loads(cache_type):
    path = quantised(model_of("gemma4moe"), ["Q4_K", "Q8_0"])
    plan = plan_for(path, devices=3, kind="cuda", limits=LONG_CHUNKS | dict(cache_type=cache_type))
    for rank, shard in enumerate(plan.shards):
        model = loaded(path, EmulatedKernels(), plan, rank)
        held = tensors_in(model, set())
        # The rest are tables of positions and pages, and the frequencies.
        caches = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in held if each.ndim > 4}
        weights = [each for each in held if each.ndim < 4 and each.dtype in (torch.uint8, torch.float32)]
        frequencies = 4 * (32 + 64)
        assert sum(caches.values()) == listed_bytes(model.kv_cache) == shard.cache_bytes
        assert sum(each.nbytes for each in weights) - frequencies == shard.weight_bytes


def test_the_start_up_check_covers_both_kinds_of_layer():
    checks = describe(open_checkpoint(model_of("gemma4moe").gguf)).checks(EngineConfig(parallel=1, prefill_chunk=1))
    attention = {each.arguments for each in checks if each.function.__name__ == "check_attention"}
    assert attention == {(64, False, "f16", (24, True, 0), "normed"), (128, False, "f16", (0, True, 0), "normed keys")}
    assert {"check_post_norm", "check_gated_matmul", "check_fused_moe"} < {each.function.__name__ for each in checks}


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"embedding_length_per_layer_input": 256}, "blk.0.post_norm.weight is missing"),
        ({"attention.sliding_window_pattern": [True]}, "must list all 4 layers"),
        ({"attention.sliding_window": 0}, "sliding_window must be a positive whole number"),
        ({"attention.key_length": 384, "attention.value_length": 384}, "the keys' is 384"),
        ({"final_logit_softcapping": -1.0}, "softcapping must be a positive number"),
    ],
)
def test_a_file_we_would_misread_is_refused_by_name(metadata, cause):
    with pytest.raises(CheckpointError, match=f"model.gguf: .*{cause}"):
        described(model_of("gemma4moe").gguf, {f"gemma4.{key}": value for key, value in metadata.items()})


def test_suppressed_tokens_are_never_sampled_on_whichever_rank_holds_them():
    path, key, kernels = model_of("gemma4moe").gguf, "tokenizer.ggml.suppress_tokens", CpuKernels(1)
    plan = plan_for(path, devices=2)
    ranks = [loaded(path, kernels, plan, rank, {key: [3, 500, -1, 10**6]}) for rank in range(2)]
    logits = torch.cat([each.local_logits(torch.ones(1, each.hidden_size)) for each in ranks], 1)[0]
    assert (logits < -1e6).nonzero().flatten().tolist() == [3, 500] and logits.isfinite().all()
    for listed, cause in (("3", "must list token ids"), (list(range(len(logits))), "lists every token")):
        with pytest.raises(CheckpointError, match=cause):
            described(path, {key: listed})
