"""A job while the engine works on it."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.job import Delta, Job
from tandem.cluster.api.generation.output_processor import Choice
from tandem.cluster.api.generation.service import Service
from tandem.workers.protocol.messages import Request, RequestOutput


@dataclass(slots=True)
class _Running:
    choice: Choice
    prompt_tokens: int
    first_choice: bool
    tokens: int = 0
    first_at: float = 0.0
    last_at: float = 0.0


class Generation:
    """Entering submits the job; leaving cancels whatever is left of it."""

    def __init__(self, service: Service, job: Job) -> None:
        self._job = job
        self._engine = service.admit()
        if job.grammar:
            self._engine.teach(service.lexicon)
        self._metrics = service.metrics
        self._loop = asyncio.get_running_loop()
        self._all = [
            _Running(Choice(index, job, service), len(sequence.prompt), sequence.first_choice)
            for index, sequence in enumerate(job.sequences)
        ]
        self._unfinished: dict[int, _Running] = {}
        self._arrived: dict[int, list[RequestOutput]] = {}
        self._waiter: asyncio.Future[None] | None = None
        self._began = 0.0
        self._cached = 0
        self._drafted = 0
        self._accepted = 0

    def __enter__(self) -> "Generation":
        job = self._job
        self._began = time.perf_counter()
        ids = [self._engine.new_id() for _ in job.sequences]
        for request_id, sequence, running in zip(ids, job.sequences, self._all, strict=True):
            request = Request(
                id=request_id,
                prompt=sequence.prompt,
                max_tokens=sequence.max_tokens,
                stop_tokens=job.stop_tokens,
                sampling=sequence.sampling,
                logprobs=job.logprobs,
                grammar=job.grammar,
                logit_bias=job.logit_bias,
                drafting=job.drafting,
                cache_salt=job.cache_salt,
                cache_prompt=job.cache_prompt,
                group=ids[0],
            )
            self._unfinished[request.id] = running
            self._engine.submit(request, self._hear)
        return self

    def __exit__(self, *exception: object) -> None:
        self.abandon()

    @property
    def done(self) -> bool:
        return not self._unfinished

    async def next(self) -> list[Delta]:
        """All that has arrived, as one delta a choice. Waits if that is nothing, until something does or `wake`."""
        if not self._arrived and self._unfinished:
            self._waiter = self._loop.create_future()
            await self._waiter
        arrived, self._arrived = self._arrived, {}
        return [self._digest(request_id, outputs) for request_id, outputs in arrived.items()]

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def abandon(self, cause: str = "cancelled") -> None:
        for request_id in list(self._unfinished):
            self._end(request_id, cause)
        self.wake()

    def usage(self) -> dict[str, Any]:
        prompt, completion = self._job.prompt_tokens, sum(running.tokens for running in self._all)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        reasoning = sum(running.choice.reasoning_tokens for running in self._all)
        return counts | {
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def timings(self) -> dict[str, Any]:
        """llama.cpp's object. As there, a first token comes from the prefill and is left out of the decode rate."""
        first = min(running.first_at for running in self._all)
        prompt_ms = (first - self._began) * 1e3
        predicted_ms = (max(running.last_at for running in self._all) - first) * 1e3
        predicted = sum(running.tokens for running in self._all)
        computed = self._job.prompt_tokens - self._cached
        return {
            "cache_n": self._cached,
            "prompt_n": computed,
            **_rates("prompt", computed, prompt_ms),
            "predicted_n": predicted,
            **_rates("predicted", predicted - len(self._all), predicted_ms),
            "draft_n": self._drafted,
            "draft_n_accepted": self._accepted,
        }

    def _hear(self, output: RequestOutput, now: float) -> None:
        running = self._unfinished[output.id]
        running.last_at = now
        if not running.first_at and output.tokens:
            running.first_at = now
            self._cached += output.cached if running.first_choice else 0
            self._metrics.prompt_tokens += running.prompt_tokens
            self._metrics.cached_tokens += output.cached
            self._metrics.first_token_seconds.observe(now - self._began)
        if output.drafted:
            self._drafted += output.drafted
            self._accepted += output.accepted
            self._metrics.acceptance.count(output.drafted, output.accepted, running.prompt_tokens + running.tokens)
        self._arrived.setdefault(output.id, []).append(output)
        self.wake()

    def _digest(self, request_id: int, outputs: list[RequestOutput]) -> Delta:
        if outputs[-1].finish == "error":
            self.abandon("error")
            status = 503 if self._engine.closed else 500
            raise ApiError(status, outputs[-1].error or "The engine failed.", code="engine_error")
        running = self._unfinished[request_id]
        delta = running.choice.advance(outputs)
        delta.drafted = [at < each.accepted for each in outputs for at in range(len(each.tokens))][: len(delta.tokens)]
        running.tokens += len(delta.tokens)
        self._metrics.generated_tokens += len(delta.tokens)
        if delta.finish:
            self._end(request_id, "length" if delta.finish == "length" else "stop")
        return delta

    def _end(self, request_id: int, cause: str) -> None:
        self._engine.cancel(request_id)
        self._arrived.pop(request_id, None)
        running = self._unfinished.pop(request_id)
        self._metrics.requests.labels(cause).inc()
        if running.tokens > 1 and cause in ("stop", "length"):
            self._metrics.token_seconds.observe((running.last_at - running.first_at) / (running.tokens - 1))


def _rates(name: str, tokens: int, milliseconds: float) -> dict[str, float]:
    known = tokens > 0 and milliseconds > 0
    return {
        f"{name}_ms": round(milliseconds, 3),
        f"{name}_per_token_ms": round(milliseconds / tokens, 3) if known else 0.0,
        f"{name}_per_second": round(tokens / milliseconds * 1e3, 3) if known else 0.0,
    }
