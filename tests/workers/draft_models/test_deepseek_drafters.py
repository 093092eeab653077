"""MTP and DSpark over DeepSeek-V4, in llama.cpp's files and in ds4's, through real engines."""

import pytest
from gguf import GGUFReader

from support.draft_models.deepseek_drafters import deepseek_drafter, reference_proposals
from support.engines.engine import complete, drafts_in, plan_for, request, start_engine
from support.models.deepseek import tiny_deepseek
from support.models.releases import deepseek_release
from support.models.tiny import tiny_model
from tandem.workers.checkpoint.base import CheckpointError, TensorInfo
from tandem.workers.draft_models import registry
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint

LAYOUTS = {
    "one device": dict(devices=1),
    "a pair": dict(devices=2),
    "2 tiers": dict(devices=2, split_mode="layer"),
    "2 tiers of 2": dict(devices=4, split_mode="auto", tensor_parallel_size=2),
    "4 tiers of 2": dict(devices=8, split_mode="auto", tensor_parallel_size=2),
    "more ranks than groups of heads": dict(devices=5),
}
# Drafts are kept by chance, so that a random drafter has every number of tokens accepted.
BY_CHANCE = dict(synthetic_length=2.6, prefill_chunk=101)


def cases(combinations, quick):
    return [pytest.param(*each, marks=() if each in quick else pytest.mark.slow) for each in combinations]


@pytest.fixture
def unrounded(monkeypatch):
    """The compiled CPU kernels round a quantised matrix's inputs to 8 bits."""
    monkeypatch.setenv("TANDEM_KERNELS", "reference")


def engine_with(kind_of_drafter, dialect, target="widened", **options):
    file = deepseek_drafter(kind_of_drafter, dialect)
    if dialect == "inside":
        return start_engine(file, mtp=True, **options)
    if dialect == "release":
        return start_engine(deepseek_release(file), deepseek_release(file), **options)
    return start_engine(tiny_deepseek(target).gguf, file, **options)


def steps_of(engine, requests):
    steps = [[] for _ in requests]
    for index, output in engine.stream(requests):
        steps[index].append(output)
    return steps


def beside_the_references(drafter, prompts, steps, clear_gap=1e-3):
    """Return our drafts and the reference's, wherever the reference is not near a tie."""
    pairs = []
    for prompt, own_steps in zip(prompts, steps, strict=True):
        tokens, extents, drafts = drafts_in(prompt, own_steps)
        expected = reference_proposals(drafter, tokens, extents)
        pairs += [(ours, each.tokens) for ours, each in zip(drafts, expected, strict=True) if each.gap > clear_gap]
    return [ours for ours, _ in pairs], [theirs for _, theirs in pairs]


def drafts_by_chance(drafter, dialect, clear_gap=1e-3, limits=BY_CHANCE, **options):
    """The first sequence is shorter than the window, the second crosses its edge, and the third takes two chunks."""
    prompts = [case.prompt for case in tiny_deepseek().cases[:3]]
    with engine_with(drafter, dialect, limits=limits, **options) as engine:
        assert engine.plan.spec_type == f"draft-{drafter}"
        steps = steps_of(engine, [request(prompt, 20) for prompt in prompts])
    assert {step.accepted for each in steps for step in each} >= {0, 1, 4}
    return beside_the_references(drafter, prompts, steps, clear_gap)


@pytest.mark.parametrize(
    ("drafter", "dialect", "layout"),
    cases(
        [(drafter, "llama.cpp", layout) for drafter in ("mtp", "dspark") for layout in LAYOUTS]
        + [("mtp", "ds4", "a pair"), ("mtp", "inside", "2 tiers"), ("dspark", "ds4", "one device")]
        + [("mtp", "release", "a pair"), ("dspark", "release", "one device")],
        quick={("mtp", "ds4", "a pair")},
    ),
)
def test_proposals_are_the_references_after_partial_acceptance(drafter, dialect, layout, unrounded):
    ours, theirs = drafts_by_chance(drafter, dialect, **LAYOUTS[layout])
    assert ours == theirs and len(ours) >= 15


@pytest.mark.slow
@pytest.mark.parametrize(
    "place", [dict(draft_inline=True), dict(shared_head="mirror"), dict(split_mode_draft="layer")], ids=str
)
def test_dsparks_proposals_match_the_reference_on_every_placement(place, unrounded):
    ours, theirs = drafts_by_chance("dspark", "llama.cpp", devices=2, **place)
    assert ours == theirs and len(ours) >= 15


@pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("drafter", ["mtp", "dspark"])
def test_most_proposals_match_the_reference_under_kernels_that_round(drafter, devices, kind):
    """Rounding may choose another expert, which changes a draft however clear its logits were."""
    ours, theirs = drafts_by_chance(drafter, "llama.cpp", clear_gap=0.05, kind=kind, devices=devices)
    assert sum(map(list.__eq__, ours, theirs)) >= max(5, 0.7 * len(ours))


@pytest.mark.parametrize(
    ("drafter", "dialect", "layout"),
    cases(
        [
            (drafter, dialect, each)
            for drafter in ("mtp", "dspark")
            for dialect in ("llama.cpp", "ds4")
            for each in LAYOUTS
        ],
        quick={("mtp", "llama.cpp", "one device"), ("dspark", "ds4", "one device")},
    ),
)
def test_the_output_is_transformers_across_the_window_and_a_compressed_span_of_128(drafter, dialect, layout, unrounded):
    expected = tiny_deepseek(dialect).cases[1:3]
    with engine_with(drafter, dialect, target=dialect, limits=dict(draft_min=4), **LAYOUTS[layout]) as engine:
        completions = complete(engine, [request(case.prompt, len(case.tokens)) for case in expected])
    assert [each.tokens for each in completions] == [case.tokens for case in expected]
    assert all(each.drafted > 20 for each in completions)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["mtp", "dspark"])
def test_a_prefix_cache_hit_brings_the_drafters_state_back(drafter, unrounded):
    """The snapshot at 320 is taken amid drafts, and the slot has since gone on."""
    prompt, limits = tiny_deepseek().cases[1].prompt, BY_CHANCE | dict(reuse_prefixes=True, snapshots=2, parallel=1)
    with engine_with(drafter, "llama.cpp", limits=limits) as engine:
        (first,) = complete(engine, [request(prompt, 340)])
        prompts = [(prompt + first.tokens)[:321]]
        steps = steps_of(engine, [request(prompts[0], 12)])
    ours, theirs = beside_the_references(drafter, prompts, steps)
    assert steps[0][0].cached == 320 and ours == theirs and len(ours) >= 3


def file_bytes(path, leave_out):
    """Count the bytes as the gguf package does."""
    return sum(int(each.n_bytes) for each in GGUFReader(path).tensors if not each.name.startswith(leave_out))


@pytest.mark.parametrize("dialect", ["llama.cpp", "ds4"])
@pytest.mark.parametrize("drafter", ["mtp", "dspark"])
def test_the_plan_counts_the_drafters_weights_and_windows(drafter, dialect):
    target = tiny_deepseek().gguf
    (plain,) = plan_for(target, ngram=True).devices
    (drafting,) = plan_for(target, deepseek_drafter(drafter, dialect), shared_head="mirror").devices
    unloaded = ("token_embd", "output.", "output_norm") if drafter == "mtp" else "conf_proj"
    assert drafting.weight_bytes - plain.weight_bytes == file_bytes(deepseek_drafter(drafter), unloaded)
    blocks, slots, ring, entry_bytes = 1 + (drafter == "dspark"), 4, 24 + 2 * 5, 4 * 128
    assert drafting.cache_bytes - plain.cache_bytes == blocks * slots * ring * entry_bytes


def described(monkeypatch, drafter, dialect, metadata=None, tensors=None, target=None, spec_type=None):
    checkpoint = open_checkpoint(deepseek_drafter(drafter, dialect))
    checkpoint.metadata = {key: value for key, value in {**checkpoint.metadata, **(metadata or {})}.items() if value}
    checkpoint.tensors = {name: info for name, info in {**checkpoint.tensors, **(tensors or {})}.items() if info}
    monkeypatch.setattr(registry, "open_checkpoint", lambda _: checkpoint)
    return registry.describe_drafter(describe(open_checkpoint((target or tiny_deepseek()).gguf)), "", spec_type)


def f32(*shape):
    return TensorInfo(shape, "F32")


@pytest.mark.parametrize(
    ("drafter", "dialect", "metadata", "tensors", "cause"),
    [
        ("mtp", "ds4", {}, {"mtp.0.enorm.weight": f32(4096)}, "size 4096, but the target's have size 256"),
        ("mtp", "ds4", {}, {"mtp.0.e_proj.weight": f32(256, 256)}, "e_proj.weight is F32 .* and mtp.0.h_proj.* Q8_0"),
        ("mtp", "ds4", {}, {"mtp.0.h_proj.weight": None}, "eh_proj.weight is missing"),
        ("mtp", "ds4", {}, {"mtp.0.attn_sinks.weight": f32(64)}, r"\[64\], but the model's settings call for \[12\]"),
        ("mtp", "ds4", {}, {"mtp.0.attn_compressor_ape.weight": f32(4, 8)}, "belongs to a variant"),
        ("mtp", "llama.cpp", {}, {"token_embd.weight": f32(999, 256)}, "999 tokens, but the target's has 512"),
        (
            "mtp",
            "llama.cpp",
            {},
            {"blk.4.nextn.enorm.weight": None, "blk.43.nextn.enorm.weight": f32(256)},
            "follows 43 layers, but the target has 4",
        ),
        ("dspark", "ds4", {"dspark.target_layer_ids": [1, 2, 4]}, {}, r"layers \[2, 3, 5\], but the target has 4"),
        ("dspark", "ds4", {"dspark.target_layer_ids": "all"}, {}, "must list layers of the target, not 'all'"),
        ("dspark", "ds4", {"dspark.noise_token_id": 128799}, {}, "128799, but the target's run to 511"),
        ("dspark", "ds4", {"dspark.block_size": None}, {}, "the key dspark.block_size is missing"),
        (
            "dspark",
            "ds4",
            {},
            {"mtp.0.main_proj.weight": f32(4096, 12288)},
            "size 4096, but the target's have size 256",
        ),
        ("dspark", "ds4", {}, {"stray.weight": f32(4)}, "stray.weight belongs to a variant"),
        ("dspark", "llama.cpp", {}, {"markov_w1.weight": f32(999, 32)}, "999 tokens, but the target's has 512"),
        ("dspark", "llama.cpp", {"dflash.hyper_connection.single_pass": True}, {}, "single_pass = True are not"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(monkeypatch, drafter, dialect, metadata, tensors, cause):
    with pytest.raises(CheckpointError, match=f"{drafter}-{dialect}.gguf: .*{cause}"):
        described(monkeypatch, drafter, dialect, metadata, tensors)


@pytest.mark.parametrize(("drafter", "dialect"), [("mtp", "llama.cpp"), ("mtp", "ds4"), ("dspark", "ds4")])
def test_a_drafter_for_another_family_is_refused(monkeypatch, drafter, dialect):
    with pytest.raises(CheckpointError, match="is for a deepseek4 model, and the target is qwen35"):
        described(monkeypatch, drafter, dialect, target=tiny_model("qwen35"))


def test_a_model_without_a_block_is_told_where_one_comes_from():
    with pytest.raises(CheckpointError, match="has none; name its MTP file with -md"):
        plan_for(tiny_deepseek("ds4").gguf, mtp=True)
