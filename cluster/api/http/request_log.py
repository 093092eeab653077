"""Logs one line for each POST when it has ended, and keeps the latest for /status. Prompts are logged only if asked."""

import asyncio
import json
import os
import re
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from fastapi import FastAPI, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem.cluster.api.errors import route_path
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.served_model import ServedModel
from tandem.cluster.api.protocols.streaming import GenerationResponse
from tandem.cluster.config.serving import ServingSettings
from tandem.cluster.process.event_log import EventLog

_RECENT = 20
_MAX_CLIENT_TEXT = 100  # A path or a model's name that a client has made up is cut to this length.
_RECORD = "tandem.request"
_PLAIN = re.compile(r"[\w./:@+,-]+", re.ASCII)


@dataclass
class RequestRecord:
    """What is known about a request so far. The routes fill it in."""

    path: str = ""
    id: str = field(default_factory=lambda: f"req-{secrets.token_hex(12)}")
    arrived: float = field(default_factory=time.perf_counter)
    model_name: str | None = None
    model: ServedModel | None = None
    generation: Generation | None = None
    status: int | None = None
    error: str | None = None  # This is the error's code. Its message is left out, since it may quote the prompt.

    def set_response(self, response: Response) -> None:
        if isinstance(response, GenerationResponse):
            self.id, self.generation = response.id or self.id, response.generation


def record_of(scope: Scope) -> RequestRecord:
    """Return the request's record. If the request is not logged, nothing reads it."""
    return scope.get(_RECORD) or RequestRecord()


class RequestLog:
    def __init__(self, settings: ServingSettings, events: EventLog) -> None:
        self.recent: deque[dict[str, Any]] = deque(maxlen=_RECENT)  # The newest is first, and none has a prompt.
        self._settings, self._events = settings, events
        self._failing: set[str] = set()  # The last write for these flags has failed.

    def attach(self, app: FastAPI) -> None:
        """Log the application's requests. Call this last, so that refusals by other middleware are logged too."""
        app.state.request_log = self
        app.add_middleware(_LogRequests, log=self)

    def add(self, record: RequestRecord) -> None:
        self.recent.appendleft(fields := _fields(record))
        if record.generation and (self._settings.enable_log_requests or self._settings.log_prompts_dir):
            asyncio.get_running_loop().run_in_executor(None, self._write_with_prompts, record, fields)
        else:
            self._write(fields)

    def _write_with_prompts(self, record: RequestRecord, fields: Mapping[str, Any]) -> None:
        """Log the prompts as the model saw them. Decoding a long one would stall the streams, so a thread does this."""
        assert record.generation and record.model
        job, settings = record.generation.job, self._settings
        prompts = [record.model.tokenizer.decode(each.prompt, keep_special=True) for each in job.requests[:: job.n]]
        for index, prompt in enumerate(prompts if settings.log_prompts_dir else ()):
            name = f"{fields['time'].replace(':', '')}-{record.id}{f'-{index}' * (len(prompts) > 1)}.txt"
            self._append("--log-prompts-dir", Path(settings.log_prompts_dir or "", name), prompt)
        shown = [prompt[: settings.max_log_len] for prompt in prompts]
        self._write({**fields, "prompt": shown if shown[1:] else shown[0]} if settings.enable_log_requests else fields)

    def _write(self, fields: Mapping[str, Any]) -> None:
        if self._settings.log_jsonl:
            line = _printable(json.dumps(fields, ensure_ascii=False))
        else:
            line = " ".join(f"{name}={_logfmt(value)}" for name, value in fields.items() if value is not None)
        if not self._settings.log_disable:
            self._events.request(line)
        if self._settings.log_file:
            self._append("--log-file", Path(self._settings.log_file), line + "\n")

    def _append(self, flag: str, path: Path, text: str) -> None:
        """The file is opened for each write, so that it can be rotated. A full disk does not fail a request."""
        try:
            with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(text.encode())
            self._failing.discard(flag)
        except OSError as error:
            if flag not in self._failing:
                self._failing.add(flag)
                self._events.warn(f"{flag}: cannot write {path}: {error.strerror}")


class _LogRequests:
    def __init__(self, app: ASGIApp, log: RequestLog) -> None:
        self._app, self._log = app, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        record = scope[_RECORD] = RequestRecord(route_path(scope))

        def watch(message: Message) -> Awaitable[None]:
            """This runs for every chunk of a stream."""
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
            elif record.status != 200:
                with suppress(msgspec.DecodeError, LookupError, TypeError):
                    record.error = msgspec.json.decode(message["body"])["error"]["code"]
            return send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            record.status = record.status or 500
            raise
        finally:
            self._log.add(record)


def _fields(record: RequestRecord) -> dict[str, Any]:
    """Return every field, with None for those that do not apply. The times count from the request's arrival."""
    generation = record.generation
    first = generation.first_token_time if generation else None
    usage = generation.usage() if generation else {}
    timings = generation.timings() if generation and first else {}
    return {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "id": record.id,
        "path": record.path[:_MAX_CLIENT_TEXT],
        "model": record.model.name if record.model else record.model_name and record.model_name[:_MAX_CLIENT_TEXT],
        "status": record.status or 499,
        "prompt_tokens": usage.get("prompt_tokens"),
        "cached_tokens": timings.get("cache_n"),
        "generated_tokens": usage.get("completion_tokens"),
        "first_token_ms": first and round(1e3 * (first - record.arrived), 1),
        "tokens_per_second": round(timings.get("predicted_per_second", 0), 1) or None,
        "draft_acceptance": round(timings["draft_n_accepted"] / timings["draft_n"], 3)
        if timings.get("draft_n")
        else None,
        "total_ms": round(1e3 * (time.perf_counter() - record.arrived), 1),
        "finish": ",".join(sorted(set(generation.finish_reasons))) or None if generation else None,
        "error": record.error,
    }


def _logfmt(value: object) -> str:
    if isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False)
    return str(value) if _PLAIN.fullmatch(str(value)) else _printable(json.dumps(value, ensure_ascii=False))


def _printable(text: str) -> str:
    """Escape what JSON leaves in a string, but a terminal obeys or a reader takes for the end of a line."""
    return (
        text if text.isprintable() else "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)
    )
