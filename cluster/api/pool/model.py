"""One model of the pool: its state, the requests that use it or wait for it, and the means to load it."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tandem.cluster.api.generation.service import Service

State = Literal["unloaded", "loading", "loaded", "unloading", "sleeping"]


class Loader:
    """Starts and stops a model's engine. This base class is for an engine that something else has started."""

    async def open(self) -> None:
        """Read the model's headers and tokenizer. This takes no device."""

    async def place(self) -> None:
        """Plan the model and reserve its devices, or raise NoRoom if other models must leave first."""

    async def start(self) -> Service:
        raise NotImplementedError

    async def drain(self) -> None:
        """Wait up to the drain timeout for the running requests."""

    async def stop(self) -> None:
        """Release whatever `place` and `start` have taken."""

    def check_health(self) -> None:
        """Raise the error with which the engine has stopped by itself, if it has."""


@dataclass(eq=False)
class PooledModel:
    """Only the pool changes these fields."""

    name: str
    loader: Loader
    aliases: Sequence[str] = ()
    sleep_idle_seconds: float | None = None
    load_on_startup: bool = False
    state: State = "unloaded"
    service: Service | None = None  # The first load sets it, and it outlives unloads.
    error: str | None = None  # The last load failed for this reason.
    users: int = 0  # This many requests hold the model.
    waiters: list[asyncio.Future[None]] = field(default_factory=list)
    loading: asyncio.Task[None] | None = None
    last_used: float = 0.0  # The time is from `time.monotonic`.
    loads: Counter[str] = field(default_factory=lambda: Counter(ok=0, failed=0))
    load_seconds: dict[str, float] = field(default_factory=dict)  # Each part of the last load took this long.

    @property
    def asleep(self) -> bool:
        return self.state != "loaded"

    @property
    def has_failed(self) -> bool:
        """Whether its engine has stopped by itself, and will not restart."""
        try:
            self.loader.check_health()
        except Exception:
            return True
        return False

    @property
    def available(self) -> bool:
        """Whether a request would be served, after a load if need be."""
        if self.service and (self.state == "loaded" or self.service.draining):
            return self.service.ready
        return True
