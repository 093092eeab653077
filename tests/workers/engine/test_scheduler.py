"""The scheduler against a toy device, whose next token is a hash of everything in the sequence's pages."""

from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.toy_device import ToyDevice, next_token, plain
from tandem.kernels.batch import PAGE_TOKENS
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.drafters.base import Drafter
from tandem.workers.engine.scheduler import Scheduler
from tandem.workers.protocol.messages import Request
from tandem.workers.protocol.step import PENDING_TOKEN, max_decode_tokens
from tandem.workers.speculative.acceptance import by_chance


class ScriptedDrafter(Drafter):
    """Right for exactly so many tokens."""

    def __init__(self, right):
        self.right, self.tokens = right, {}

    def add_sequence(self, arrival):
        assert arrival.slot not in self.tokens
        self.tokens[arrival.slot] = []

    def append_tokens(self, slot, tokens):
        self.tokens[slot] += tokens

    def propose(self, ask):
        counts = ask.lengths
        assert [(run.start, run.tokens) for run in ask.last_tokens] == [
            (len(self.tokens[slot]) - 1, self.tokens[slot][-1:]) for slot in counts
        ]
        drafts = {slot: [] for slot in counts}
        for slot, count in counts.items():
            for i in range(count):
                drafts[slot].append(next_token(self.tokens[slot] + drafts[slot]) + (i == self.right))
        return drafts

    def remove_sequence(self, slot):
        del self.tokens[slot]


def serve(requests, limits, cache_tokens, drafter=None, depth=1, cancels=None, tiers=1):
    """Each request's outputs, and every step."""
    scheduler, device = Scheduler(limits, cache_tokens, drafter, tiers=tiers), ToyDevice(limits.snapshots)
    in_flight, depth = deque(), depth if tiers == 1 else tiers
    outputs, steps = {request.id: [] for request in requests}, []
    for request in requests:
        scheduler.add(request)
    for turn in range(5000):
        if scheduler.idle and not in_flight:
            assert scheduler.report([]).cache_tokens_used == 0
            return outputs, steps
        if cancels and turn in cancels:
            scheduler.cancel(cancels[turn])
        if scheduled := scheduler.schedule():
            rows = sum(len(run.tokens) for run in scheduled.step.spans)
            assert rows <= (limits.prefill_chunk if scheduled.step.prefill else max_decode_tokens(limits))
            assert tiers == 1 or all(PENDING_TOKEN not in run.tokens for run in scheduled.step.spans)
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
    mode=st.sampled_from(["plain", "run ahead", 0, 1, 2, 3]),
    reuse=st.booleans(),
    cancels=st.dictionaries(st.integers(0, 60), st.integers(0, 5), max_size=2),
    tiers=st.sampled_from([1, 1, 2, 3]),
)
def test_output_is_plain_decodings_under_any_pressure(sizes, parallel, chunk, pages, mode, reuse, cancels, tiers):
    requests = [
        Request(id=i, prompt=[i % 2] * length, max_tokens=most, stop_tokens=frozenset([3] if stops else []))
        for i, (length, most, stops) in enumerate(sizes)
    ]
    drafter = ScriptedDrafter(mode) if isinstance(mode, int) else None
    limits = EngineConfig(parallel=parallel, prefill_chunk=chunk, draft_max=15 if drafter else 0, reuse_prefixes=reuse)
    outputs, _ = serve(requests, limits, pages * PAGE_TOKENS, drafter, 1 + (mode == "run ahead"), cancels, tiers)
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
    mode=st.sampled_from(["run ahead", 2, 3]),
    tiers=st.sampled_from([1, 1, 3]),
)
def test_a_sequence_resumes_only_from_the_state_of_its_own_prefix(
    sizes, parallel, chunk, pages, checkpoints, mode, tiers
):
    text = [5, *plain(Request(id=0, prompt=[5], max_tokens=650))]  # so that prompts also run into earlier replies
    requests = [Request(id=i, prompt=text[: 1 + length], max_tokens=most) for i, (length, most) in enumerate(sizes)]
    drafter = None if mode == "run ahead" else ScriptedDrafter(mode)
    options = dict(draft_max=3 if drafter else 0, reuse_prefixes=True, snapshots=checkpoints)
    limits = EngineConfig(parallel=parallel, prefill_chunk=chunk, **options)
    outputs, _ = serve(requests, limits, pages * PAGE_TOKENS, drafter, 1 if drafter else 2, tiers=tiers)
    assert [[token for each in outputs[r.id] for token in each.tokens] for r in requests] == [*map(plain, requests)]


@pytest.mark.parametrize("depth", [1, 2])
def test_checkpoints_lie_before_a_prompts_end_in_its_reply_and_where_prompts_part(depth):
    system, first = [1] * 400, Request(id=0, prompt=[1] * 400 + [2] * 370, max_tokens=330)
    prompts = [
        first.prompt[:-3] + [3] * 50,  # the reply without its reasoning, nor the tokens that opened that
        first.prompt + plain(first) + [3],
        system + [4] * 9,
        system + [5] * 9,
    ]
    requests = [first, *(Request(id=i, prompt=prompt, max_tokens=1) for i, prompt in enumerate(prompts, 1))]
    limits = EngineConfig(parallel=1, prefill_chunk=500, reuse_prefixes=True, snapshots=4)
    outputs, _ = serve(requests, limits, 4096, depth=depth)
    assert [outputs[each.id][0].cached for each in requests] == [0, 704, 1088, 0, 384]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_full_cache_preempts_the_youngest_and_recomputes_it(depth):
    requests = [Request(id=i, prompt=[i] * 10, max_tokens=150) for i in range(2)]
    outputs, steps = serve(requests, EngineConfig(parallel=2, prefill_chunk=200), 3 * PAGE_TOKENS, depth=depth)
    assert [run.tokens[0] for step in steps if step.prefill for run in step.spans] == [0, 1, 1]
    assert [[output.tokens[0] for output in outputs[i]] for i in range(2)] == [plain(each) for each in requests]


@pytest.mark.parametrize("right", range(4))
def test_a_step_yields_the_right_part_of_the_draft_and_one_more(right):
    limits = EngineConfig(parallel=1, prefill_chunk=64, draft_max=3)
    outputs, _ = serve([Request(id=0, prompt=[1], max_tokens=40)], limits, 64, ScriptedDrafter(right))
    assert {(each.drafted, each.accepted, len(each.tokens)) for each in outputs[0][1:-3]} == {(3, right, right + 1)}


def test_a_fixed_length_gives_way_at_a_requests_end():
    limits = EngineConfig(parallel=1, prefill_chunk=64, draft_max=7, draft_min=7)
    outputs, _ = serve([Request(id=0, prompt=[1], max_tokens=15)], limits, 64, ScriptedDrafter(7))
    assert [each.drafted for each in outputs[0]] == [0, 7, 5]


def test_a_long_prompt_does_not_stall_a_stream():
    requests = [Request(id=0, prompt=[0], max_tokens=30), Request(id=1, prompt=[1] * 100, max_tokens=1)]
    _, steps = serve(requests, EngineConfig(parallel=2, prefill_chunk=20), 256)
    assert [step.prefill for step in steps[:10]] == [True, False] * 5


@pytest.mark.parametrize("right", [None, 3])
def test_with_several_tiers_each_has_a_step_to_work_on(right):
    drafter = right and ScriptedDrafter(right)
    scheduler = Scheduler(EngineConfig(parallel=12, prefill_chunk=20, draft_max=right or 0), 2048, drafter, tiers=3)
    for i in range(12):
        scheduler.add(Request(id=i, prompt=[i] * (100 if i == 0 else 1), max_tokens=60))
    device, in_flight, steps = ToyDevice(False), deque(), []
    for _ in range(20):
        while len(in_flight) < 3 and (scheduled := scheduler.schedule()):
            steps.append(scheduled.step)
            in_flight.append((scheduled, device.run(scheduled.step)))
        scheduler.update_from_output(*in_flight.popleft())
    assert len(in_flight) == 2
    assert [(step.prefill, step.spans[0].start) for step in steps[:3]] == [(True, 0), (True, 20), (True, 40)]
    assert [len(step.spans) for step in steps[-3:]] == [4, 4, 4]
    assert sorted(run.slot for step in steps[-3:] for run in step.spans) == list(range(12))
    assert {len(run.tokens) for step in steps[-3:] for run in step.spans} == {1 + (right or 0)}


def test_forced_acceptance_gives_the_mean_length_asked_for():
    accept = by_chance(4.5, 7)
    assert sum(1 + accept([0] * 7, []) for _ in range(20000)) / 20000 == pytest.approx(4.5, abs=0.05)
