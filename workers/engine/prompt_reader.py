"""Collects what a request wants to know about its own prompt: each token's log-probability, or an embedding."""

import numpy as np
from msgspec.structs import replace

from tandem.workers.protocol.messages import Logprobs, Request, RequestOutput
from tandem.workers.protocol.step import PromptRead, TokenSpan


class PromptReader:
    """Reads each wanted position once, even if the sequence is preempted and prefilled again.

    The result leaves with the first token, so a request that resumes after that token reads nothing.
    """

    def __init__(self, request: Request) -> None:
        self._request, length = request, len(request.prompt)
        wanted = {None: (0, length - 1), "mean": (0, length), "cls": (0, 1), "last": (length - 1, length)}
        self._next, self._stop = wanted[request.pooling]
        self._count = self._stop - self._next
        self._logprobs: list[Logprobs] = []
        self._sum: np.ndarray | float = 0.0

    @classmethod
    def for_request(cls, request: Request) -> "PromptReader | None":
        wanted = request.pooling or request.prompt_logprobs is not None
        return cls(request) if wanted and not request.output_tokens else None

    @property
    def allows_cache(self) -> bool:
        """Whether a cached prefix may be skipped. The prefix cache holds no hidden states, and never the last token."""
        return self._next >= min(self._stop, len(self._request.prompt) - 1)

    def schedule(self, span: TokenSpan, first_row: int) -> PromptRead | None:
        """Return what to read of a prefill span, which begins at this row of its step."""
        start, end = self._next, min(span.end, self._stop)
        if start >= end:
            return None
        self._next, top = end, self._request.prompt_logprobs
        targets = None if self._request.pooling else self._request.prompt[start + 1 : end + 1]
        return PromptRead(first_row + start - span.start, end - start, targets, top or 0)

    def add(self, result: list) -> None:
        """Take the result of the oldest read, as `read_prompt` lays it out."""
        if self._request.pooling:
            self._sum = self._sum + np.array(result)
            return
        for chosen, rank, *top in result:
            count = len(top) // 2
            self._logprobs.append(Logprobs(chosen, list(map(int, top[:count])), top[count:], int(rank)))

    def add_to(self, output: RequestOutput) -> RequestOutput:
        if self._request.pooling:
            return replace(output, embedding=np.divide(self._sum, self._count).tolist())
        return replace(output, prompt_logprobs=self._logprobs)
