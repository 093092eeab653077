"""Tests of the scheduler on a fake device, whose next token is a hash of everything in the sequence's pages."""

from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engines.engine import make_scheduler
from support.engines.toy_device import ScriptedDrafter, ToyDevice, plain
from tandem.kernels.batch import PAGE_TOKENS
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.protocol.messages import Request
from tandem.workers.protocol.step import PENDING_TOKEN, max_decode_tokens
from tandem.workers.speculative.speculator import synthetic_acceptance


def serve(requests, config, cache_tokens, drafter=None, depth=1, cancels=None, tiers=1):
    """Run the requests with `depth` steps in flight. Return each request's outputs, and all steps."""
    scheduler, device = make_scheduler(config, cache_tokens, drafter, tiers=tiers), ToyDevice(config.snapshots)
    in_flight, depth = deque(), depth if tiers == 1 else tiers
    outputs, steps = {request.id: [] for request in requests}, []
    for request in requests:
        scheduler.add(request)
    for turn in range(5000):
        if scheduler.idle and not in_flight:
            assert scheduler.with_stats([]).cache_tokens_used == 0
            return outputs, steps
        if cancels and turn in cancels:
            scheduler.cancel(cancels[turn])
        if scheduled := scheduler.schedule():
            rows = sum(len(span.tokens) for span in scheduled.step.spans)
            assert rows <= (config.prefill_chunk if scheduled.step.prefill else max_decode_tokens(config))
            assert tiers == 1 or all(PENDING_TOKEN not in span.tokens for span in scheduled.step.spans)
            steps.append(scheduled.step)
            in_flight.append((scheduled, device.run(scheduled.step)))
        if in_flight and (not scheduled or len(in_flight) == depth):
            for output in scheduler.update_from_output(*in_flight.popleft()):
                outputs[output.id].append(output)
    raise AssertionError("the scheduler is stuck")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 90), st.integers(1, 100), st.booleans()), min_size=1, max_size=6),
    parallel=st.integers(1, 4),
    chunk=st.integers(5, 100),
    pages=st.integers(3, 6),
    mode=st.sampled_from(["plain", "async", 0, 1, 2, 3]),
    reuse=st.booleans(),
    cancels=st.dictionaries(st.integers(0, 60), st.integers(0, 5), max_size=2),
    tiers=st.sampled_from([1, 1, 2, 3]),
)
def test_output_equals_plain_decoding_under_preemption_cancellation_and_drafting(
    sizes, parallel, chunk, pages, mode, reuse, cancels, tiers
):
    requests = [
        Request(id=i, prompt=[i % 2] * length, max_tokens=max_tokens, stop_tokens=frozenset([3] if stops else []))
        for i, (length, max_tokens, stops) in enumerate(sizes)
    ]
    drafter = ScriptedDrafter(mode) if isinstance(mode, int) else None
    config = EngineConfig(parallel=parallel, prefill_chunk=chunk, draft_max=15 if drafter else 0, reuse_prefixes=reuse)
    outputs, _ = serve(requests, config, pages * PAGE_TOKENS, drafter, 1 + (mode == "async"), cancels, tiers)
    for request in requests:
        expected, tokens = plain(request), [token for output in outputs[request.id] for token in output.tokens]
        assert tokens == expected[: len(tokens)]
        if request.id not in cancels.values():
            assert tokens == expected
            finish = "stop" if expected[-1] in request.stop_tokens else "length"
            assert [output.finish for output in outputs[request.id] if output.finish] == [finish]
    assert not drafter or not drafter.tokens


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 650), st.integers(1, 30) | st.just(330)), min_size=2, max_size=5),
    parallel=st.integers(1, 2),
    chunk=st.integers(50, 400),
    pages=st.integers(16, 24),
    checkpoints=st.integers(1, 3),
    mode=st.sampled_from(["async", 2, 3]),
    tiers=st.sampled_from([1, 1, 3]),
)
def test_a_sequence_resumes_only_from_the_state_of_its_own_prefix(
    sizes, parallel, chunk, pages, checkpoints, mode, tiers
):
    text = [5, *plain(Request(id=0, prompt=[5], max_tokens=650))]  # Prompts also overlap earlier replies.
    requests = [
        Request(id=i, prompt=text[: 1 + length], max_tokens=max_tokens) for i, (length, max_tokens) in enumerate(sizes)
    ]
    drafter = None if mode == "async" else ScriptedDrafter(mode)
    options = dict(draft_max=3 if drafter else 0, reuse_prefixes=True, snapshots=checkpoints)
    config = EngineConfig(parallel=parallel, prefill_chunk=chunk, **options)
    outputs, _ = serve(requests, config, pages * PAGE_TOKENS, drafter, 1 if drafter else 2, tiers=tiers)
    assert [[token for each in outputs[r.id] for token in each.tokens] for r in requests] == [*map(plain, requests)]


@pytest.mark.parametrize("depth", [1, 2])
def test_snapshots_are_taken_near_a_prompts_end_in_its_reply_and_where_prompts_diverge(depth):
    system, first = [1] * 400, Request(id=0, prompt=[1] * 400 + [2] * 370, max_tokens=330)
    prompts = [
        first.prompt[:-3] + [3] * 50,  # The next turn drops the reasoning and the tokens that open it.
        first.prompt + plain(first) + [3],
        system + [4] * 9,
        system + [5] * 9,
    ]
    requests = [first, *(Request(id=i, prompt=prompt, max_tokens=1) for i, prompt in enumerate(prompts, 1))]
    config = EngineConfig(parallel=1, prefill_chunk=500, reuse_prefixes=True, snapshots=4)
    outputs, _ = serve(requests, config, 4096, depth=depth)
    assert [outputs[each.id][0].cached for each in requests] == [0, 704, 1088, 0, 384]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_full_cache_preempts_the_youngest_and_recomputes_it(depth):
    requests = [Request(id=i, prompt=[i] * 10, max_tokens=150) for i in range(2)]
    outputs, steps = serve(requests, EngineConfig(parallel=2, prefill_chunk=200), 3 * PAGE_TOKENS, depth=depth)
    assert [span.tokens[0] for step in steps if step.prefill for span in step.spans] == [0, 1, 1]
    assert [[output.tokens[0] for output in outputs[i]] for i in range(2)] == [plain(each) for each in requests]


@pytest.mark.parametrize("right", range(4))
def test_a_step_yields_the_accepted_draft_tokens_and_one_more(right):
    config = EngineConfig(parallel=1, prefill_chunk=64, draft_max=3)
    outputs, _ = serve([Request(id=0, prompt=[1], max_tokens=40)], config, 64, ScriptedDrafter(right))
    assert {(each.drafted, each.accepted, len(each.tokens)) for each in outputs[0][1:-3]} == {(3, right, right + 1)}


def test_a_fixed_draft_length_shrinks_at_the_end_of_a_request():
    config = EngineConfig(parallel=1, prefill_chunk=64, draft_max=7, draft_min=7)
    outputs, _ = serve([Request(id=0, prompt=[1], max_tokens=15)], config, 64, ScriptedDrafter(7))
    assert [each.drafted for each in outputs[0]] == [0, 7, 5]


def test_a_long_prompt_does_not_stall_a_stream():
    requests = [Request(id=0, prompt=[0], max_tokens=30), Request(id=1, prompt=[1] * 100, max_tokens=1)]
    _, steps = serve(requests, EngineConfig(parallel=2, prefill_chunk=20), 256)
    assert [step.prefill for step in steps[:10]] == [True, False] * 5


@pytest.mark.parametrize("right", [None, 3])
def test_a_batch_is_split_into_a_microbatch_for_each_tier(right):
    drafter = right and ScriptedDrafter(right)
    scheduler = make_scheduler(
        EngineConfig(parallel=12, prefill_chunk=20, draft_max=right or 0), 2048, drafter, tiers=3
    )
    for i in range(12):
        scheduler.add(Request(id=i, prompt=[i] * (100 if i == 0 else 1), max_tokens=60))
    device, in_flight, steps = ToyDevice(False), deque(), []
    for _ in range(20):
        while len(in_flight) < 3 and (scheduled := scheduler.schedule()):
            steps.append(scheduled.step)
            in_flight.append((scheduled, device.run(scheduled.step)))
        scheduler.update_from_output(*in_flight.popleft())
    assert len(in_flight) == 2
    assert [(step.prefill, step.num_tokens) for step in steps[:3]] == [(True, 11), (True, 20), (True, 20)]
    assert [len(step.spans) for step in steps[-3:]] == [4, 4, 4]
    assert sorted(span.slot for step in steps[-3:] for span in step.spans) == list(range(12))
    assert {len(span.tokens) for step in steps[-3:] for span in step.spans} == {1 + (right or 0)}


def test_synthetic_acceptance_gives_the_requested_mean_length():
    accept = synthetic_acceptance(4.5, 7)
    assert sum(1 + accept([0] * 7, []) for _ in range(20000)) / 20000 == pytest.approx(4.5, abs=0.05)


@pytest.mark.parametrize(
    ("length", "cuts", "expected"),
    [
        (700, False, [(0, 640, []), (640, 700, [])]),
        (700, True, [(0, 700, [640])]),
        (1500, True, [(0, 1024, []), (1024, 1500, [1472])]),
        (1030, True, [(0, 960, []), (960, 1030, [])]),
    ],
)
def test_with_cuts_a_snapshot_does_not_end_a_prompts_last_step(length, cuts, expected):
    config = EngineConfig(parallel=1, prefill_chunk=1024, reuse_prefixes=True, snapshots=4)
    scheduler = make_scheduler(config, 2048, cuts=cuts)
    scheduler.add(Request(id=0, prompt=[1] * length, max_tokens=1))
    steps = [each.step for each in iter(scheduler.schedule, None)]
    assert [(s.spans[0].start, s.spans[0].end, [cut.position for cut in s.cuts]) for s in steps] == expected
    assert sum(len(part.snapshot_copies) for step in steps for part, _ in step.parts()) == 1
