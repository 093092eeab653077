"""OpenAI's POST /v1/completions."""

import math
from typing import Annotated, Any, cast

from pydantic import Field, StrictInt

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.fields import MAX_CHOICES, MAX_LOGPROBS, GenerationFields, ResponseFormat, expecting
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.job import Job, encode_prompt, make_job
from tandem.cluster.api.generation.output_processor import Delta
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.formatting import ChoicesFormatter, clamp_logprob, token_text
from tandem.cluster.api.protocols.streaming import GenerationResponse
from tandem.cluster.text.chat.output_spec import OutputSpec

Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
_Prompt = str | list[int]

_DEFAULT_MAX_TOKENS = 16  # This is OpenAI's default.


class CompletionRequest(GenerationFields):
    prompt: Annotated[
        str | Tokens | Annotated[list[str | Tokens], Field(fail_fast=True)],
        expecting("a string, a list of token ids, or a list of either"),
    ]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True
    response_format: ResponseFormat = ResponseFormat()
    tools: list[Any] = Field(default_factory=list, description="Refused: tools belong to chat.")

    def prompts(self) -> list[_Prompt]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return cast(list[_Prompt], [self.prompt] if single else self.prompt)


async def create_completion(service: Service, request: CompletionRequest) -> GenerationResponse:
    if request.echo and request.logprobs is not None:
        raise unsupported("echo", "`echo` together with `logprobs`, which would score the prompt,")
    if request.tools:
        raise unsupported("tools", "Calling tools without a chat template")
    prompts = request.prompts()
    if len(prompts) * request.n > MAX_CHOICES:
        message = f"{len(prompts)} prompts with n={request.n} make more than {MAX_CHOICES} choices."
        raise invalid("prompt", message)
    text_work = sum(len(prompt) for prompt in prompts if isinstance(prompt, str) or request.echo)
    work = text_work if request.response_format.type == "text" else math.inf
    job, echoes = await service.preprocess(work, lambda: _prepare(service, request, prompts))
    return GenerationResponse(Generation(service, job), _CompletionFormatter(service, request, echoes), request.stream)


def _prepare(service: Service, request: CompletionRequest, prompts: list[_Prompt]) -> tuple[Job, dict[int, str]]:
    """Return the job, and the prompt text to echo before each choice."""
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
    if not request.echo:
        return job, {}
    texts = [prompt if isinstance(prompt, str) else service.model.tokenizer.decode(prompt) for prompt in prompts]
    return job, {index: texts[index // request.n] for index in range(len(job.requests))}


class _CompletionFormatter(ChoicesFormatter):
    def __init__(self, service: Service, request: CompletionRequest, echoes: dict[int, str]) -> None:
        super().__init__("cmpl-", "text_completion", service.model.name, request)
        self._tokenizer, self._request, self._echoes = service.model.tokenizer, request, echoes

    def choice(self, delta: Delta) -> dict[str, Any]:
        text = self._echoes.pop(delta.index, "") + delta.text
        logprobs = self._logprobs(delta) if self._request.logprobs is not None else None
        choice = {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}
        if self._request.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        return {
            "tokens": list(map(self._name, delta.tokens)),
            "token_logprobs": [clamp_logprob(entry.chosen) for entry in delta.logprobs],
            "top_logprobs": [
                self._by_name([*entry.top_tokens, token], [*entry.top_logprobs, entry.chosen])
                for token, entry in zip(delta.tokens, delta.logprobs, strict=True)
            ],
            "text_offset": delta.offsets,
        }

    def _by_name(self, tokens: list[int], logprobs: list[float]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in zip(tokens, logprobs, strict=True):
            # If two tokens have the same text, the likelier one wins.
            named.setdefault(self._name(token), clamp_logprob(logprob))
        return named

    def _name(self, token: int) -> str:
        return token_text(self._tokenizer.token_bytes(token))
