"""Tests of the adaptive draft length, through the real scheduler on simulated hardware with a simulated clock."""

import itertools
import math
import random
import statistics
from collections import deque

import numpy as np
import pytest

from support.engines.engine import make_scheduler
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.drafters.base import Drafter
from tandem.workers.drafters.ngram import NgramDrafter
from tandem.workers.protocol.messages import Request, SpeculativeParams
from tandem.workers.speculative.adaptive_length import AdaptiveLengthPolicy

PROMPT = 64


def padded(tokens):
    return next(size for size in (1, 2, 4, 8, 16, 24, *range(32, 300, 16)) if size >= tokens)


def between(size, milliseconds):
    return lambda count: np.interp(padded(count), size, milliseconds)


# Each has the milliseconds to verify some tokens, those to draft k tokens for n sequences, and the maximum of k.
# The first two interpolate figures from an H100: Qwen3.8-27B with DFlash2, and Gemma 4 26B-A4B with EAGLE-3.
MACHINES = {
    "dense, block": (between((1, 4, 8, 32, 256), (6.4, 6.9, 7.3, 14.7, 50)), lambda k, n: 2 + 0.1 * n, 7),
    "experts, chain": (
        lambda size: np.interp(size, (1, 2, 5, 32, 64, 96, 160), (2.1, 2.65, 3.5, 8.2, 11.1, 13, 16.5)),
        lambda k, n: 0.75 + k * (0.125 + 0.004 * n),
        4,
    ),
    "cpu, model": (lambda size: 16 + 5 * size, lambda k, n: k * (6 + 2 * n), 4),
}
GPUS = list(MACHINES)[:2]


def fresh(stream, position):
    return hash((stream, position)) % 2**30


class SlowPolicy(AdaptiveLengthPolicy):
    """Each of its choices takes simulated host time."""

    def __init__(self, limits, simulation):
        super().__init__(limits, lambda: simulation.now)
        self.simulation = simulation

    def _choose(self, *batch):
        self.simulation.now += 0.5
        super()._choose(*batch)


class Simulation(Drafter):
    """A GPU overlaps with the host. Every step is noisy, a few are outliers, and all slow down with the context.

    The drafter knows each token with `rate(stream, position)`, and the same tokens whatever the draft length.
    """

    def __init__(self, machine, rate, streams=1, adaptive=True, text=fresh, drafter=None, seed=0, **limits):
        (self.verify, self.draft, self.max_length), self.gpu = MACHINES[machine], machine in GPUS
        self.rate, self.streams, self.text, self.noise = rate, streams, text, random.Random(seed)
        self.now, self.free, self.behind, self.calls, self.stream_of, self.started = 0.0, 0.0, 0, 0, {}, 1000 * seed
        limits = EngineConfig(parallel=streams, prefill_chunk=2048, draft_max=self.max_length, **limits)
        policy = SlowPolicy(limits, self) if adaptive else None
        self.scheduler = make_scheduler(limits, 1 << 18, drafter or self, policy)

    def propose(self, request):
        catching_up = (1.5 + 0.004 * self.behind * self.streams) * (self.behind > 1)
        self.now += self.draft(max(request.lengths.values()), len(request.lengths)) * self.jitter() + catching_up
        self.behind, self.calls = 0, self.calls + 1
        return {span.slot: self.guesses(span, request.lengths[span.slot]) for span in request.last_tokens}

    def guesses(self, span, count):
        stream, positions = self.stream_of[span.slot], range(span.start + 1, span.start + 1 + count)
        known = (hash((at, stream, 7)) % 1009 < 1009 * self.rate(stream, at) for at in positions)
        return [self.text(stream, at) + (not right) for at, right in zip(positions, known, strict=True)]

    def jitter(self):
        return self.noise.uniform(0.97, 1.03) * (3 if self.noise.random() < 0.005 else 1)

    def launch(self, step):
        for sequence in step.new_sequences:
            self.stream_of[sequence.slot], self.started = self.started, self.started + 1
        size, context = sum(len(span.tokens) for span in step.spans), sum(span.start for span in step.spans)
        self.now += 0.15 + 0.01 * len(step.spans)
        self.free = (
            max(self.now, self.free) + (20 if step.prefill else self.verify(size) + context / 2e4) * self.jitter()
        )
        self.now, self.behind = self.now if self.gpu else self.free, self.behind + 1
        ends = [(span, end) for span in step.spans for end in range(1, len(span.tokens) + 1)]
        wanted = [(span, end) for span, end in ends if not step.prefill or end == len(span.tokens)]
        return self.free, [self.text(self.stream_of[span.slot], span.start + end) for span, end in wanted]

    def run(self, tokens, first=None, **drafting):
        """Return the tokens per millisecond, and leave each stream's outputs in `steps`."""
        self.started = self.started if first is None else first
        began, in_flight, self.steps = self.now, deque(), [[] for _ in range(self.streams)]
        for index in range(self.streams):
            prompt = [self.text(self.started + index, at) for at in range(PROMPT)]
            self.scheduler.add(
                Request(id=index, prompt=prompt, max_tokens=tokens, drafting=SpeculativeParams(**drafting))
            )
        while not self.scheduler.idle:
            if scheduled := self.scheduler.schedule():
                in_flight.append((scheduled, *self.launch(scheduled.step)))
            if not scheduled or len(in_flight) == 2 or not self.gpu:
                oldest, done, sampled = in_flight.popleft()
                self.now = max(self.now, done) + 0.1
                for output in self.scheduler.update_from_output(oldest, sampled):
                    self.steps[output.id].append(output)
        return self.streams * tokens / (self.now - began)

    def lengths(self, stream=0):
        return [step.drafted for step in self.steps[stream]]


def share_of_best(machine, streams, rate, seed=0):
    """Return the adaptive speed over the best fixed length's, after one round of other requests as a warm-up."""
    tokens, first = 1000 if streams == 1 else 160, 1000 * seed + 500
    adaptive, fixed = (Simulation(machine, lambda *_: rate, streams, each, seed=seed) for each in (True, False))
    adaptive.run(tokens // 2)
    return adaptive.run(tokens, first) / max(fixed.run(tokens, first, draft_max=k) for k in range(fixed.max_length + 1))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("streams", [1, 32])
@pytest.mark.parametrize("rate", [0.15, 0.55, 0.9])
def test_the_adaptive_length_is_nearly_as_fast_as_the_best_fixed_one(machine, streams, rate):
    assert share_of_best(machine, streams, rate) > 0.95


@pytest.mark.parametrize(("machine", "streams", "tokens"), [("dense, block", 1, 600), ("experts, chain", 32, 160)])
@pytest.mark.parametrize(("before", "rate"), [(0.9, 0.15), (0, 0.9)])
def test_earlier_requests_with_another_acceptance_rate_do_not_mislead_the_policy(
    machine, streams, tokens, before, rate
):
    adaptive = Simulation(machine, lambda *_: before, streams)
    fixed = Simulation(machine, lambda *_: rate, streams, adaptive=False)
    adaptive.run(tokens)
    adaptive.rate = fixed.rate
    assert adaptive.run(tokens, 500) > 0.95 * fixed.run(tokens, 500, draft_max=fixed.max_length * (rate > before))


def test_the_policy_seldom_switches_where_drafting_just_breaks_even():
    adaptive, plain = (Simulation("experts, chain", lambda *_: 0.6, adaptive=each) for each in (True, False))
    assert adaptive.run(3000) > 0.96 * plain.run(3000, draft_max=0)
    assert sum(now > 0 == before for before, now in itertools.pairwise(adaptive.lengths())) < 25


def test_a_settled_choice_is_made_while_the_device_works():
    adaptive, fixed = (Simulation("experts, chain", lambda *_: 0.9, adaptive=each) for each in (True, False))
    adaptive.jitter = fixed.jitter = lambda: 1
    assert adaptive.run(2000) > 0.99 * fixed.run(2000)


def share_of_plain(machine, tokens, seed=0, **options):
    adaptive, plain = (Simulation(machine, lambda *_: 0, 1, each, seed=seed, **options) for each in (True, False))
    return adaptive.run(tokens) / plain.run(tokens, draft_max=0)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_drafter_that_is_never_accepted_costs_little_and_is_warned_of_once(machine, caplog):
    assert share_of_plain(machine, 1000) > 0.98
    assert caplog.text.count("costs more time than it saves") == 1


@pytest.mark.parametrize("machine", GPUS)
def test_a_useless_drafter_costs_short_replies_little_and_resumes_once_it_is_useful(machine, caplog):
    adaptive, plain = (Simulation(machine, lambda *_: 0, adaptive=each) for each in (True, False))
    shares = [adaptive.run(40) / plain.run(40, draft_max=0) for _ in range(40)]
    assert statistics.mean(shares[15:]) > 0.97 and caplog.text.count("costs more time than it saves") == 1
    adaptive.rate = plain.rate = lambda *_: 0.9
    shares = [adaptive.run(40, 900 + i) / plain.run(40, 900 + i) for i in range(30)]
    assert statistics.mean(shares[15:]) > 0.95


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(("rate", "warnings"), [(0.01, 1), (0.5, 0)])
def test_a_useless_drafter_that_cannot_be_paused_is_warned_of(adaptive, rate, warnings, caplog):
    Simulation("dense, block", lambda *_: rate, adaptive=adaptive, draft_min=1).run(700)
    assert caplog.text.count("costs more time than it saves") == warnings


@pytest.mark.parametrize("machine", GPUS)
def test_a_drafter_that_proposes_nothing_costs_little(machine):
    assert share_of_plain(machine, 1000, drafter=NgramDrafter()) > 0.99


@pytest.mark.parametrize("machine", GPUS)
def test_probes_resume_a_paused_drafter(machine):
    simulation = Simulation(machine, lambda stream, at: 0.9 * (at > 700))
    simulation.run(2200)
    assert sum(simulation.lengths()[300:600]) < 5
    assert statistics.mean(simulation.lengths()[-100:]) >= 2.5


@pytest.mark.parametrize("draft_min", [0, 2])
def test_each_sequence_gets_its_own_length_and_at_least_the_minimum(draft_min):
    simulation = Simulation("cpu, model", lambda stream, at: 0.97 if stream < 6 else 0.02, 8, draft_min=draft_min)
    simulation.draft = lambda k, n: k
    simulation.run(300)
    usual = [statistics.median(simulation.lengths(stream)[20:60]) for stream in range(8)]
    assert statistics.mean(usual[:6]) > draft_min + 1 and usual[6:] == [draft_min] * 2


def test_a_sequence_with_early_rejections_gets_drafts_again_later():
    simulation = Simulation("dense, block", lambda stream, at: 0.9 * (stream > 0 or at > PROMPT + 40), 16)
    simulation.run(1500)
    assert any(simulation.lengths()[60:250])
    assert len(simulation.steps[0]) < 1.5 * len(simulation.steps[1])


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_request_narrows_the_servers_bounds(adaptive):
    simulation = Simulation("dense, block", lambda *_: 0.5, adaptive=adaptive)
    for bounds, length in [
        (dict(draft_max=0), 0),
        (dict(draft_min=3, draft_max=3), 3),
        (dict(draft_min=9, draft_max=2), 2),
    ]:
        simulation.run(60, **bounds)
        assert set(simulation.lengths()[2:-4]) == {length}
    simulation.run(60, draft_min=99)
    assert set(simulation.lengths()[2:-8]) == {7}


def test_a_request_forces_acceptance_only_on_a_server_that_does():
    for forced, steps in ((None, 81), (2, 11)):
        simulation = Simulation("dense, block", lambda *_: 0, adaptive=False, synthetic_length=forced)
        simulation.run(81, synthetic_length=8)
        assert len(simulation.steps[0]) == steps


def quoting(stream, position):
    """This text repeats an earlier passage from position 500 to 800."""
    return fresh(stream, position - 400 * (500 <= position < 800))


@pytest.mark.parametrize("rate", [0, 0.8])
def test_a_long_ngram_match_replaces_the_drafter_even_during_a_pause(rate):
    plain, simulation = (Simulation("experts, chain", lambda *_: rate, text=each) for each in (fresh, quoting))
    plain.run(1000), simulation.run(1000)
    tokens = [token for step in simulation.steps[0] for token in step.tokens]
    assert tokens == [quoting(0, at) for at in range(PROMPT, PROMPT + 1000)]
    inside = set(tokens[530 - PROMPT : 790 - PROMPT])
    quoted = [step for step in simulation.steps[0] if step.tokens[0] in inside][-60:]
    assert statistics.mean(step.accepted for step in quoted) > 2.8
    assert simulation.calls <= plain.calls - 60 * math.ceil(rate) + 2


def copying(stream, position):
    """This text repeats its first 1,000 tokens."""
    return fresh(stream, position % 1000)


def copying_speed(machine, rate, lookup_max, streams=1, **drafting):
    """Return the simulation, and its tokens per millisecond while it copies."""
    before, whole = (Simulation(machine, lambda *_: rate, streams, text=copying, lookup_max=lookup_max) for _ in "ab")
    return whole, streams * 1000 / (
        streams * (2000 / whole.run(2000, **drafting) - 1000 / before.run(1000, **drafting))
    )


@pytest.mark.parametrize("rate", [0.6, 0.99])
def test_long_drafts_speed_up_a_copy_even_if_the_drafter_predicts_it(rate):
    (simulation, long), (_, short) = (copying_speed("dense, block", rate, each) for each in (32, 0))
    assert long > 1.6 * short and 31 <= max(simulation.lengths()) <= 32


def test_long_drafts_stay_within_the_requests_and_the_steps_limits():
    simulation, _ = copying_speed("dense, block", 0.6, 32, draft_max=15)
    assert max(simulation.lengths()) == 15
    simulation, sizes = Simulation("dense, block", lambda *_: 0.6, 3, text=copying, lookup_max=32), []
    launch = simulation.launch
    simulation.launch = lambda step: (step.prefill or sizes.append(step.num_tokens), launch(step))[1]
    simulation.run(1500)
    assert 3 * 8 < max(sizes) <= 2 + 32 + 7


def test_matches_that_soon_end_get_no_long_drafts():
    def idioms(stream, position):
        return fresh(stream, position % 20) if position % 20 < 15 else fresh(stream, position + 99)

    long, short = (Simulation("dense, block", lambda *_: 0.7, text=idioms, lookup_max=each) for each in (32, 0))
    assert long.run(3000) > 0.97 * short.run(3000)


def test_no_ngram_match_is_used_at_a_fixed_length_or_under_synthetic_acceptance():
    for options, bounds in ((dict(), dict(draft_min=2, draft_max=2)), (dict(synthetic_length=5), dict())):
        simulation = Simulation("experts, chain", lambda *_: 1, text=quoting, **options)
        simulation.run(900, **bounds)
        assert simulation.calls == sum(map(bool, simulation.lengths()))


def test_prefill_chunks_are_scheduled_asynchronously_despite_a_drafter():
    scheduler = make_scheduler(EngineConfig(parallel=1, prefill_chunk=64, draft_max=3, adaptive=True), 1024, Drafter())
    scheduler.add(Request(id=0, prompt=[1] * 128, max_tokens=9))
    assert [bool(scheduler.schedule()) for _ in range(3)] == [True, True, False]
