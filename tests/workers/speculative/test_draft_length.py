"""The adaptive draft length, through the real scheduler and on models of hardware: no clock is read."""

import itertools
import math
import random
import statistics
from collections import deque

import numpy as np
import pytest

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.drafters.base import Drafter
from tandem.workers.drafters.ngram import NgramDrafter
from tandem.workers.engine.scheduler import Scheduler
from tandem.workers.protocol.messages import Request, SpeculativeParams
from tandem.workers.speculative.draft_length import AdaptivePacer, Pacer

PROMPT = 64


def padded(rows):
    return next(size for size in (1, 2, 4, 8, 16, 24, *range(32, 300, 16)) if size >= rows)


def between(rows, milliseconds):
    return lambda count: np.interp(padded(count), rows, milliseconds)


# Milliseconds to verify so many rows, and to draft so many tokens for so many sequences; and the longest draft.
# The first two pass through figures from an H100: Qwen3.8-27B with DFlash2, and Gemma 4 26B-A4B with EAGLE-3.
MACHINES = {
    "dense, block": (between((1, 4, 8, 32, 256), (6.4, 6.9, 7.3, 14.7, 50)), lambda k, n: 2 + 0.1 * n, 7),
    "experts, chain": (
        lambda rows: np.interp(rows, (1, 2, 5, 32, 64, 96, 160), (2.1, 2.65, 3.5, 8.2, 11.1, 13, 16.5)),
        lambda k, n: 0.75 + k * (0.125 + 0.004 * n),
        4,
    ),
    "cpu, model": (lambda rows: 16 + 5 * rows, lambda k, n: k * (6 + 2 * n), 4),
}
GPUS = list(MACHINES)[:2]


def fresh(stream, position):
    return hash((stream, position)) % 2**30


class SlowPacer(AdaptivePacer):
    """Its thinking takes the host's time."""

    def __init__(self, limits, simulation):
        super().__init__(limits, lambda: simulation.now)
        self.simulation = simulation

    def _choose(self, *occasion):
        self.simulation.now += 0.5
        super()._choose(*occasion)


class Simulation(Drafter):
    """A GPU works while the host does. Every step is noisy, a few are disturbed, and all slow down with the context.

    The drafter knows each token with `chance(stream, position)`, and the same tokens whatever the draft length.
    """

    def __init__(self, machine, chance, streams=1, adaptive=True, text=fresh, drafter=None, seed=0, **limits):
        (self.verify, self.draft, self.longest), self.gpu = MACHINES[machine], machine in GPUS
        self.chance, self.streams, self.text, self.noise = chance, streams, text, random.Random(seed)
        self.now, self.free, self.behind, self.asks, self.stream_of, self.started = 0.0, 0.0, 0, 0, {}, 1000 * seed
        limits = EngineConfig(parallel=streams, prefill_chunk=2048, draft_max=self.longest, **limits)
        pacer = SlowPacer(limits, self) if adaptive else Pacer()
        self.scheduler = Scheduler(limits, 1 << 18, drafter or self, pacer)

    def propose(self, ask):
        catching_up = (1.5 + 0.004 * self.behind * self.streams) * (self.behind > 1)
        self.now += self.draft(max(ask.lengths.values()), len(ask.lengths)) * self.jitter() + catching_up
        self.behind, self.asks = 0, self.asks + 1
        return {run.slot: self.guesses(run, ask.lengths[run.slot]) for run in ask.last_tokens}

    def guesses(self, run, count):
        stream, positions = self.stream_of[run.slot], range(run.start + 1, run.start + 1 + count)
        known = (hash((at, stream, 7)) % 1009 < 1009 * self.chance(stream, at) for at in positions)
        return [self.text(stream, at) + (not right) for at, right in zip(positions, known, strict=True)]

    def jitter(self):
        return self.noise.uniform(0.97, 1.03) * (3 if self.noise.random() < 0.005 else 1)

    def launch(self, step):
        for arrival in step.new_sequences:
            self.stream_of[arrival.slot], self.started = self.started, self.started + 1
        rows, context = sum(len(run.tokens) for run in step.spans), sum(run.start for run in step.spans)
        self.now += 0.15 + 0.01 * len(step.spans)
        self.free = (
            max(self.now, self.free) + (20 if step.prefill else self.verify(rows) + context / 2e4) * self.jitter()
        )
        self.now, self.behind = self.now if self.gpu else self.free, self.behind + 1
        ends = [(run, end) for run in step.spans for end in range(1, len(run.tokens) + 1)]
        wanted = [(run, end) for run, end in ends if not step.prefill or end == len(run.tokens)]
        return self.free, [self.text(self.stream_of[run.slot], run.start + end) for run, end in wanted]

    def run(self, tokens, first=None, **drafting):
        """Tokens a millisecond. Each stream's outputs are left in `steps`."""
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


def share_of_best(machine, streams, chance, seed=0):
    """After one round of other requests, as on a server that is in use."""
    tokens, first = 1000 if streams == 1 else 160, 1000 * seed + 500
    adaptive, fixed = (Simulation(machine, lambda *_: chance, streams, each, seed=seed) for each in (True, False))
    adaptive.run(tokens // 2)
    return adaptive.run(tokens, first) / max(fixed.run(tokens, first, draft_max=k) for k in range(fixed.longest + 1))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("streams", [1, 32])
@pytest.mark.parametrize("chance", [0.15, 0.55, 0.9])
def test_it_comes_near_the_best_fixed_length(machine, streams, chance):
    assert share_of_best(machine, streams, chance) > 0.95


@pytest.mark.parametrize(("machine", "streams", "tokens"), [("dense, block", 1, 600), ("experts, chain", 32, 160)])
@pytest.mark.parametrize(("before", "chance"), [(0.9, 0.15), (0, 0.9)])
def test_it_is_not_misled_by_earlier_requests_that_were_otherwise(machine, streams, tokens, before, chance):
    adaptive = Simulation(machine, lambda *_: before, streams)
    fixed = Simulation(machine, lambda *_: chance, streams, adaptive=False)
    adaptive.run(tokens)
    adaptive.chance = fixed.chance
    assert adaptive.run(tokens, 500) > 0.95 * fixed.run(tokens, 500, draft_max=fixed.longest * (chance > before))


def test_where_drafting_just_breaks_even_it_seldom_changes_its_mind():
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
def test_a_drafter_that_is_never_right_costs_little_and_is_warned_of_once(machine, caplog):
    assert share_of_plain(machine, 1000) > 0.98
    assert caplog.text.count("stopped paying") == 1


@pytest.mark.parametrize("machine", GPUS)
def test_nor_does_it_cost_short_replies_much_and_it_still_comes_back(machine, caplog):
    adaptive, plain = (Simulation(machine, lambda *_: 0, adaptive=each) for each in (True, False))
    shares = [adaptive.run(40) / plain.run(40, draft_max=0) for _ in range(40)]
    assert statistics.mean(shares[15:]) > 0.97 and caplog.text.count("stopped paying") == 1
    adaptive.chance = plain.chance = lambda *_: 0.9
    shares = [adaptive.run(40, 900 + i) / plain.run(40, 900 + i) for i in range(30)]
    assert statistics.mean(shares[15:]) > 0.95


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(("chance", "warnings"), [(0.01, 1), (0.5, 0)])
def test_a_hopeless_drafter_that_may_not_rest_is_warned_of_too(adaptive, chance, warnings, caplog):
    Simulation("dense, block", lambda *_: chance, adaptive=adaptive, draft_min=1).run(700)
    assert caplog.text.count("stopped paying") == warnings


@pytest.mark.parametrize("machine", GPUS)
def test_nor_does_one_that_finds_nothing_to_propose(machine):
    assert share_of_plain(machine, 1000, drafter=NgramDrafter()) > 0.99


@pytest.mark.parametrize("machine", GPUS)
def test_probes_bring_it_back(machine):
    simulation = Simulation(machine, lambda stream, at: 0.9 * (at > 700))
    simulation.run(2200)
    assert sum(simulation.lengths()[300:600]) < 5
    assert statistics.mean(simulation.lengths()[-100:]) >= 2.5


@pytest.mark.parametrize("fewest", [0, 2])
def test_each_sequence_gets_its_own_length_and_none_less_than_the_fewest(fewest):
    simulation = Simulation("cpu, model", lambda stream, at: 0.97 if stream < 6 else 0.02, 8, draft_min=fewest)
    simulation.draft = lambda k, n: k
    simulation.run(300)
    usual = [statistics.median(simulation.lengths(stream)[20:60]) for stream in range(8)]
    assert statistics.mean(usual[:6]) > fewest + 1 and usual[6:] == [fewest] * 2


def test_a_sequence_that_began_badly_is_not_left_out_for_good_while_others_draft():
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
    """It repeats an earlier passage from 500 to 800."""
    return fresh(stream, position - 400 * (500 <= position < 800))


@pytest.mark.parametrize("chance", [0, 0.8])
def test_a_long_match_stands_in_for_the_drafter_even_at_rest(chance):
    plain, simulation = (Simulation("experts, chain", lambda *_: chance, text=each) for each in (fresh, quoting))
    plain.run(1000), simulation.run(1000)
    tokens = [token for step in simulation.steps[0] for token in step.tokens]
    assert tokens == [quoting(0, at) for at in range(PROMPT, PROMPT + 1000)]
    inside = set(tokens[530 - PROMPT : 790 - PROMPT])
    quoted = [step for step in simulation.steps[0] if step.tokens[0] in inside][-60:]
    assert statistics.mean(step.accepted for step in quoted) > 2.8
    assert simulation.asks <= plain.asks - 60 * math.ceil(chance) + 2


def test_nothing_stands_in_at_a_fixed_length_or_under_forced_acceptance():
    for options, bounds in ((dict(), dict(draft_min=2, draft_max=2)), (dict(synthetic_length=5), dict())):
        simulation = Simulation("experts, chain", lambda *_: 1, text=quoting, **options)
        simulation.run(900, **bounds)
        assert simulation.asks == sum(map(bool, simulation.lengths()))


def test_a_prompts_chunks_are_queued_ahead_as_without_a_drafter():
    scheduler = Scheduler(EngineConfig(parallel=1, prefill_chunk=64, draft_max=3, adaptive=True), 1024, Drafter())
    scheduler.add(Request(id=0, prompt=[1] * 128, max_tokens=9))
    assert [bool(scheduler.schedule()) for _ in range(3)] == [True, True, False]
