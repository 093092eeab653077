"""The adaptive draft length, on a model of the hardware: no clock is read."""

import random

import pytest

from tandem.placement.plan import Limits
from tandem.workers.engine.pacing import AdaptivePacer

LONGEST = 7
# Milliseconds to verify so many rows, and to draft so many tokens for so many sequences.
MACHINES = {
    "a GPU and a block drafter": (lambda rows: 7 + 0.25 * max(rows - 8, 0), lambda k, n: 1.8 + 0.01 * n * k),
    "a GPU and a chain drafter": (lambda rows: 4 + 0.3 * rows**0.9, lambda k, n: 0.4 + 0.3 * k),
    "a CPU and a draft model": (lambda rows: 16 + 5 * rows, lambda k, n: k * (6 + 2 * n)),
}


def run(machine, chances, steps=800, fewest=0):
    """Tokens a millisecond, and each step's lengths. `chances(step)` has each sequence's chance of a right token."""
    (verify, draft), rng, slots = MACHINES[machine], random.Random(0), list(range(len(chances(0))))
    now, tokens, chosen = 0.0, 0, []
    limits = Limits(parallel=len(slots), prefill_chunk=1, draft_max=LONGEST, draft_min=fewest)
    pacer = AdaptivePacer(limits, lambda: now)
    for step in range(steps):
        lengths = pacer.lengths(slots, LONGEST)
        drafting = draft(max(lengths), len(slots)) if any(lengths) else 0
        now += drafting + verify(sum(lengths) + len(slots)) * rng.uniform(0.97, 1.03)
        pacer.digested(lengths, max(lengths), drafting)
        for slot, length, chance in zip(slots, lengths, chances(step), strict=True):
            accepted = next((i for i in range(length) if rng.random() >= chance), length)
            tokens += 1 + accepted
            if length:
                pacer.verified(slot, length, accepted)
        chosen.append(lengths)
    return tokens / now, chosen


def fixed_rate(machine, chances, length):
    verify, draft = MACHINES[machine]
    tokens = sum(chance**kept for chance in chances for kept in range(length + 1))
    return tokens / (verify(len(chances) * (1 + length)) + bool(length) * draft(length, len(chances)))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("streams", [1, 32])
@pytest.mark.parametrize("chance", [0.15, 0.55, 0.9])
def test_it_comes_near_the_best_fixed_length(machine, streams, chance):
    rate, _ = run(machine, lambda step: [chance] * streams, 2000 if streams == 1 else 700)
    assert rate > 0.95 * max(fixed_rate(machine, [chance] * streams, length) for length in range(LONGEST + 1))


@pytest.mark.parametrize("machine", list(MACHINES)[:2])
def test_a_drafter_that_is_never_right_costs_little_and_is_warned_of_once(machine, caplog):
    rate, _ = run(machine, lambda step: [0.0], 1000)
    assert rate > 0.98 * fixed_rate(machine, [0.0], 0)
    assert caplog.text.count("stopped paying") == 1


def test_probes_bring_it_back(caplog):
    _, chosen = run("a GPU and a block drafter", lambda step: [0.9 * (step > 600)], 1300)
    assert sum(length for (length,) in chosen[400:600]) < 10
    assert min(length for (length,) in chosen[-100:]) > 3


def test_each_sequence_gets_its_own_length_and_none_less_than_the_fewest():
    for fewest in (0, 2):
        _, chosen = run("a GPU and a chain drafter", lambda step: [0.95] * 2 + [0.02] * 6, 200, fewest)
        assert min(chosen[-1][:2]) >= 5 and set(chosen[-1][2:]) == {fewest}
