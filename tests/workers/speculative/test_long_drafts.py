"""Tests that n-gram drafts longer than the drafter's change no bit, in real shard and draft processes."""

import json

import pytest

from support.draft_models.drafters import reference_proposals, tiny_assistant, tiny_drafter, with_mtp
from support.engines.engine import complete, drafts_in, plan_for, request, start_engine
from support.engines.known_matches import TEXTS, UNMATCHED, KnownMatchShard
from support.engines.loading import listed_bytes, load_rank
from support.models.deepseek import tiny_deepseek
from support.models.flash_next import tiny_flash_next
from support.models.tiny import tiny_model
from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.planning.models import Models
from tandem.kernels.backends.cpu import CpuKernels
from tandem.placement.schema.devices import DeviceBudget
from tandem.workers.actors import standalone
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint

LONG = dict(lookup_max=32, adaptive=True, draft_min=1)
REUSE = dict(reuse_prefixes=True, snapshots=4)
LENGTH = 350  # A reply of this length passes a snapshot's position.
slow = pytest.mark.slow


def case(family, drafter, *marks, kind="cpu", **layout):
    name = "-".join([family, drafter, kind, *map(str, layout.values())])
    return pytest.param(family, drafter, layout | dict(kind=kind), marks=marks, id=name)


def files(family, drafter):
    """Return the target, the options that add its drafter, and the drafter that the oracle can run."""
    if family == "qwen4exp":
        return tiny_flash_next("separate"), dict(mtp=True), None
    model = tiny_deepseek() if family == "deepseek4" else tiny_model(family)
    if drafter == "mtp":
        return (model := with_mtp(model)), dict(mtp=True), model
    if drafter in ("ngram", "simple"):
        return model, dict(ngram=True) if drafter == "ngram" else dict(draft=model.gguf), None
    made = tiny_assistant(model) if drafter == "assistant" else tiny_drafter(drafter, model)
    return model, dict(draft=made.gguf), made


def sampled(prompt, count=LENGTH):
    return request(prompt, count, logprobs=2, temperature=1.0, top_k=20, presence_penalty=0.5, seed=7)


def bits(steps):
    return [(token, row) for step in steps for token, row in zip(step.tokens, step.logprobs, strict=True)]


def steps_of(engine, requests):
    steps = [[] for _ in requests]
    for index, output in engine.stream(requests):
        steps[index].append(output)
    return steps


def use_known_matches(monkeypatch, texts):
    monkeypatch.setenv(TEXTS, json.dumps(texts))
    monkeypatch.setattr(standalone, "Shard", KnownMatchShard)


@pytest.mark.parametrize(
    ("family", "drafter", "layout"),
    [
        case("qwen35", "mtp"),
        case("qwen35", "dflash2", slow, devices=2),
        case("qwen35", "eagle3", slow, devices=3, split_mode="layer"),
        case("qwen35moe", "ngram", slow),
        case("qwen4exp", "mtp", slow),
        case("gemma4", "assistant", slow),
        case("gemma4moe", "eagle3", slow),
        case("gemma4e", "ngram", slow),
        case("gptoss", "ngram", slow),
        case("qwen3next", "ngram", slow),
        case("deepseek4", "ngram", slow),
        case("llama", "simple", slow),
        case("qwen35", "dflash2", pytest.mark.gpu, kind="cuda"),
        case("qwen35", "mtp", pytest.mark.gpu, kind="cuda", devices=2),
        case("gemma4", "assistant", pytest.mark.gpu, kind="cuda"),
        case("deepseek4", "ngram", pytest.mark.gpu, kind="cuda"),
    ],
)
def test_long_drafts_change_no_bit_of_a_reply_or_of_the_turn_that_resumes_from_it(family, drafter, layout, monkeypatch):
    model, drafting, _ = files(family, drafter)
    prompt = model.cases[1].prompt

    def two_turns(**options):
        with start_engine(model.gguf, **layout, **options) as engine:
            (first,) = steps_of(engine, [sampled(prompt)])
            text = prompt + [token for token, _ in bits(first)]
            return text, first, *steps_of(engine, [sampled(text, 4)])

    text, plain, plain_next = two_turns(limits=REUSE)
    use_known_matches(monkeypatch, [text])
    _, drafted, drafted_next = two_turns(limits=REUSE | LONG, **drafting)
    assert bits(drafted) == bits(plain) and bits(drafted_next) == bits(plain_next)
    assert drafted_next[0].cached == plain_next[0].cached == 320
    long = [(step.drafted, step.accepted) for step in drafted if step.drafted > 4]
    assert (32, 32) in long
    assert any(accepted <= 4 for _, accepted in long) and any(4 < accepted < drafted for drafted, accepted in long)


@pytest.mark.parametrize("layout", [dict(), pytest.param(dict(devices=2, split_mode="layer"), marks=slow)], ids=str)
def test_several_sequences_share_the_saved_inputs(layout, monkeypatch):
    """A pipeline divides the batch, so one sequence's long draft is in flight while the others' are scheduled."""
    model = tiny_model("qwen35")
    requests = [sampled(model.cases[1].prompt[i:], 60 + 30 * i) for i in range(6)]
    with start_engine(model.gguf, **layout) as engine:
        plain = [complete(engine, [each])[0].tokens for each in requests]
    use_known_matches(monkeypatch, [each.prompt + tokens for each, tokens in zip(requests, plain, strict=True)])
    with start_engine(model.gguf, ngram=True, limits=LONG | dict(draft_max=7), **layout) as engine:
        drafted = steps_of(engine, requests)
    assert [[token for token, _ in bits(steps)] for steps in drafted] == plain
    assert sum(any(step.accepted > 7 for step in steps) for steps in drafted) > 2


@slow
@pytest.mark.parametrize("drafter", ["mtp", "dflash2", "eagle3"])
def test_a_drafters_proposals_after_long_drafts_are_the_references(drafter, monkeypatch):
    model, drafting, reference = files("qwen35", drafter)
    asked = request(model.cases[1].prompt, 300)
    with start_engine(model.gguf) as engine:
        use_known_matches(monkeypatch, [asked.prompt + complete(engine, [asked])[0].tokens])
    with start_engine(model.gguf, limits=LONG, **drafting) as engine:
        (steps,) = steps_of(engine, [asked])
    tokens, extents, drafts = drafts_in(asked.prompt, steps)
    own = {extent: draft for extent, draft in zip(extents, drafts, strict=True) if extent[0] + 1 in UNMATCHED}
    expected = reference_proposals(reference, model, tokens, list(own))
    clear = [(ours, each.tokens) for ours, each in zip(own.values(), expected, strict=True) if each.gap > 0.01]
    assert len(clear) > 5 and all(ours == theirs for ours, theirs in clear)
    assert max(step.accepted for step in steps) == 32


def test_the_saved_inputs_are_planned_and_do_not_grow_with_the_slots():
    path, extra = tiny_model("qwen35").gguf, set()
    for slots in (1, 16):
        short, long = (plan_for(path, ngram=True, limits=dict(parallel=slots, lookup_max=n)) for n in (0, 32))
        model = load_rank(describe(open_checkpoint(path)), long, long.shards[0], CpuKernels(1))
        saved = sum(replay.__self__.saved.nbytes for replay in model.kv_cache.replays)
        assert listed_bytes(model.kv_cache) + saved == long.shards[0].cache_bytes
        assert long.snapshot_bytes == short.snapshot_bytes
        extra.add(saved)
    assert len(extra) == 1 and min(extra) > 0


def planned(**flags):
    model = with_mtp(tiny_model("qwen35")).gguf
    return Models(Config(model=str(model), ctx_size=1024, **flags)).plan([DeviceBudget("cpu:0", 8 << 30)])


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        (dict(), 0),
        (dict(spec_type="draft-mtp"), 32),
        (dict(spec_type="draft-mtp", spec_draft_n_max=2), 32),
        (dict(spec_type="draft-mtp", spec_draft_n_max=2, spec_draft_n_min=2), 0),
        (dict(spec_type="draft-mtp", spec_lookup_n_max=0), 0),
        (dict(spec_type="ngram"), 32),
        (dict(spec_type="ngram", spec_draft_n_max=4), 0),
        (dict(spec_type="ngram", spec_draft_n_max=4, spec_lookup_n_max=63), 63),
    ],
    ids=str,
)
def test_long_drafts_are_on_by_default_beside_a_drafter(flags, length):
    assert planned(**flags).engine_config.lookup_max == length


def test_a_lookup_length_that_cannot_apply_is_refused():
    with pytest.raises(ConfigError, match="fixes the draft length"):
        planned(spec_type="ngram", spec_draft_n_min=7, spec_lookup_n_max=16)
    with pytest.raises(ValueError, match="needs a drafter"):
        planned(spec_lookup_n_max=16)
