"""The interface of a draft length policy, and the policy that always drafts the maximum length."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from tandem.placement.schema.plan import EngineConfig

log = logging.getLogger(__name__)

# A drafter that cannot be paused draws a warning if this many drafts average fewer accepted tokens than this.
_WARNING_WINDOW, _MIN_MEAN_ACCEPTED = 256, 0.05


class DraftTiming(NamedTuple):
    """The size and duration of one step's call to the drafter."""

    sequences: int
    max_length: int
    seconds: float


NO_DRAFTING = DraftTiming(0, 0, 0.0)


class DraftLengthPolicy:
    """Makes every draft as long as the server and the request allow."""

    paused = False  # The latest step had no drafts, so the next one can be scheduled asynchronously.

    def __init__(self, config: EngineConfig, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock, self._config = clock, config
        self._bounds = [(config.draft_min, config.draft_max)] * config.parallel
        self._recently_accepted: list[int] = []
        self._warned = False

    def add(self, slot: int, draft_min: int, draft_max: int | None) -> None:
        """Register a sequence with its request's bounds, which can only narrow the server's."""
        draft_max = self._config.draft_max if draft_max is None else min(draft_max, self._config.draft_max)
        self._bounds[slot] = min(max(draft_min, self._config.draft_min), draft_max), draft_max

    def adapts(self, slot: int) -> bool:
        """Return whether the policy has a choice of draft lengths for this sequence."""
        return False

    def lengths(self, slots: list[int], matched: list[int], limit: int, may_be_long: bool) -> list[int]:
        """Return the draft lengths for the next decode step. The slots in `matched` have a long n-gram match.

        With `may_be_long`, their drafts may exceed `limit` in a step of at most `max_lookup_step_tokens`. If the step
        is scheduled asynchronously, the lengths go unused, and the following step asks again.
        """
        lengths = [min(self._bounds[slot][1], limit) for slot in slots]
        self.paused = not any(lengths)
        return lengths

    def plan_ahead(self) -> None:
        """Do deferred work while the device verifies."""

    def use_lookup(self, lengths: dict[int, int]) -> set[int]:
        """Record that these drafts are about to be made, and return the slots that should use their n-gram match."""
        return set()

    def on_match_checked(self, slot: int, count: int, predicted: int) -> None:
        """Record how many of a sequence's `count` new tokens its n-gram match predicted, whether used or not."""

    def on_verified(self, slot: int, drafted: int, accepted: int) -> None:
        if drafted:
            self._recently_accepted.append(accepted)
        if len(self._recently_accepted) == _WARNING_WINDOW:
            if sum(self._recently_accepted) < _MIN_MEAN_ACCEPTED * _WARNING_WINDOW:
                self._warn_once("It cannot be paused, because a minimum draft length is set.")
            self._recently_accepted.clear()

    def on_step_done(self, lengths: list[int], timing: DraftTiming) -> None:
        """Record a finished step. `lengths` holds its draft lengths, and is empty for a prefill step."""

    def _warn_once(self, consequence: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("The drafter costs more time than it saves. %s", consequence)
