"""What the routes need of the server around them."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tandem.cluster.api.engine_client import EngineClient
from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.metrics import Metrics
from tandem.cluster.text.dialect import dialect_of
from tandem.cluster.text.template import ChatTemplate
from tandem.cluster.text.tokenizer import Tokenizer
from tandem.placement.plan import Plan
from tandem.workers.messages import Lexicon


@dataclass(kw_only=True)
class Service:
    """`engine` and `plan` may be replaced at any time. Close the old engine: that ends its requests."""

    model_name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    plan: Plan
    engine: EngineClient | None  # None while the actors start
    status: Callable[[], Awaitable[Mapping[str, Any]]]  # JSON for /status, with `actors` at least; must not block
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    vocabulary_size: int | None = None  # the model's rows, where they differ from the tokenizer's size
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the fields that a request leaves out
    metrics: Metrics = field(default_factory=Metrics)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def token_limit(self) -> int:
        """Token ids lie below this."""
        return self.vocabulary_size or self.tokenizer.size

    @property
    def marker_tokens(self) -> frozenset[int]:
        return dialect_of(self.template).marker_tokens if self.template else frozenset()

    def lexicon(self) -> Lexicon:
        return Lexicon(self.tokenizer.visible_pieces(self.marker_tokens), sorted(self.tokenizer.stop_tokens))

    def live_engine(self) -> EngineClient:
        engine = self.engine
        if engine is None or not engine.alive:
            raise ApiError(503, "The engine is starting or has stopped. Try again shortly.", code="engine_unavailable")
        return engine
