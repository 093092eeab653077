"""llama.cpp's POST /completion and POST /infill."""

import math
from collections.abc import Callable
from typing import Annotated, Any, cast

from msgspec.structs import replace
from pydantic import Field, StrictInt

from tandem.cluster.api.errors import ApiError, invalid
from tandem.cluster.api.generation.fields import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    ApiModel,
    GenerationFields,
    LimitedSchema,
    expecting,
)
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.job import Job, encode_prompt, make_job
from tandem.cluster.api.generation.output_processor import Delta
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.fill_in_the_middle import infill_prompt
from tandem.cluster.api.protocols.formatting import clamp_logprob, encode
from tandem.cluster.api.protocols.props import generation_settings
from tandem.cluster.api.protocols.streaming import GenerationResponse
from tandem.cluster.text.chat.output_spec import OutputSpec

_MAX_CHUNKS = 1024
_Parts = Annotated[list[StrictInt | str], Field(fail_fast=True)]


class _NativeFields(GenerationFields):
    return_tokens: bool = False
    n_probs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    json_schema: LimitedSchema | None = None
    n_indent: int = Field(0, ge=0, description="A new line with less indentation ends the text.")
    t_max_predict_ms: float = Field(0, description="After this long, the next new line ends the text.")
    response_fields: list[str] = Field(default_factory=list, max_length=256, description="As in timings/prompt_n.")

    @classmethod
    def least_max_tokens(cls) -> int:
        return 0


class NativeCompletionRequest(_NativeFields):
    prompt: Annotated[
        str | Annotated[list[StrictInt | str | _Parts], Field(fail_fast=True)],
        expecting("a string, a list of token ids and strings, or a list of either"),
    ]

    def prompts(self) -> list[list[int | str]]:
        """A list that holds a token id is one prompt, in parts."""
        given = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if given and not any(isinstance(each, int) for each in given):
            return [each if isinstance(each, list) else [each] for each in given]
        if any(isinstance(each, list) for each in given):
            raise invalid("prompt", "A list of prompts cannot hold a token id of its own.")
        return [cast(list[int | str], given)]


class InfillChunk(ApiModel):
    text: str
    filename: str = "tmp"


class InfillRequest(_NativeFields):
    input_prefix: str
    input_suffix: str
    input_extra: list[InfillChunk] = Field(default_factory=list, max_length=_MAX_CHUNKS)
    prompt: str = Field("", description="It follows the prefix.")


async def create_native_completion(service: Service, request: NativeCompletionRequest) -> GenerationResponse:
    prompts = request.prompts()
    if len(prompts) * request.n > MAX_CHOICES:
        raise invalid("prompt", f"{len(prompts)} prompts with n={request.n} make more than {MAX_CHOICES} choices.")
    work = sum(len(part) + 1 if isinstance(part, str) else 1 for prompt in prompts for part in prompt)
    return await _respond(service, request, work, lambda: [_joined(service, prompt) for prompt in prompts])


async def create_infill(service: Service, request: InfillRequest) -> GenerationResponse:
    def prompts() -> list[list[int]]:
        extra = [(chunk.filename, chunk.text) for chunk in request.input_extra]
        texts = request.input_prefix, request.prompt, request.input_suffix
        return [infill_prompt(service, *texts, extra, request.with_defaults(service.model.defaults).max_tokens)]

    return await _respond(service, request, math.inf, prompts)


def _joined(service: Service, parts: list[int | str]) -> list[int]:
    """As in llama.cpp, only a text that comes first gets the tokenizer's special tokens."""
    tokens: list[int] = []
    for at, part in enumerate(parts):
        tokens += encode_prompt(service, part, "prompt", add_special=not at) if isinstance(part, str) else [part]
        if len(tokens) > service.engine.plan.max_model_len and isinstance(part, str):
            break  # The prompt is refused, whatever follows.
    return tokens


async def _respond(
    service: Service, request: _NativeFields, work: float, prompts: Callable[[], list[list[int]]]
) -> GenerationResponse:
    def prepare() -> tuple[Job, list[str]]:
        job = make_job(
            service,
            request,
            encoded := prompts(),
            param="prompt",
            logprobs=request.n_probs or None,
            continues_prompt=True,
            spec=OutputSpec(schema={"type": "object"} if request.json_schema == {} else request.json_schema),
            schema_param="json_schema",
        )
        texts = [service.model.tokenizer.decode(prompt, keep_special=True) for prompt in encoded]
        return replace(job, min_indent=request.n_indent, max_milliseconds=request.t_max_predict_ms), texts

    job, texts = await service.preprocess(work if request.json_schema is None else math.inf, prepare)
    generation = Generation(service, job)
    return GenerationResponse(generation, _NativeFormatter(service, request, generation, texts), request.stream)


class _NativeFormatter:
    """A stream has an event for each step, and ends each choice with one whose `stop` is true."""

    id = None

    def __init__(self, service: Service, request: _NativeFields, generation: Generation, prompts: list[str]) -> None:
        self._model, self._request, self._generation, self._prompts = service.model, request, generation, prompts
        self._counts = [0] * len(generation.job.requests)
        self._has_new_line: set[int] = set()
        self._context = service.engine.plan.max_model_len

    def full_response(self, choices: list[Delta], generation: Generation) -> Any:
        results = [self._selected(self._event(delta) | self._ending(delta)) for delta in choices]
        return results if len(results) > 1 else results[0]

    def stream_start(self, generation: Generation) -> bytes:
        return b""

    def stream_chunks(self, deltas: list[Delta]) -> bytes:
        events = []
        for delta in deltas:
            events.append(event := self._event(delta))
            if delta.finish:
                ending = {key: event[key] for key in event.keys() - {"completion_probabilities"}} | self._ending(delta)
                events.append(self._selected(ending | {"content": "", "tokens": []}))
        return b"".join(b"data: %b\n\n" % encode(event) for event in events)

    def keep_alive(self) -> bytes:
        return b":\n\n"

    def stream_end(self, deltas: list[Delta], generation: Generation) -> bytes:
        return self.stream_chunks(deltas)

    def stream_error(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % encode(error.body)

    def _event(self, delta: Delta) -> dict[str, Any]:
        request, text = self._request, delta.text
        self._counts[delta.index] += len(delta.tokens)
        if "\n" in text:
            self._has_new_line.add(delta.index)
        event = {
            "index": delta.index,
            "content": text,
            "tokens": delta.tokens if request.stream or request.return_tokens else [],
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": self._counts[delta.index],
            "tokens_evaluated": len(self._generation.job.requests[delta.index].prompt),
        }
        if request.n_probs:
            event["completion_probabilities"] = [
                self._scored(token, entry.chosen)
                | {"top_logprobs": list(map(self._scored, entry.top_tokens, entry.top_logprobs))}
                for token, entry in zip(delta.tokens, delta.logprobs, strict=True)
            ]
        return event

    def _ending(self, delta: Delta) -> dict[str, Any]:
        length = len(self._generation.job.requests[delta.index].prompt) + self._counts[delta.index]
        return {
            "stop": True,
            "model": self._model.name,
            "generation_settings": generation_settings(self._model, self._request),
            "prompt": self._prompts[delta.index // self._request.n],
            "has_new_line": delta.index in self._has_new_line,
            "truncated": length == self._context,
            "stop_type": "word" if delta.stop_string else "limit" if delta.finish == "length" else "eos",
            "stopping_word": delta.stop_string or "",
            "tokens_cached": length - bool(self._counts[delta.index]),
            "timings": self._generation.timings(),
        }

    def _selected(self, result: dict[str, Any]) -> dict[str, Any]:
        """Keep only the `response_fields`, each under its whole path."""
        nested = {
            f"{key}/{name}": each for key in ("timings", "generation_settings") for name, each in result[key].items()
        }
        paths, known = self._request.response_fields, result | nested
        return {path: known[path] for path in paths if path in known} if paths else result

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._model.tokenizer.token_bytes(token)
        text = piece.decode(errors="ignore")
        return {"id": token, "token": text, "bytes": list(piece), "logprob": clamp_logprob(logprob)}
