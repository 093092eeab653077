"""Runs a job on the engine, and collects its output, usage and timings."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.job import Job
from tandem.cluster.api.generation.output_processor import Delta, OutputProcessor
from tandem.cluster.api.generation.service import Service
from tandem.workers.protocol.messages import RequestOutput


@dataclass(slots=True)
class _ChoiceState:
    """The progress of one choice."""

    processor: OutputProcessor
    prompt_tokens: int
    first_choice: bool
    tokens: int = 0
    first_token_time: float = 0.0
    last_token_time: float = 0.0


class Generation:
    """A job in progress.

    Creating it admits the job. Entering it submits the requests, and leaving it cancels the unfinished ones.
    """

    def __init__(self, service: Service, job: Job) -> None:
        self.job = job
        self.finish_reasons: list[str] = []  # Each choice adds its own when it ends.
        self._client = service.admit()
        self._client.grammar_vocab = service.model.grammar_vocab
        self._metrics = service.metrics
        self._loop = asyncio.get_running_loop()
        self._choices = [
            _ChoiceState(OutputProcessor(index, job, service.model), len(request.prompt), index % job.n == 0)
            for index, request in enumerate(job.requests)
        ]
        self._unfinished: dict[int, _ChoiceState] = {}
        self._arrived: dict[int, list[RequestOutput]] = {}
        self._waiter: asyncio.Future[None] | None = None
        self._start_time = 0.0
        self._cached = self._drafted = self._accepted = 0

    def __enter__(self) -> "Generation":
        self._start_time = time.perf_counter()
        ids = [self._client.new_id() for _ in self._choices]
        for request_id, request, state in zip(ids, self.job.requests, self._choices, strict=True):
            self._unfinished[request_id] = state
            self._client.submit(replace(request, id=request_id, group=ids[0]), self._on_output)
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    @property
    def done(self) -> bool:
        return not self._unfinished

    @property
    def first_token_time(self) -> float | None:
        """When the first token of any choice arrived, by `time.perf_counter`."""
        return min((state.first_token_time for state in self._choices if state.first_token_time), default=None)

    async def next_deltas(self) -> list[Delta]:
        """Return the output that has arrived, as one delta for each choice.

        If there is none, wait for it or for `wake`.
        """
        if not self._arrived and self._unfinished:
            self._waiter = self._loop.create_future()
            await self._waiter
        arrived, self._arrived = self._arrived, {}
        return [self._process(request_id, outputs) for request_id, outputs in arrived.items()]

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def abort(self, cause: str = "cancelled") -> None:
        for request_id in list(self._unfinished):
            self._finish(request_id, cause)
        self.wake()

    def usage(self) -> dict[str, Any]:
        prompt, completion = self.job.prompt_tokens, sum(state.tokens for state in self._choices)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        reasoning = sum(state.processor.reasoning_tokens for state in self._choices)
        return counts | {
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def timings(self) -> dict[str, Any]:
        """Return llama.cpp's `timings` object.

        As there, the first token belongs to the prefill and not to the decode rate.
        """
        first = self.first_token_time or self._start_time
        prompt_ms = (first - self._start_time) * 1e3
        predicted_ms = (max(state.last_token_time for state in self._choices) - first) * 1e3
        predicted = sum(state.tokens for state in self._choices)
        computed = self.job.prompt_tokens - self._cached
        return {
            "cache_n": self._cached,
            "prompt_n": computed,
            **_rates("prompt", computed, prompt_ms),
            "predicted_n": predicted,
            **_rates("predicted", predicted - len(self._choices), predicted_ms),
            "draft_n": self._drafted,
            "draft_n_accepted": self._accepted,
        }

    def _on_output(self, output: RequestOutput, now: float) -> None:
        """Queue an output for `next_deltas`, and update the metrics. This runs for every token."""
        state = self._unfinished[output.id]
        state.last_token_time = now
        if not state.first_token_time and output.tokens:
            state.first_token_time = now
            self._cached += output.cached if state.first_choice else 0
            self._metrics.prompt_tokens += state.prompt_tokens
            self._metrics.cached_tokens += output.cached
            self._metrics.first_token_seconds.observe(now - self._start_time)
        if output.drafted:
            self._drafted += output.drafted
            self._accepted += output.accepted
            self._metrics.acceptance.count(output.drafted, output.accepted, state.prompt_tokens + state.tokens)
        self._arrived.setdefault(output.id, []).append(output)
        self.wake()

    def _process(self, request_id: int, outputs: list[RequestOutput]) -> Delta:
        if outputs[-1].finish == "error":
            self.abort("error")
            status = 503 if self._client.closed else 500
            raise ApiError(status, outputs[-1].error or "The engine failed.", code="engine_error")
        state = self._unfinished[request_id]
        delta = state.processor.process(outputs)
        delta.drafted = [at < each.accepted for each in outputs for at in range(len(each.tokens))][: len(delta.tokens)]
        state.tokens += len(delta.tokens)
        self._metrics.generated_tokens += len(delta.tokens)
        if delta.finish:
            self._finish(request_id, "length" if delta.finish == "length" else "stop")
        return delta

    def _finish(self, request_id: int, cause: str) -> None:
        self._client.cancel(request_id)
        self._arrived.pop(request_id, None)
        state = self._unfinished.pop(request_id)
        self.finish_reasons.append(cause)
        self._metrics.requests.labels(cause).inc()
        if state.tokens > 1 and cause in ("stop", "length"):
            self._metrics.token_seconds.observe((state.last_token_time - state.first_token_time) / (state.tokens - 1))


def _rates(name: str, tokens: int, milliseconds: float) -> dict[str, float]:
    known = tokens > 0 and milliseconds > 0
    return {
        f"{name}_ms": round(milliseconds, 3),
        f"{name}_per_token_ms": round(milliseconds / tokens, 3) if known else 0.0,
        f"{name}_per_second": round(tokens / milliseconds * 1e3, 3) if known else 0.0,
    }
