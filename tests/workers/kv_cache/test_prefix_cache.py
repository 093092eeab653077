"""Tests of the prefix cache, in the page pool and in real engines."""

import pytest
import torch
from msgspec.structs import replace

from support.draft_models.drafters import with_mtp
from support.engines.engine import complete, make_scheduler, plan_for, request, start_engine
from support.models.tiny import quantised, tiny_model
from tandem.workers.actors.rank import Rank
from tandem.workers.device.devices import kernels_for
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.kv_cache.page_pool import PageHashes, PagePool


def run_sequence(pool, tokens):
    """Run a sequence and free it. Return its number of cached tokens."""
    hashes = PageHashes(tokens, "")
    found = pool.attach(0, pool.match(hashes, len(tokens)))
    pool.allocate(0, len(tokens))
    pool.commit(0, hashes, len(tokens))
    pool.free(0)
    return found


def test_a_page_matches_only_after_the_same_tokens_and_never_holds_the_last_token():
    pool, a, b = PagePool(64 * 20, prefix_caching=True), [1] * 64, [2] * 64
    assert [run_sequence(pool, each) for each in (a + b, a + b, a + b + [3], b + b + [3], a + a + [3])] == [
        0,
        64,
        128,
        0,
        64,
    ]
    assert pool.tokens_used == 0


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end():
    pool, old, new = PagePool(64 * 6, prefix_caching=True), [1] * 129, [2] * 129
    for each in (old, new, [3] * 129):
        run_sequence(pool, each)
    assert [len(pool.match(PageHashes(each, ""), 129)) for each in (old, new)] == [1, 2]


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_prefix_cache_hit_after_rejected_drafts_matches_a_cold_run(kind):
    """The drafts are the same too, and penalties count the tokens that were not computed again."""
    model, rule = tiny_model("qwen3"), dict(repetition_penalty=1.3, logprobs=0)
    options = dict(draft=quantised(model, ["Q4_0"]), kind=kind, devices=2 if kind == "cpu" else 1)
    with start_engine(model.gguf, limits=dict(reuse_prefixes=True), **options) as engine:
        (first,) = complete(engine, [request(model.cases[2].prompt, 100, **rule)])
        turn = request(model.cases[2].prompt + first.tokens + [5, 6], 12, **rule)
        (warm,) = complete(engine, [turn])
    with start_engine(model.gguf, **options) as engine:
        (cold,) = complete(engine, [turn])
    assert first.drafted > first.accepted > 0
    assert (first.cached, warm.cached, cold.cached) == (0, 192, 0)
    assert (warm.tokens, warm.accepted) == (cold.tokens, cold.accepted)
    assert [each.chosen for each in warm.logprobs] == pytest.approx([each.chosen for each in cold.logprobs], abs=0.02)


def test_sequences_that_share_a_prefix_may_hold_more_tokens_than_the_cache():
    model = tiny_model("qwen3")
    case, limits = model.cases[3], dict(reuse_prefixes=True, parallel=3)
    with start_engine(model.gguf, model.gguf, limits=limits, ctx_size=768) as engine:
        complete(engine, [request(case.prompt, 2)])
        completions = complete(engine, [request(case.prompt, 40)] * 3)
    assert all(each.tokens[:16] == case.tokens and each.cached == 256 for each in completions)
    assert all(each.accepted == each.drafted > 0 for each in completions)


@pytest.mark.parametrize("family", ["qwen35", "gemma4"])
def test_the_plan_counts_the_bytes_of_a_snapshot_and_of_a_page(family):
    model = with_mtp(tiny_model(family)) if family == "qwen35" else tiny_model(family)
    plan = plan_for(model.gguf, mtp=family == "qwen35", limits=dict(reuse_prefixes=True, snapshots=7, host_pages=5))
    rank = Rank(plan, 0, kernels_for(torch.device("cpu"), 1), Collectives())
    buffers = [buffers for each in (rank.runner, rank.drafter) if each for buffers in each.host_cache.buffers]
    assert sum(each.snapshots.nbytes for each in buffers) == 7 * plan.snapshot_bytes > 0
    assert sum(each.pages.nbytes for each in buffers) == 5 * plan.page_bytes > 0


def test_a_draft_models_own_prefix_cache_honours_the_salt():
    model, found = tiny_model("qwen3"), []
    plan = plan_for(model.gguf, model.gguf, draft_inline=True, limits=dict(reuse_prefixes=True))
    rank = Rank(plan, 0, kernels_for(torch.device("cpu"), 1), Collectives())
    scheduler, pages = make_scheduler(plan.engine_config, plan.ctx_size, rank.drafter), rank.drafter._pages
    pages.attach = lambda slot, hashes, attach=pages.attach: found.append(attach(slot, hashes)) or found[-1]
    for fields in (
        dict(cache_salt="a"),
        dict(cache_salt="b"),
        dict(cache_salt="a"),
        dict(cache_salt="a", cache_prompt=False),
    ):
        scheduler.add(replace(request(model.cases[2].prompt, 4), **fields))
        while scheduled := scheduler.schedule():
            scheduler.update_from_output(scheduled, *rank.runner.launch(scheduled.step).wait())
    assert found == [0, 0, 64, 0]
