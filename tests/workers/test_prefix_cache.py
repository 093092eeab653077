import pytest

from support.engine import complete, request, start_engine
from support.tiny import quantised, tiny_model
from tandem.workers.engine.pages import PagePool


def remember(pool, tokens):
    """Run a sequence and end it. Returns how much of it was found."""
    found = pool.adopt(0, pool.known_prefix(tokens))
    pool.reserve(0, len(tokens))
    pool.publish(0, tokens, len(tokens))
    pool.release(0)
    return found


def test_a_page_is_found_only_after_the_same_tokens_and_never_holds_the_last():
    pool, a, b = PagePool(64 * 20, reuse=True), [1] * 64, [2] * 64
    assert [remember(pool, each) for each in (a + b, a + b, a + b + [3], b + b + [3], a + a + [3])] == [
        0,
        64,
        128,
        0,
        64,
    ]
    assert pool.tokens_used == 0


def test_the_longest_unused_prefix_is_given_up_first_and_from_its_end():
    pool, old, new = PagePool(64 * 6, reuse=True), [1] * 129, [2] * 129
    for each in (old, new, [3] * 129):
        remember(pool, each)
    assert [len(pool.known_prefix(each)) for each in (old, new)] == [1, 2]


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_after_rejected_drafts_a_chats_next_turn_is_a_cold_runs(kind):
    """Its drafts are the same too, and penalties count the tokens that were not computed again."""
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
