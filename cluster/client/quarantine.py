"""Finds the request that crashes the engine, so that only that request fails.

A request that is in the engine at repeated crashes is quarantined: it runs alone for some tokens. It is released if
the engine survives, and it fails if the engine keeps crashing while it runs alone.
"""

from dataclasses import dataclass

_TOLERATED_CRASHES = 1  # A request is quarantined after more crashes than this.
_TOKENS_PER_CRASH = 32  # The quarantine grows with each crash, to catch a request that crashes only now and then.
_MAX_SOLO_CRASHES = 3


@dataclass(slots=True)
class CrashRecord:
    """The engine crashes that one request has been part of."""

    crashes: int = 0
    solo_crashes: int = 0  # The request ran alone at these crashes. A release resets the count.
    release_length: int = 0  # The request runs alone until it has generated this many tokens.

    @property
    def is_quarantined(self) -> bool:
        return self.release_length > 0

    @property
    def should_fail(self) -> bool:
        return self.solo_crashes >= _MAX_SOLO_CRASHES

    def add_crash(self, output_length: int, alone: bool) -> None:
        self.crashes += 1
        self.solo_crashes += alone
        if self.crashes > _TOLERATED_CRASHES:
            self.release_length = output_length + _TOKENS_PER_CRASH * (self.crashes - _TOLERATED_CRASHES)

    def release(self) -> None:
        self.solo_crashes = self.release_length = 0
