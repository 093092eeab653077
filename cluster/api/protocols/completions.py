"""POST /v1/completions."""

import math
from typing import Annotated, Any, cast

from pydantic import Field, StrictInt

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.fields import MAX_CHOICES, MAX_LOGPROBS, GenerationFields, ResponseFormat, expecting
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.job import Delta, Job, encode_prompt, make_job, off_loop_if_long
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.choices_formatter import ChoicesShape
from tandem.cluster.api.protocols.encoding import finite, token_name
from tandem.cluster.api.protocols.streaming import Reply
from tandem.cluster.text.chat.output_spec import ReplyForm

Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
_Prompt = str | list[int]

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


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


async def complete(service: Service, request: CompletionRequest) -> Reply:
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
    service.refuse_if_busy()  # before the work, as well as after it
    job, echoes = await off_loop_if_long(service, work, lambda: _prepare(service, request, prompts))
    return Reply(Generation(service, job), _CompletionShape(service, request, echoes), request.stream)


def _prepare(service: Service, request: CompletionRequest, prompts: list[_Prompt]) -> tuple[Job, dict[int, str]]:
    """The job, and the text to put before each choice."""
    tokenizer = service.tokenizer
    job = make_job(
        service,
        request,
        [
            encode_prompt(service, each, "prompt", add_special=request.add_special_tokens)
            if isinstance(each, str)
            else each
            for each in prompts
        ],
        param="prompt",
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        logprobs=request.logprobs,
        continues=True,
        form=ReplyForm(schema=request.response_format.answer_schema()),
        form_param="response_format",
    )
    if not request.echo:
        return job, {}
    texts = [prompt if isinstance(prompt, str) else tokenizer.decode(prompt) for prompt in prompts]
    return job, {index: texts[index // request.n] for index in range(len(job.sequences))}


class _CompletionShape(ChoicesShape):
    def __init__(self, service: Service, request: CompletionRequest, echoes: dict[int, str]) -> None:
        super().__init__("cmpl-", "text_completion", service.model_name, request)
        self._tokenizer = service.tokenizer
        self._echoes = echoes
        self._with_logprobs = request.logprobs is not None
        self._with_ids = request.return_token_ids

    def choice(self, delta: Delta) -> dict[str, Any]:
        text = self._echoes.pop(delta.index, "") + delta.text
        logprobs = self._logprobs(delta) if self._with_logprobs else None
        choice = {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}
        if self._with_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        return {
            "tokens": list(map(self._name, delta.tokens)),
            "token_logprobs": [finite(entry.chosen) for entry in delta.logprobs],
            "top_logprobs": [
                self._by_name([*entry.top_tokens, token], [*entry.top_logprobs, entry.chosen])
                for token, entry in zip(delta.tokens, delta.logprobs, strict=True)
            ],
            "text_offset": delta.offsets,
        }

    def _by_name(self, tokens: list[int], logprobs: list[float]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in zip(tokens, logprobs, strict=True):
            named.setdefault(self._name(token), finite(logprob))  # Of two tokens spelled alike, the likelier.
        return named

    def _name(self, token: int) -> str:
        return token_name(self._tokenizer.token_bytes(token))
