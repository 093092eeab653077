"""OpenAI's POST /v1/completions."""

import math
from typing import Annotated, Any, NamedTuple, cast

from pydantic import Field, StrictInt

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.fields import MAX_CHOICES, MAX_LOGPROBS, GenerationFields, ResponseFormat, expecting
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.job import Job, encode_prompt, make_job
from tandem.cluster.api.generation.output_processor import Delta
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.formatting import ChoicesFormatter, clamp_logprob, token_text
from tandem.cluster.api.protocols.prompt_scores import PromptLogprobs, by_token_id, refuse_in_stream, token_offsets
from tandem.cluster.api.protocols.streaming import GenerationResponse
from tandem.cluster.text.chat.output_spec import OutputSpec

Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
Prompts = Annotated[
    str | Tokens | Annotated[list[str | Tokens], Field(fail_fast=True)],
    expecting("a string, a list of token ids, or a list of either"),
]
_Prompt = str | list[int]

_DEFAULT_MAX_TOKENS = 16  # This is OpenAI's default.


class CompletionRequest(GenerationFields):
    prompt: Prompts
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = Field(False, description="With `logprobs`, the prompt's tokens are scored too.")
    prompt_logprobs: PromptLogprobs = None
    add_special_tokens: bool = True
    response_format: ResponseFormat = ResponseFormat()
    tools: list[Any] = Field(default_factory=list, description="Refused: tools belong to chat.")

    @classmethod
    def least_max_tokens(cls) -> int:
        return 0

    def scored_alternatives(self) -> int | None:
        wanted = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((each for each in wanted if each is not None), default=None)


class _Echo(NamedTuple):
    text: str
    offsets: list[int]  # If the prompt is scored, each of its tokens starts at this offset.


def as_prompts(given: Prompts) -> list[_Prompt]:
    single = isinstance(given, str) or not given or isinstance(given[0], int)
    return cast(list[_Prompt], [given] if single else given)


async def create_completion(service: Service, request: CompletionRequest) -> GenerationResponse:
    refuse_in_stream(request.prompt_logprobs, request.stream)
    if request.tools:
        raise unsupported("tools", "Calling tools without a chat template")
    prompts = as_prompts(request.prompt)
    if len(prompts) * request.n > MAX_CHOICES:
        message = f"{len(prompts)} prompts with n={request.n} make more than {MAX_CHOICES} choices."
        raise invalid("prompt", message)
    text_work = sum(len(prompt) for prompt in prompts if isinstance(prompt, str) or request.echo)
    work = text_work if request.response_format.type == "text" else math.inf
    job, echoes = await service.preprocess(work, lambda: _prepare(service, request, prompts))
    formatter = _CompletionFormatter(service, request, job, echoes)
    return GenerationResponse(Generation(service, job), formatter, request.stream)


def _prepare(service: Service, request: CompletionRequest, prompts: list[_Prompt]) -> tuple[Job, list[_Echo]]:
    """Return the job, and what to echo of each prompt."""
    add_special = request.add_special_tokens
    encoded = [
        encode_prompt(service, each, "prompt", add_special=add_special) if isinstance(each, str) else each
        for each in prompts
    ]
    job = make_job(
        service,
        request,
        encoded,
        param="prompt",
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        logprobs=request.logprobs,
        continues_prompt=True,
        spec=OutputSpec(schema=request.response_format.output_schema()),
        schema_param="response_format",
    )
    echoes = []
    for given, tokens in zip(prompts, encoded, strict=True) if request.echo else ():
        text = given if isinstance(given, str) else service.model.tokenizer.decode(given)
        echoes.append(
            _Echo(text, [] if request.logprobs is None else token_offsets(service.model.tokenizer, tokens, text))
        )
    return job, echoes


class _CompletionFormatter(ChoicesFormatter):
    def __init__(self, service: Service, request: CompletionRequest, job: Job, echoes: list[_Echo]) -> None:
        super().__init__("cmpl-", "text_completion", service.model.name, request)
        self._tokenizer, self._request, self._job, self._echoes = service.model.tokenizer, request, job, echoes
        self._unechoed = set(range(len(job.requests))) if echoes else set()

    def choice(self, delta: Delta) -> dict[str, Any]:
        request, text = self._request, delta.text
        if delta.index in self._unechoed:
            self._unechoed.remove(delta.index)
            text = self._echoes[delta.index // request.n].text + text
        logprobs = self._logprobs(delta) if request.logprobs is not None else None
        choice = {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}
        if request.return_token_ids:
            choice["token_ids"] = delta.tokens
        if request.prompt_logprobs is not None:
            prompt, scores = self._job.requests[delta.index].prompt, delta.prompt_logprobs or []
            choice["prompt_logprobs"] = by_token_id(self._tokenizer, prompt, scores, request.prompt_logprobs)
        return choice

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        tokens, entries, offsets, top = delta.tokens, delta.logprobs, delta.offsets, self._request.logprobs
        if self._echoes:
            echo = self._echoes[delta.index // self._request.n]
            offsets = [len(echo.text) + offset for offset in offsets]
            if delta.prompt_logprobs is not None:
                tokens, offsets = self._job.requests[delta.index].prompt + tokens, echo.offsets + offsets
                entries = delta.prompt_logprobs + entries
        unscored: list[Any] = [None] * (len(tokens) - len(entries))  # Nothing predicts a prompt's first token.
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": unscored + [clamp_logprob(entry.chosen) for entry in entries],
            "top_logprobs": unscored
            + [
                self._by_name([*entry.top_tokens[:top], token], [*entry.top_logprobs[:top], entry.chosen])
                for token, entry in zip(tokens[len(unscored) :], entries, strict=True)
            ],
            "text_offset": offsets,
        }

    def _by_name(self, tokens: list[int], logprobs: list[float]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in zip(tokens, logprobs, strict=True):
            # If two tokens have the same text, the likelier one wins.
            named.setdefault(self._name(token), clamp_logprob(logprob))
        return named

    def _name(self, token: int) -> str:
        return token_text(self._tokenizer.token_bytes(token))
