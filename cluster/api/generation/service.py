"""Pairs a model with the engine that runs it, and decides which requests to admit."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.metrics import Metrics
from tandem.cluster.api.generation.served_model import ServedModel
from tandem.cluster.client.engine_client import EngineClient
from tandem.placement.schema.plan import Plan

_SHORT_INPUT = 2048  # This many characters or tokens take about as long to process as a hand-off to a thread.

# These pools are separate from asyncio's default one, so that a restart or /status never queues behind prompts.
# The context length does not bound a text that is only counted, so such texts have a pool of their own.
_PROMPT_POOL, _COUNTING_POOL = ThreadPoolExecutor(8, "prepare"), ThreadPoolExecutor(2, "count")

_Result = TypeVar("_Result")


class Engine(Protocol):
    """What the API needs from the supervisor of a model's actors."""

    plan: Plan  # A restart may replace the plan.
    client: EngineClient | None  # This is None until the actors have started for the first time.

    async def status(self) -> Mapping[str, Any]:
        """Return the engine's part of /status, which includes `actors`. This must not block."""


class Service:
    """The state that all routes share: the model, its engine, the admission limit and the metrics."""

    def __init__(self, model: ServedModel, engine: Engine, max_queue: int = 1024) -> None:
        self.model, self.engine = model, engine
        self.max_queue = max_queue  # This many sequences may wait beyond those that the plan runs at once.
        self.draining = False
        self.metrics = Metrics()
        self.preprocessing: Counter[ThreadPoolExecutor] = Counter()  # Each pool has this many unfinished tasks.

    @property
    def ready(self) -> bool:
        return self.engine.client is not None and self.engine.client.alive and not self.draining

    def check_health(self) -> None:
        if not self._open_client().alive:
            raise _unavailable("An actor has failed, and the engine is restarting. Requests wait for it.")

    def admit(self) -> EngineClient:
        """Return the client for a new request, or raise a 429 or 503 error.

        A request is admitted during a restart. If the queue has any room, all of the request's sequences are admitted.
        """
        client = self._open_client()
        self.refuse_if_busy()
        return client

    def refuse_if_busy(self) -> None:
        self._refuse_if_full(self.engine.client.unfinished if self.engine.client else 0)

    async def preprocess(self, length: float, work: Callable[[], _Result], *, generates: bool = True) -> _Result:
        """Run `work` on an input of this length. A long input goes to a thread, since it would stall every stream."""
        if generates:
            self.refuse_if_busy()  # `admit` checks again, but by then the work is done.
        if length <= _SHORT_INPUT:
            return work()
        pool = _PROMPT_POOL if generates else _COUNTING_POOL
        self._refuse_if_full(self.preprocessing[pool])
        self.preprocessing[pool] += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        finally:
            self.preprocessing[pool] -= 1

    def _refuse_if_full(self, count: int) -> None:
        if count >= self.engine.plan.engine_config.parallel + self.max_queue:
            self.metrics.requests.labels("rejected").inc()
            message = f"The server is busy: {self.max_queue} sequences are waiting (--max-queue). Try again shortly."
            raise ApiError(429, message, code="queue_full")

    def _open_client(self) -> EngineClient:
        if self.draining:
            raise _unavailable("The server is shutting down.")
        if self.engine.client is None or self.engine.client.closed:
            raise _unavailable("The engine is starting or has stopped. Try again shortly.")
        return self.engine.client


def _unavailable(message: str) -> ApiError:
    return ApiError(503, message, code="engine_unavailable")
