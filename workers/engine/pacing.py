"""How many tokens to draft for each sequence: as many as pay, by their chances and by what steps are seen to cost."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tandem.placement.plan import Limits

log = logging.getLogger(__name__)

_FIRST_CHANCE = 0.7  # hopeful, so that a drafter is tried
_PRIOR_TRIALS = 2.0
_MEMORY = 0.985  # of a sequence's record, from one draft to the next
_STEPS_A_CHOICE = 3
_SHORTEST_REST, _LONGEST_REST = 4, 128  # steps without drafts, between probes
_PROBED_SEQUENCES = 4
_FIRST_ROWS = 16
_TRUSTED_SAMPLES, _STALE_STEPS = 2, 2048


class Pacer:
    """As it stands, every draft is as long as is allowed."""

    resting = False  # the next step will have no drafts
    clock: Callable[[], float] = time.perf_counter

    def begin(self, slot: int) -> None:
        pass

    def lengths(self, slots: list[int], longest: int) -> list[int]:
        """For the next decode step."""
        return [longest] * len(slots)

    def verified(self, slot: int, drafted: int, accepted: int) -> None:
        pass

    def digested(self, lengths: list[int], asked: int, draft_seconds: float) -> None:
        """A step is over. It had drafts of these lengths, of `asked` at most; a prefill has none at all."""


@dataclass
class _Timing:
    length: float
    seconds: float
    samples: int
    step: int


class _Curve:
    """Seconds by mean draft length. Lengths that have not been seen lately are guessed hopefully, and so get tried."""

    def __init__(self) -> None:
        self._known: dict[int, _Timing] = {}
        self._step, self._last = 0, -1

    def add(self, length: float, seconds: float) -> None:
        self._step += 1
        self._known = {key: each for key, each in self._known.items() if self._step - each.step < _STALE_STEPS}
        key = math.ceil(4 * math.log2(1 + length))
        own = self._known.setdefault(key, _Timing(length, seconds, 0, self._step))
        own.samples, own.step = own.samples + 1, self._step
        if own.samples > _TRUSTED_SAMPLES:
            expected = float(self.at(np.array(length), seconds))
            change = (min(seconds, 1.5 * expected) - expected) / 4
            # What changes while the length does not, as a context grows, changes for every length.
            for each in self._known.values() if key == self._last else [own]:
                each.seconds = max(each.seconds + change, each.seconds / 2)
        elif seconds < own.seconds:  # Whatever disturbs a step makes it slower.
            own.length, own.seconds = length, seconds
        self._last = key

    @property
    def longest(self) -> float:
        return max((each.length for each in self._known.values()), default=0)

    def at(self, lengths: np.ndarray, unknown: float) -> np.ndarray:
        if not self._known:
            return np.full_like(lengths, unknown)
        seen, seconds = np.array(sorted((each.length, each.seconds) for each in self._known.values())).T
        return np.interp(lengths, seen, seconds) * np.minimum(1, (1 + lengths) / (1 + seen[0]))


class AdaptivePacer(Pacer):
    def __init__(self, limits: Limits, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock, self._fewest = clock, limits.draft_min
        # By slot and position: how often a token there was verified, and how often it was right.
        self._trials, self._hits = np.zeros((2, limits.parallel, limits.draft_max))
        self._usual_chance = _FIRST_CHANCE
        self._curves: defaultdict[int, tuple[_Curve, _Curve]] = defaultdict(lambda: (_Curve(), _Curve()))
        self._chosen: dict[int, int] = {}
        self._steps_left = 0
        self._rest, self._rested = _SHORTEST_REST, 0
        self._warned = False
        self._last_step = 0.0, 0, False  # when it ended, its sequences, and whether it had drafts

    def begin(self, slot: int) -> None:
        self._trials[slot] = self._hits[slot] = 0
        self._chosen.pop(slot, None)

    def lengths(self, slots: list[int], longest: int) -> list[int]:
        if self._steps_left <= 0 or self._chosen.keys() != set(slots):
            self._choose(slots, longest)
        self._steps_left -= 1
        at_rest = not any(self._chosen.values())
        self._rested += at_rest
        self.resting = at_rest and self._steps_left > 0
        return [self._chosen[slot] for slot in slots]

    def verified(self, slot: int, drafted: int, accepted: int) -> None:
        for record, count in ((self._trials, min(drafted, accepted + 1)), (self._hits, accepted)):
            record[slot] *= _MEMORY
            record[slot, :count] += 1
        self._usual_chance += (bool(accepted) - self._usual_chance) / 100

    def digested(self, lengths: list[int], asked: int, draft_seconds: float) -> None:
        now, (before, sequences, had_drafts) = self.clock(), self._last_step
        self._last_step = now, len(lengths), bool(asked)
        # After a change of batch the engine may have idled, and after a rest the drafter has to catch up.
        if lengths and (sequences, had_drafts) == (len(lengths), bool(asked)):
            verifying, drafting = self._curves[_size_class(len(lengths))]
            verifying.add(sum(lengths) / len(lengths), now - before - draft_seconds)
            if asked:
                drafting.add(asked, draft_seconds)

    def _choose(self, slots: list[int], longest: int) -> None:
        lengths, self._steps_left = self._best_lengths(slots, longest), _STEPS_A_CHOICE
        if any(lengths):
            self._rest, self._rested = _SHORTEST_REST, 0
        elif self._rested < self._rest:
            self._steps_left = self._rest - self._rested
        else:
            least_known = sorted(slots, key=lambda slot: self._trials[slot, 0])[:_PROBED_SEQUENCES]
            lengths = [min(int(slot in least_known), longest) for slot in slots]
            self._rest, self._rested = min(2 * self._rest, _LONGEST_REST), 0
            if self._rest == _LONGEST_REST and not self._warned:
                self._warned = True
                log.warning("The drafter has stopped paying for its time. It rests, and is tried again now and then.")
        self._chosen = dict(zip(slots, lengths, strict=True))

    def _best_lengths(self, slots: list[int], longest: int) -> list[int]:
        """Of every length to ask for, and every count of the likeliest rows to keep, the most tokens a second."""
        fewest, count = min(self._fewest, longest), len(slots)
        verifying, drafting = self._curves[_size_class(count)]
        if not longest:
            return [0] * count
        chances, chance = np.empty((count, longest)), np.full(count, self._usual_chance)
        for position in range(longest):  # Each position starts from what is known of the one before.
            trials, hits = self._trials[slots, position], self._hits[slots, position]
            chance = chances[:, position] = (hits + _PRIOR_TRIALS * chance) / (trials + _PRIOR_TRIALS)
        gains = chances.cumprod(1)
        verify_seconds = verifying.at(np.arange(count * longest + 1) / count, unknown=1)
        draft_seconds = drafting.at(np.arange(longest + 1.0), unknown=0)
        most_rows = max(_FIRST_ROWS, longest, int(3 * count * verifying.longest))  # A hopeful guess may be a dear one.
        best, best_rate = np.full(count, fewest), 0.0
        for asked in range(fewest, longest + 1):
            optional = gains[:, fewest:asked].flatten()
            order = np.argsort(-optional, kind="stable")
            tokens = count + gains[:, :fewest].sum() + np.concatenate([[0], optional[order].cumsum()])
            rates = tokens / (verify_seconds[count * fewest :][: len(tokens)] + draft_seconds[asked] * bool(asked))
            if rates.max() > best_rate:
                kept = order[: min(rates.argmax(), most_rows)] // max(asked - fewest, 1)
                best, best_rate = fewest + np.bincount(kept, minlength=count), rates.max()
        return best.tolist()


def _size_class(sequences: int) -> int:
    return round(2 * math.log2(sequences))
