"""How many tokens to draft for each sequence: as many as pay, by their chances and by what steps are seen to cost."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.drafters.ngram import LongMatch
from tandem.workers.protocol.step import max_decode_tokens
from tandem.workers.speculative.acceptance_estimator import Odds
from tandem.workers.speculative.cost_model import Curve, row_sizes

log = logging.getLogger(__name__)

_DRAFTER_HOPE, _LOOKUP_HOPE = 0.7, 0.85  # first chances, high so that both are tried
_STEPS_A_TRIAL, _STEPS_A_CHOICE, _STEPS_AN_AGE = 2, 8, 16
_SHORTEST_REST, _LONG_REST, _LONGEST_REST = 8, 256, 512  # steps without the drafter, between probes
_WATCHED_DRAFTS, _HOPELESS = 256, 0.05  # where the length is not the pacer's to choose; tokens kept of each draft
_PROBED_SEQUENCES, _SURPRISE = 4, 0.15
_SURE = 0.08  # the standard error under which a choice may be settled
_BENEFIT = 1.0  # of speed, for each unit of doubt in the chance
# Waking costs a step or two, to drain the queue and catch up. So each rest makes the next change of mind harder.
_WAKING_GAIN, _RELUCTANCE, _RELUCTANCE_MEMORY = 1.02, 0.04, 0.998


class Asked(NamedTuple):
    """Of the drafter, for one step."""

    sequences: int
    longest: int
    seconds: float


NOT_ASKED = Asked(0, 0, 0.0)


class Pacer:
    """As it stands, every draft is as long as is allowed."""

    resting = False  # the latest step had no drafts, and the next may be queued behind it
    clock: Callable[[], float] = time.perf_counter

    def __init__(self) -> None:
        self._most: dict[int, int | None] = {}
        self._watched: list[int] = []
        self._warned = False

    def begin(self, slot: int, fewest: int = 0, most: int | None = None, tokens: Sequence[int] | None = None) -> None:
        """A request may narrow the server's bounds. `tokens` will grow; without them nothing is looked up."""
        self._most[slot] = most

    def lengths(self, slots: list[int], longest: int) -> list[int]:
        """For the next decode step. If that is queued behind another, they are not used, and are asked for again."""
        lengths = [longest if (most := self._most.get(slot)) is None else min(most, longest) for slot in slots]
        self.resting = not any(lengths)
        return lengths

    def think(self) -> None:
        """The device is verifying, and the host has nothing else to do."""

    def look_up(self, counts: dict[int, int]) -> dict[int, list[int]]:
        """Of the drafts that are about to be made, those that need no drafter."""
        return {}

    def verified(self, slot: int, drafted: int, accepted: int) -> None:
        if drafted:
            self._watched.append(accepted)
        if len(self._watched) == _WATCHED_DRAFTS:
            if sum(self._watched) < _HOPELESS * _WATCHED_DRAFTS:
                self._warn("It cannot rest, because a least draft length is set.")
            self._watched.clear()

    def digested(self, lengths: list[int], asked: Asked) -> None:
        """A step is over. Its drafts had these lengths; a prefill has none at all."""

    def _warn(self, outcome: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("The drafter has stopped paying for its time. %s", outcome)


class AdaptivePacer(Pacer):
    """A choice takes a good part of a fast step. So a settled one holds for some steps, and is made a step ahead."""

    def __init__(self, limits: EngineConfig, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__()
        self.clock, self._limits = clock, limits
        self._bounds = [(limits.draft_min, limits.draft_max)] * limits.parallel
        self._matches: dict[int, LongMatch] = {}
        self._drafted = Odds(limits.parallel, limits.draft_max, _DRAFTER_HOPE)
        self._looked_up = Odds(limits.parallel, limits.draft_max, _LOOKUP_HOPE)
        self._answers = np.ones(limits.parallel)  # how often the drafter proposes anything, when it is asked
        # By rows, and whether the step is queued behind another; by the longest draft, and the log of the sequences.
        self._verifying = Curve(row_sizes(max_decode_tokens(limits)), -0.05, 0.1)
        self._drafting = Curve(list(range(1, limits.draft_max + 1)), 0.2, 0.3)

        self._occasion: tuple[list[int], list[int]] = [], []  # the slots of the choice, and those with a long match
        self._chosen: list[int] = []
        self._standing_in: set[int] = set()
        self._asked: set[int] = set()
        self._step = self._next_choice = self._most_rows = 0
        self._rest, self._rested_since = float(_SHORTEST_REST), 0
        # A newcomer cuts the rest down to this. It doubles with each newcomer for whom the drafter stayed asleep.
        self._patience, self._disappointed = _SHORTEST_REST, False
        self._probe: list[bool] | None = None  # what has come of it
        self._adapting = self._sure = False
        self._longest, self._reluctance = 0, 0.0
        self._lessons: list[Callable[[], None]] = []  # for the curves, once there is time
        self._last_step, self._last_ended, self._repeats = (0, 0, 0), 0.0, 0  # its sequences, rows and longest draft

    def begin(self, slot: int, fewest: int = 0, most: int | None = None, tokens: Sequence[int] | None = None) -> None:
        most = self._limits.draft_max if most is None else min(most, self._limits.draft_max)
        self._bounds[slot] = min(max(fewest, self._limits.draft_min), most), most
        self._matches.pop(slot, None)
        if tokens is not None and self._bounds[slot][0] < most:
            self._matches[slot] = LongMatch(tokens)
        self._drafted.forget(slot)
        self._looked_up.forget(slot)
        self._answers[slot] = 1
        self._asked.discard(slot)
        if self._disappointed:
            self._patience, self._disappointed = min(2 * self._patience, _LONG_REST // 2), False
        self._next_choice, self._rest = 0, min(self._rest, self._patience)
        self._reluctance /= 2
        self._last_step = 0, 0, 0  # The engine may have idled.

    def lengths(self, slots: list[int], longest: int) -> list[int]:
        occasion = slots, [slot for slot in slots if slot in self._matches and self._matches[slot].follow()]
        if self._step >= self._next_choice or occasion != self._occasion:
            self._occasion, self._longest = occasion, longest
            self._choose(*occasion, longest)
        self.resting = not any(self._chosen)
        return self._chosen

    def think(self) -> None:
        self._learn()
        if self._sure and self._probe is None and self._step + 1 == self._next_choice:
            self._choose(*self._occasion, self._longest)
            self._next_choice += 1

    def look_up(self, counts: dict[int, int]) -> dict[int, list[int]]:
        self._asked |= counts.keys() - self._standing_in
        if self._probe is not None:
            self._next_choice = 0
        return {slot: self._matches[slot].continuation(counts[slot]) for slot in counts.keys() & self._standing_in}

    def verified(self, slot: int, drafted: int, accepted: int) -> None:
        fewest, most = self._bounds[slot]
        if fewest:
            super().verified(slot, drafted, accepted)
        if slot in self._asked and fewest < most:
            if not drafted or self._answers[slot] < 1:
                self._answers[slot] += (bool(drafted) - self._answers[slot]) / 16
            self._drafted.add(slot, drafted, accepted)
            if self._probe is not None:
                self._probe.append(accepted > 0)
        elif drafted and fewest < most:
            self._looked_up.add(slot, drafted, accepted)
        self._asked.discard(slot)

    def digested(self, lengths: list[int], asked: Asked) -> None:
        now, count = self.clock(), len(lengths)
        step, before, began = (count, count + sum(lengths), asked.longest), self._last_step, self._last_ended
        self._last_step, self._last_ended, self._repeats = step, now, (self._repeats + 1) * (step == before)
        self._step += bool(count)
        if not count or not self._adapting:
            return
        if self._step % _STEPS_AN_AGE == 0:
            self._lessons.append(self._age)
        if count != before[0]:
            change = abs(math.log(count / before[0])) / 4 if before[0] else 0.3
            self._lessons.append(partial(self._verifying.shift, change))
        if not before[0] or (self._repeats > _STEPS_A_TRIAL and self._repeats % 4):
            return
        plain, was_plain = step[1:] == (count, 0), before[1:] == (before[0], 0)
        if was_plain or not plain:  # The first plain step was queued behind nothing.
            self._lessons.append(partial(self._verifying.add, step[1], plain, now - began - asked.seconds))
            self._most_rows = max(self._most_rows, step[1])
        if asked.sequences:
            timing = asked.longest, math.log(asked.sequences), asked.seconds
            self._lessons.append(partial(self._drafting.add, *timing, at_most=not before[2]))

    def _learn(self) -> None:
        for lesson in self._lessons:
            lesson()
        self._lessons.clear()

    def _age(self) -> None:
        for curve in (self._verifying, self._drafting):
            curve.age(_STEPS_AN_AGE)
        for odds in (self._drafted, self._looked_up):  # At rest, it is for probes to find a change.
            odds.age(_STEPS_AN_AGE / (4 if self.resting else 1))
        self._reluctance *= _RELUCTANCE_MEMORY**_STEPS_AN_AGE

    def _choose(self, slots: list[int], matched: list[int], longest: int) -> None:
        self._learn()
        fewest, most = np.minimum([self._bounds[slot] for slot in slots], longest).T
        before, probe = self._chosen, self._probe
        self._adapting, self._probe, self._standing_in = bool((fewest < most).any()), None, set()
        if not self._adapting:
            self._chosen, self._next_choice, self._rested_since = most.tolist(), 1 << 62, self._step
            return
        chances, answers = self._drafted.chances(slots), self._answers[slots]
        standing_in = np.zeros(len(slots), bool)
        if matched:
            others = self._looked_up.chances(slots)
            standing_in = np.array([slot in matched for slot in slots]) & (others.sum(1) > answers * chances.sum(1))
            chances[standing_in], answers[standing_in] = others[standing_in], 1
            self._standing_in = {slot for slot, stands in zip(slots, standing_in, strict=True) if stands}
        lengths, gain = self._best_lengths(chances.cumprod(1), answers, standing_in, fewest, most)
        # At rest nothing is learnt, so a drafter that is awake has the benefit of the doubt.
        doubt = self._drafted.doubt(slots, float(chances[:, 0].mean())) * answers.mean() / len(slots) ** 0.5
        needed = _WAKING_GAIN + self._reluctance if self.resting else 1 - self._reluctance / 2
        pays = gain * (1 + _BENEFIT * doubt / (2 if self.resting else 1)) > needed
        self._chosen = lengths if pays or fewest.any() else [0] * len(slots)
        self._sure, tried = doubt < _SURE, self._last_step[1] == len(slots) + sum(self._chosen)
        settled = self._sure and tried and sum(before) == sum(self._chosen)
        self._next_choice = self._step + (_STEPS_A_CHOICE if settled else _STEPS_A_TRIAL)
        wanted = {slot for slot, length in zip(slots, self._chosen, strict=True) if length}
        if wanted - self._standing_in:
            self._rest, self._rested_since = max((0.8 if settled else 1) * self._rest, _SHORTEST_REST), self._step
            if settled or any(probe or ()):
                self._patience, self._disappointed = _SHORTEST_REST, False
        elif not wanted:
            if any(before) and probe is None:
                self._rest, self._rested_since = min(2 * self._rest, _LONGEST_REST), self._step
                self._reluctance += _RELUCTANCE
            allowed = [slot for slot, room in zip(slots, most, strict=True) if room]
            self._rest_or_probe(allowed, probe or [], float(answers @ chances[:, 0]) / len(slots))

    def _rest_or_probe(self, allowed: list[int], probe: list[bool], chance: float) -> None:
        """A probe is one token for a few sequences. It goes on, and widens, while it does better than was expected."""
        fair_trial = 4 if any(probe) else 2 if self._rest <= 2 * _SHORTEST_REST else 1
        if len(probe) >= fair_trial and sum(probe) <= len(probe) * (chance + _SURPRISE):
            growth, probe = 2 if sum(probe) > len(probe) * chance else 4, []
            self._rest, self._rested_since = min(growth * self._rest, _LONGEST_REST), self._step
            self._disappointed = True
            if self._rest >= _LONG_REST:
                self._warn("It rests, and is tried again now and then.")
        if self._step >= self._rested_since + self._rest:
            probed = sorted(allowed, key=self._drafted.trials)[: max(_PROBED_SEQUENCES, len(probe))]
            self._chosen, self._probe = [int(slot in probed) for slot in self._occasion[0]], probe
            self._standing_in = set()

    def _best_lengths(
        self, gains: np.ndarray, answers: np.ndarray, standing_in: np.ndarray, fewest: np.ndarray, most: np.ndarray
    ) -> tuple[list[int], float]:
        """The best of every length to ask for and every count of the likeliest rows; and its speed over no drafts."""
        count, longest = gains.shape
        owners, positions = (np.arange(longest) < most[:, None]).nonzero()
        order = np.argsort(-gains[owners, positions] - (positions < fewest[owners]), kind="stable")
        owners, positions, forced = owners[order], positions[order], int(fewest.sum())
        needs = (positions + 1) * ~standing_in[owners]
        asks = np.arange(needs[:forced].max(initial=0), needs.max() + 1)
        taken = (needs <= asks[:, None]) * answers[owners]  # by length asked for, the rows in order of worth
        tokens = count + (taken * gains[owners, positions]).cumsum(1)
        rows = np.rint(taken.cumsum(1)).astype(int)

        speeds = tokens / count
        if self._verifying.known:
            plain = self._verifying.hopeful(slice(count, count + 1), True)
            seconds = np.maximum(self._verifying.hopeful(slice(count, count + len(owners) + 1), False), plain)[rows]
            if self._drafting.known:
                seconds += (self._drafting.hopeful(slice(None), math.log(count))[asks] * (asks > 0))[:, None]
            speeds *= plain / seconds
        speeds[rows > max(forced + 8, count, 2 * self._most_rows - count)] = 0  # A hopeful guess may be a dear one.
        speeds[tokens == count] = 0  # Whether to rest is for the caller to weigh.
        speeds[:, : max(forced - 1, 0)] = -1
        ask, last = divmod(int(speeds.argmax()), len(owners))
        kept = owners[: last + 1][needs[: last + 1] <= asks[ask]]
        return np.bincount(kept, minlength=count).tolist(), speeds[ask, last]
