"""The policy that chooses draft lengths for the highest throughput, from measured acceptance rates and step times."""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.protocol.step import max_decode_tokens, max_lookup_step_tokens, max_span_tokens
from tandem.workers.speculative.acceptance_estimator import AcceptanceEstimator
from tandem.workers.speculative.cost_model import CostModel, token_buckets
from tandem.workers.speculative.draft_length import DraftLengthPolicy, DraftTiming

_DRAFTER_PRIOR, _LOOKUP_PRIOR = 0.7, 0.85  # These acceptance rates are optimistic, so that both sources are tried.
_TRIAL_STEPS, _SETTLED_STEPS = 2, 8  # A choice holds for this many steps.
_DECAY_STEPS = 16  # The estimates decay once in this many steps.
_MIN_PAUSE, _LONG_PAUSE, _MAX_PAUSE = 8, 256, 512  # These count the steps without the drafter between two probes.
_PROBED_SEQUENCES = 4
_PROBE_MARGIN = 0.15  # A probe continues while its acceptance rate exceeds the estimate by this much.
_SETTLED_ERROR = 0.08  # A choice can settle only if the acceptance rate's standard error is below this.
# Resuming costs a step or two to drain the queue and catch up, so each pause adds hysteresis against another change.
_RESUME_SPEEDUP, _HYSTERESIS, _HYSTERESIS_DECAY = 1.02, 0.04, 0.998


class AdaptiveLengthPolicy(DraftLengthPolicy):
    """Maximises the expected tokens per second, and pauses the drafter while drafting is slower than plain decoding.

    A paused drafter is probed at growing intervals. A choice takes a good part of a fast step's time, so a settled
    choice holds for several steps, and its successor is computed while the device is busy.
    """

    def __init__(self, config: EngineConfig, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__(config, clock)
        self._drafter_rates = AcceptanceEstimator(config.parallel, config.draft_max, _DRAFTER_PRIOR)
        self._lookup_rates = AcceptanceEstimator(config.parallel, max_span_tokens(config) - 1, _LOOKUP_PRIOR)
        self._lookup_maxes = np.zeros(config.parallel, int)
        self._proposal_rates = np.ones(config.parallel)  # The drafter returns a draft for this share of its requests.
        # The verify time depends on the token count, and on whether the step is scheduled asynchronously.
        self._verify_cost = CostModel(token_buckets(max_decode_tokens(config)), -0.05, 0.1)
        # The draft time depends on the longest draft, and on the logarithm of the batch size.
        self._draft_cost = CostModel(list(range(1, config.draft_max + 1)), 0.2, 0.3)

        # The choice is for these arguments of `lengths`.
        self._batch: tuple[list[int], list[int], int, bool] = [], [], 0, False
        self._chosen: list[int] = []
        self._lookup_slots: set[int] = set()
        self._drafter_slots: set[int] = set()  # The drafter's proposals for these await verification.
        self._step = self._next_choice = self._max_timed_tokens = 0
        self._pause, self._paused_since = float(_MIN_PAUSE), 0
        # A new sequence cuts the pause to this length, which doubles if the probes for the previous one failed.
        self._pause_limit, self._probe_failed = _MIN_PAUSE, False
        self._probe: list[bool] | None = None  # During a probe, this records whether each of its drafts was accepted.
        self._adapting = self._confident = False
        self._hysteresis = 0.0
        self._deferred: list[Callable[[], None]] = []  # These model updates wait until the host has time.
        # A step's shape is its batch size, its token count and its longest draft.
        self._last_shape, self._last_end, self._repeats = (0, 0, 0), 0.0, 0

    def add(self, slot: int, draft_min: int, draft_max: int | None) -> None:
        super().add(slot, draft_min, draft_max)
        self._drafter_rates.reset(slot)
        self._lookup_rates.reset(slot)
        longest = max_span_tokens(self._config) - 1
        self._lookup_maxes[slot] = longest if draft_max is None else min(draft_max, longest)
        self._proposal_rates[slot] = 1
        self._drafter_slots.discard(slot)
        if self._probe_failed:
            self._pause_limit, self._probe_failed = min(2 * self._pause_limit, _LONG_PAUSE // 2), False
        self._next_choice, self._pause = 0, min(self._pause, self._pause_limit)
        self._hysteresis /= 2
        self._last_shape = 0, 0, 0  # The engine may have been idle, so the next step's time is not used.

    def adapts(self, slot: int) -> bool:
        return self._bounds[slot][0] < self._bounds[slot][1]

    def lengths(self, slots: list[int], matched: list[int], limit: int, may_be_long: bool) -> list[int]:
        batch = slots, matched, limit, may_be_long and bool(matched)
        if self._step >= self._next_choice or batch != self._batch:
            self._batch = batch
            self._choose(*batch)
        self.paused = not any(self._chosen)
        return self._chosen

    def plan_ahead(self) -> None:
        self._run_deferred()
        if self._confident and self._probe is None and self._step + 1 == self._next_choice:
            self._choose(*self._batch)
            self._next_choice += 1

    def use_lookup(self, lengths: dict[int, int]) -> set[int]:
        self._drafter_slots |= lengths.keys() - self._lookup_slots
        if self._probe is not None:
            self._next_choice = 0
        return lengths.keys() & self._lookup_slots

    def on_match_checked(self, slot: int, count: int, predicted: int) -> None:
        self._lookup_rates.add(slot, count, predicted)

    def on_verified(self, slot: int, drafted: int, accepted: int) -> None:
        draft_min, draft_max = self._bounds[slot]
        if draft_min:
            super().on_verified(slot, drafted, accepted)
        if slot in self._drafter_slots and draft_min < draft_max:
            if not drafted or self._proposal_rates[slot] < 1:
                self._proposal_rates[slot] += (bool(drafted) - self._proposal_rates[slot]) / 16
            self._drafter_rates.add(slot, drafted, accepted)
            if self._probe is not None:
                self._probe.append(accepted > 0)
        self._drafter_slots.discard(slot)

    def on_step_done(self, lengths: list[int], timing: DraftTiming) -> None:
        now, count = self.clock(), len(lengths)
        shape, previous, start = (count, count + sum(lengths), timing.max_length), self._last_shape, self._last_end
        self._last_shape, self._last_end, self._repeats = shape, now, (self._repeats + 1) * (shape == previous)
        self._step += bool(count)
        if not count or not self._adapting:
            return
        if self._step % _DECAY_STEPS == 0:
            self._deferred.append(self._decay)
        if count != previous[0]:
            change = abs(math.log(count / previous[0])) / 4 if previous[0] else 0.3
            self._deferred.append(partial(self._verify_cost.loosen_level, change))
        if not previous[0] or (self._repeats > _TRIAL_STEPS and self._repeats % 4):
            return
        plain, was_plain = shape[1:] == (count, 0), previous[1:] == (previous[0], 0)
        if was_plain or not plain:  # The first step without drafts is not asynchronous, so its time is atypical.
            self._deferred.append(partial(self._verify_cost.add, shape[1], plain, now - start - timing.seconds))
            self._max_timed_tokens = max(self._max_timed_tokens, shape[1])
        if timing.sequences:
            sample = timing.max_length, math.log(timing.sequences), timing.seconds
            self._deferred.append(partial(self._draft_cost.add, *sample, upper_bound=not previous[2]))

    def _run_deferred(self) -> None:
        for update in self._deferred:
            update()
        self._deferred.clear()

    def _decay(self) -> None:
        for cost in (self._verify_cost, self._draft_cost):
            cost.decay(_DECAY_STEPS)
        for rates in (self._drafter_rates, self._lookup_rates):  # During a pause, the probes detect any change.
            rates.decay(_DECAY_STEPS / (4 if self.paused else 1))
        self._hysteresis *= _HYSTERESIS_DECAY**_DECAY_STEPS

    def _choose(self, slots: list[int], matched: list[int], limit: int, may_be_long: bool) -> None:
        """Choose each sequence's draft length and source, and the step at which to choose again."""
        self._run_deferred()
        mins, maxes = np.minimum([self._bounds[slot] for slot in slots], limit).T
        previous, probe = self._chosen, self._probe
        self._adapting, self._probe, self._lookup_slots = bool((mins < maxes).any()), None, set()
        if not self._adapting:
            self._chosen, self._next_choice, self._paused_since = maxes.tolist(), 1 << 62, self._step
            return
        rates, proposing = self._drafter_rates.rates(slots), self._proposal_rates[slots]
        if matched:
            lengths, speedup = self._best_with_lookup(rates, proposing, mins, maxes)
        else:
            lengths, speedup = self._best_lengths(rates.cumprod(1), proposing, np.zeros(len(slots), bool), mins, maxes)
        # A paused drafter yields no measurements, so uncertainty counts in favour of drafting.
        error = self._drafter_rates.std_error(slots, float(rates[:, 0].mean())) * proposing.mean() / len(slots) ** 0.5
        threshold = _RESUME_SPEEDUP + self._hysteresis if self.paused else 1 - self._hysteresis / 2
        worthwhile = speedup * (1 + error / (2 if self.paused else 1)) > threshold
        self._chosen = lengths if worthwhile or mins.any() else [0] * len(slots)
        self._confident, timed = error < _SETTLED_ERROR, self._last_shape[1] == len(slots) + sum(self._chosen)
        settled = self._confident and timed and sum(previous) == sum(self._chosen)
        self._next_choice = self._step + (_SETTLED_STEPS if settled else _TRIAL_STEPS)
        drafting = {slot for slot, length in zip(slots, self._chosen, strict=True) if length}
        if drafting - self._lookup_slots:
            self._pause, self._paused_since = max((0.8 if settled else 1) * self._pause, _MIN_PAUSE), self._step
            if settled or any(probe or ()):
                self._pause_limit, self._probe_failed = _MIN_PAUSE, False
        elif not drafting:
            if any(previous) and probe is None:
                self._pause, self._paused_since = min(2 * self._pause, _MAX_PAUSE), self._step
                self._hysteresis += _HYSTERESIS
            allowed = [slot for slot, maximum in zip(slots, maxes, strict=True) if maximum]
            self._pause_or_probe(allowed, probe or [], float(proposing @ rates[:, 0]) / len(slots))

    def _best_with_lookup(
        self, rates: np.ndarray, proposing: np.ndarray, mins: np.ndarray, maxes: np.ndarray
    ) -> tuple[list[int], float]:
        """Choose each matched sequence's source, and then the lengths as `_best_lengths` does.

        The drafter's `rates` and `proposing` are overwritten for the sequences that use their match.
        """
        slots, matched, _, may_be_long = self._batch
        room = (max_lookup_step_tokens(self._config) - len(slots)) * may_be_long
        may_be_long = room > max(self._config.draft_max, mins.sum())
        lookup_rates, lookup_maxes = (
            self._lookup_rates.rates(slots),
            self._lookup_maxes[slots] if may_be_long else maxes,
        )
        gains, lookup_gains = np.zeros_like(lookup_rates), lookup_rates.cumprod(1)
        gains[:, : rates.shape[1]], positions = rates.cumprod(1), np.arange(gains.shape[1])
        from_drafter = proposing * gains.sum(1, where=positions < maxes[:, None])
        lookup = np.isin(slots, matched) & (lookup_gains.sum(1, where=positions < lookup_maxes[:, None]) > from_drafter)
        rates[lookup], gains[lookup], proposing[lookup] = (
            lookup_rates[lookup, : rates.shape[1]],
            lookup_gains[lookup],
            1,
        )
        self._lookup_slots = {slot for slot, looks_up in zip(slots, lookup, strict=True) if looks_up}
        choices = [self._best_lengths(gains, proposing, lookup, mins, maxes)]
        if may_be_long and lookup.any():
            choices.append(
                self._best_lengths(gains, proposing, lookup, mins, np.where(lookup, lookup_maxes, maxes), room)
            )
        return max(choices, key=lambda choice: choice[1])

    def _pause_or_probe(self, allowed: list[int], probe: list[bool], rate: float) -> None:
        """A probe drafts one token for a few sequences. It continues and widens while it beats the estimated `rate`."""
        min_trials = 4 if any(probe) else 2 if self._pause <= 2 * _MIN_PAUSE else 1
        if len(probe) >= min_trials and sum(probe) <= len(probe) * (rate + _PROBE_MARGIN):
            growth, probe = 2 if sum(probe) > len(probe) * rate else 4, []
            self._pause, self._paused_since = min(growth * self._pause, _MAX_PAUSE), self._step
            self._probe_failed = True
            if self._pause >= _LONG_PAUSE:
                self._warn_once("It is paused, and will be tried again from time to time.")
        if self._step >= self._paused_since + self._pause:
            probed = sorted(allowed, key=self._drafter_rates.trials)[: max(_PROBED_SEQUENCES, len(probe))]
            self._chosen, self._probe = [int(slot in probed) for slot in self._batch[0]], probe
            self._lookup_slots = set()

    def _best_lengths(
        self,
        gains: np.ndarray,
        proposing: np.ndarray,
        lookup: np.ndarray,
        mins: np.ndarray,
        maxes: np.ndarray,
        room: int | None = None,
    ) -> tuple[list[int], float]:
        """Return the best draft lengths, which add up to at most `room`, and their speedup over plain decoding.

        `gains[sequence, position]` is the probability that the draft token there is accepted. The candidates are
        sorted by it, and the search covers every count of the best ones under every limit on the drafter's length.
        """
        count, max_length = gains.shape
        owners, positions = (np.arange(max_length) < maxes[:, None]).nonzero()
        order = np.argsort(-gains[owners, positions] - (positions < mins[owners]), kind="stable")[:room]
        owners, positions, required = owners[order], positions[order], int(mins.sum())
        needs = (positions + 1) * ~lookup[owners]  # The drafter must draft this far to produce each candidate.
        limits = np.arange(needs[:required].max(initial=0), needs.max() + 1)
        included = (needs <= limits[:, None]) * proposing[owners]  # This and the next arrays are [limit, candidate].
        accepted = count + (included * gains[owners, positions]).cumsum(1)
        drafted = np.rint(included.cumsum(1)).astype(int)

        speedups = accepted / count
        if self._verify_cost.has_data:
            plain = self._verify_cost.predict(slice(count, count + 1), True)
            verify = self._verify_cost.predict(slice(count, count + len(owners) + 1), False)
            seconds = np.maximum(verify, plain)[drafted]
            if self._draft_cost.has_data:
                seconds += (self._draft_cost.predict(slice(None), math.log(count))[limits] * (limits > 0))[:, None]
            speedups *= plain / seconds
        # The predictions are optimistic, so a step may be at most twice as large as any that has been timed.
        speedups[drafted > max(required + 8, count, 2 * self._max_timed_tokens - count)] = 0
        speedups[accepted == count] = 0  # The caller decides whether to draft at all.
        speedups[:, : max(required - 1, 0)] = -1
        best, last = divmod(int(speedups.argmax()), len(owners))
        chosen = owners[: last + 1][needs[: last + 1] <= limits[best]]
        return np.bincount(chosen, minlength=count).tolist(), speedups[best, last]
