"""What the routes need of the server around them."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.metrics import Metrics
from tandem.cluster.client.engine_client import EngineClient
from tandem.cluster.text.chat.chat_format import dialect_of
from tandem.cluster.text.chat.template import ChatTemplate
from tandem.cluster.text.tokenizer.tokenizer import Tokenizer
from tandem.placement.schema.plan import Plan
from tandem.workers.protocol.messages import GrammarVocab


@dataclass(kw_only=True)
class Service:
    """`plan` may be replaced at any time."""

    model_name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    plan: Plan
    engine: EngineClient | None  # None until the actors have started for the first time
    status: Callable[[], Awaitable[Mapping[str, Any]]]  # JSON for /status, with `actors` at least; must not block
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    vocabulary_size: int | None = None  # the model's rows, where they differ from the tokenizer's size
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the fields that a request leaves out
    max_queue: int = 1024  # sequences, beyond those that the plan runs at a time
    draining: bool = False
    # Long requests that are being tokenised, or wait to be; by whether they will generate.
    in_preparation: Counter[bool] = field(default_factory=Counter)
    metrics: Metrics = field(default_factory=Metrics)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def token_limit(self) -> int:
        """Token ids lie below this."""
        return self.vocabulary_size or self.tokenizer.size

    @property
    def marker_tokens(self) -> frozenset[int]:
        return dialect_of(self.template).marker_tokens if self.template else frozenset()

    def lexicon(self) -> GrammarVocab:
        return GrammarVocab(self.tokenizer.visible_pieces(self.marker_tokens), sorted(self.tokenizer.stop_tokens))

    @property
    def ready(self) -> bool:
        return self.engine is not None and self.engine.alive and not self.draining

    def live_engine(self) -> EngineClient:
        engine = self._open_engine()
        if not engine.alive:
            raise _unavailable("An actor has failed, and the engine is restarting. Requests wait for it.")
        return engine

    def admit(self) -> EngineClient:
        """For a new request, which may wait out a restart. While there is any room, all its sequences are taken."""
        engine = self._open_engine()
        self.refuse_if_busy()
        return engine

    def refuse_if_busy(self) -> None:
        self._refuse_if_full(self.engine.unfinished if self.engine else 0)

    @contextmanager
    def preparing(self, generates: bool) -> Iterator[None]:
        self._refuse_if_full(self.in_preparation[generates])
        self.in_preparation[generates] += 1
        try:
            yield
        finally:
            self.in_preparation[generates] -= 1

    def _refuse_if_full(self, count: int) -> None:
        if count >= self.plan.engine_config.parallel + self.max_queue:
            self.metrics.requests.labels("rejected").inc()
            message = f"The server is busy: {self.max_queue} sequences are waiting (--max-queue). Try again shortly."
            raise ApiError(429, message, code="queue_full")

    def _open_engine(self) -> EngineClient:
        if self.draining:
            raise _unavailable("The server is shutting down.")
        if self.engine is None or self.engine.closed:
            raise _unavailable("The engine is starting or has stopped. Try again shortly.")
        return self.engine


def _unavailable(message: str) -> ApiError:
    return ApiError(503, message, code="engine_unavailable")
