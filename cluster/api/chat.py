"""POST /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tandem.cluster.api.errors import ApiError, unsupported
from tandem.cluster.api.fields import MAX_LOGPROBS, Fields, GenerationFields, expecting
from tandem.cluster.api.generation import Generation
from tandem.cluster.api.job import Delta, make_job, off_loop_if_long
from tandem.cluster.api.reply import Reply
from tandem.cluster.api.service import Service
from tandem.cluster.api.spelling import envelope, finite, token_name
from tandem.cluster.text.template import TemplateError

_SERVERS_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_MARKUP_LENGTH = 32  # about what a template adds to a message


class Part(Fields):
    type: str
    text: str | None = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | list[Part], expecting('a string, or parts like {"type": "text", "text": "..."}')] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None
    function_call: dict[str, Any] | None = None


class ChatRequest(GenerationFields):
    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


async def chat(service: Service, request: ChatRequest) -> Reply:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "`top_logprobs` needs `logprobs` to be true.", param="top_logprobs", code="invalid_value")
    messages = [_for_template(message, f"messages[{index}]") for index, message in enumerate(request.messages)]
    length = sum(len(text) + _MARKUP_LENGTH for message in messages for text in message.values())
    length += len(str(request.chat_template_kwargs))
    prompt = await off_loop_if_long(length, lambda: _prompt(service, messages, request.chat_template_kwargs))
    logprobs = request.top_logprobs if request.logprobs else None
    job = make_job(service, request, [prompt], param="messages", logprobs=logprobs, continues=False)
    return Reply(Generation(service, job), _ChatShape(service, request), request)


def _for_template(message: Message, param: str) -> dict[str, str]:
    if message.role in ("tool", "function") or message.tool_calls or message.function_call:
        raise unsupported(param, "Tool use")
    content = message.content
    if not isinstance(content, str):
        content = "\n".join(_text(part, f"{param}.content[{index}]") for index, part in enumerate(content))
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content} | message.model_dump(
        include={"name", "reasoning_content"}, exclude_none=True
    )


def _text(part: Part, param: str) -> str:
    if part.type != "text":
        raise unsupported(param, f"Content of type `{part.type}`")
    if part.text is None:
        raise ApiError(400, f"`{param}` has no `text`.", param=param, code="invalid_value")
    return part.text


def _prompt(service: Service, messages: list[dict[str, str]], variables: dict[str, Any]) -> list[int]:
    if service.template is None:
        raise ApiError(400, "This model has no chat template. Use /v1/completions.", code="no_chat_template")
    for name in _SERVERS_OWN_VARIABLES:
        if name in variables:
            raise unsupported(f"chat_template_kwargs.{name}")
    try:
        text = service.template.render(messages, **variables)
    except TemplateError as error:
        raise ApiError(400, str(error), param="messages", code="invalid_value") from None
    return service.tokenizer.encode(text, add_special=False)


class _ChatShape:
    def __init__(self, service: Service, request: ChatRequest) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self.envelope = envelope("chatcmpl", kind, service.model_name)
        self._tokenizer = service.tokenizer
        self._key = "delta" if request.stream else "message"
        self._with_logprobs = request.logprobs
        self._with_ids = request.return_token_ids
        self._unopened = set(range(request.n))

    def choice(self, delta: Delta) -> dict[str, Any]:
        message = {"content": delta.text}
        if delta.index in self._unopened:
            self._unopened.remove(delta.index)
            message = {"role": "assistant"} | message
        logprobs = self._logprobs(delta) if self._with_logprobs else None
        choice = {"index": delta.index, self._key: message, "logprobs": logprobs, "finish_reason": delta.finish}
        if self._with_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        content = [
            self._scored(token, entry.chosen)
            | {"top_logprobs": list(map(self._scored, entry.top_tokens, entry.top_logprobs))}
            for token, entry in zip(delta.tokens, delta.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._tokenizer.token_bytes(token)
        return {"token": token_name(piece), "logprob": finite(logprob), "bytes": list(piece)}
