"""The scheduler's state for one request."""

from collections.abc import Hashable

from tandem.workers.engine.logits_processors import LogitsProcessors
from tandem.workers.engine.prompt_reader import PromptReader
from tandem.workers.kv_cache.page_pool import PageHashes
from tandem.workers.protocol.messages import Request
from tandem.workers.protocol.step import TokenSpan


class Sequence:
    """A request and its progress. It outlives preemption, after which its tokens are prefilled again."""

    def __init__(self, request: Request, processors: LogitsProcessors | None) -> None:
        self.request, self.processors = request, processors
        self.tokens = request.prompt + request.output_tokens  # Each accepted token is appended.
        self.page_hashes = PageHashes(self.tokens, request.cache_salt, request.images)
        self.group: Hashable = object() if request.group is None else request.group
        self.reader = PromptReader.for_request(request)  # It is None again once the first output has been made.
        self.slot = -1
        self.num_computed = 0  # The KV entries of this many tokens are written, or a step in flight writes them.
        self.num_cached = 0  # This many of those came from the prefix cache.
        self.num_pending = 0  # Steps in flight will sample this many more tokens.
        self.last_decode_step = 0
        # This is a count of all prefilled tokens. Serving the earliest deadline puts a short prompt before a long one,
        # and starves none, because the deadlines of later arrivals keep rising.
        self.deadline = 0
        self.decoding = self.finished = False

    @property
    def length(self) -> int:
        """The number of tokens, including those that steps in flight will sample."""
        return len(self.tokens) + self.num_pending

    @property
    def tokens_left(self) -> int:
        """The number of tokens that further steps may sample before `max_tokens` is reached."""
        return len(self.request.prompt) + self.request.max_tokens - self.length

    @property
    def may_use_cache(self) -> bool:
        return self.request.cache_prompt and (self.reader is None or self.reader.allows_cache)

    def is_masked(self, span: TokenSpan, prefill: bool) -> bool:
        """Return whether the step that has just been given this span must run the logits processors."""
        draft, position = span.draft_and_position(prefill)
        return self.processors is not None and self.processors.is_due(position, self.num_pending + len(draft))
