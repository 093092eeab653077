"""OpenAI's POST /v1/chat/completions."""

from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import AliasChoices, Field, model_validator

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.fields import MAX_LOGPROBS, ApiModel, LimitedSchema, ResponseFormat, expecting
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.output_processor import Delta
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.content import Content, content_text, tool_result_text
from tandem.cluster.api.protocols.conversation import (
    conversation_job,
    make_tool,
    prompt_text,
    tool_settings,
    with_verbosity,
)
from tandem.cluster.api.protocols.fields import MAX_MESSAGES, MAX_TOOLS, ConversationFields, Mode, ToolName, Verbosity
from tandem.cluster.api.protocols.formatting import ChoicesFormatter, clamp_logprob, new_id, token_text
from tandem.cluster.api.protocols.prompt_scores import PromptLogprobs, by_token_id, refuse_in_stream
from tandem.cluster.api.protocols.streaming import GenerationResponse
from tandem.cluster.text.chat import history
from tandem.cluster.text.chat.chat_format import Conversation
from tandem.cluster.text.chat.output_parser import join_text, tool_calls_in
from tandem.cluster.text.tool_parsers import free_form
from tandem.cluster.text.tool_parsers.base import Tool

_Function = TypeVar("_Function")
_Custom = TypeVar("_Custom")


class FunctionOrCustom(ApiModel, Generic[_Function, _Custom]):
    """An object with either a `function` or a `custom` key. A custom tool takes free-form text."""

    function: _Function | None = None
    custom: _Custom | None = None

    @model_validator(mode="after")
    def _check_one_is_given(self) -> Self:
        if (self.function is None) == (self.custom is None):
            raise ValueError("expected a `function`, or else a `custom`")
        return self

    @property
    def given(self) -> _Function | _Custom:
        return next(each for each in (self.function, self.custom) if each is not None)


class Named(ApiModel):
    name: str


class CalledFunction(Named):
    arguments: Annotated[str | dict[str, Any], expecting("JSON in a string")] = "{}"


class CalledCustom(Named):
    input: str = ""


class ToolCall(FunctionOrCustom[CalledFunction, CalledCustom]):
    id: str = ""


class Message(ApiModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: dict[str, Any] | None = None


class Function(ApiModel):
    name: ToolName
    description: str | None = None
    parameters: LimitedSchema | None = None
    strict: bool = False


class Grammar(ApiModel):
    syntax: str | None = None
    definition: str | None = None


class CustomFormat(ApiModel):
    grammar: Grammar = Grammar()


class Custom(ApiModel):
    name: ToolName
    description: str | None = None
    format: CustomFormat = CustomFormat()


class ChatTool(FunctionOrCustom[Function, Custom]):
    type: Literal["function", "custom"] = "function"


class NamedChoice(FunctionOrCustom[Named, Named]):
    """A `tool_choice` that names one tool."""


class AllowedTools(ApiModel):
    mode: Mode
    tools: list[NamedChoice]


class AllowedChoice(ApiModel):
    allowed_tools: AllowedTools


class ChatCompletionRequest(ConversationFields):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[ChatTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Mode | NamedChoice | AllowedChoice,
        expecting('"none", "auto", "required", a function by name, or `allowed_tools`'),
    ] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    verbosity: Verbosity = "medium"
    continue_final_message: bool | None = Field(None, description="The default is the server's --prefill-assistant.")
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs: PromptLogprobs = None

    def scored_alternatives(self) -> int | None:
        return self.prompt_logprobs


async def create_chat_completion(service: Service, request: ChatCompletionRequest) -> GenerationResponse:
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true.")
    refuse_in_stream(request.prompt_logprobs, request.stream)
    logprobs = request.top_logprobs if request.logprobs else None
    conversation = _conversation(request, bool(service.model.defaults.get("prefill_assistant")))
    job = await conversation_job(
        service, request, conversation, param="messages", schema_param="response_format", logprobs=logprobs
    )
    return GenerationResponse(Generation(service, job), _ChatFormatter(service, request), request.stream)


async def apply_template(service: Service, request: ChatCompletionRequest) -> str:
    conversation = _conversation(request, bool(service.model.defaults.get("prefill_assistant")))
    return await prompt_text(service, conversation, "messages")


def _conversation(request: ChatCompletionRequest, prefills: bool) -> Conversation:
    messages = [_for_template(message, f"messages[{index}]") for index, message in enumerate(request.messages)]
    messages, schema = with_verbosity(messages, request.verbosity), request.response_format.output_schema()
    conversation = request.to_conversation(messages=messages, schema=schema, **_tool_settings(request))
    asked = request.continue_final_message
    if (prefills if asked is None else asked) and conversation.can_prefill:
        return conversation.with_prefill()
    if asked:
        raise invalid("continue_final_message", "Only an assistant's text can be continued.")
    if not request.add_generation_prompt:
        raise unsupported("add_generation_prompt")
    return conversation


def _tool(given: Function | Custom) -> Tool:
    if isinstance(given, Function):
        return make_tool(given.name, given.description, given.parameters, given.strict)
    grammar = given.format.grammar
    return free_form.free_form_tool(given.name, given.description, grammar.syntax, grammar.definition)


def _tool_settings(request: ChatCompletionRequest) -> dict[str, Any]:
    tools = [_tool(tool.given) for tool in request.tools]
    choice, parallel = request.tool_choice, request.parallel_tool_calls
    if isinstance(choice, NamedChoice):
        return tool_settings(tools, "required", [choice.given.name], parallel=False)
    if isinstance(choice, AllowedChoice):
        names = [each.given.name for each in choice.allowed_tools.tools]
        return tool_settings(tools, choice.allowed_tools.mode, names, parallel)
    return tool_settings(tools, choice, None, parallel)


def _for_template(message: Message, param: str) -> history.Message:
    if message.role == "function" or message.function_call:
        raise unsupported(param, "The deprecated form of function calls")
    role = "system" if message.role == "developer" else message.role
    read = tool_result_text if role == "tool" else content_text
    entry: history.Message = {"role": role, "content": read(message.content, f"{param}.content")}
    if message.tool_calls and role == "assistant":
        entry["tool_calls"] = list(map(_past_call, message.tool_calls))
    return entry | message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)


def _past_call(call: ToolCall) -> dict[str, Any]:
    called = call.given
    given = {free_form.KEY: called.input} if isinstance(called, CalledCustom) else called.arguments
    return history.tool_call_entry(call.id, called.name, given)


class _ChatFormatter(ChoicesFormatter):
    def __init__(self, service: Service, request: ChatCompletionRequest) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__("chatcmpl-", kind, service.model.name, request)
        self._tokenizer, self._request = service.model.tokenizer, request
        self._custom = {tool.custom.name for tool in request.tools if tool.custom}
        # This lists the tools called so far, for each choice that has started.
        self._calls_made: dict[int, list[str]] = {}

    def full_response(self, choices: list[Delta], generation: Generation) -> Any:
        response = super().full_response(choices, generation)
        if (top := self._request.prompt_logprobs) is not None:
            prompt, scores = generation.job.requests[0].prompt, choices[0].prompt_logprobs or []
            response["prompt_logprobs"] = by_token_id(self._tokenizer, prompt, scores, top)
        return response

    def choice(self, delta: Delta) -> dict[str, Any]:
        logprobs = self._logprobs(delta) if self._request.logprobs else None
        key = "delta" if self._request.stream else "message"
        choice = {"index": delta.index, key: self._message(delta), "logprobs": logprobs, "finish_reason": delta.finish}
        if self._request.return_token_ids:
            choice |= {"token_ids": delta.tokens, "drafted": delta.drafted}
        return choice

    def _message(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {}
        if delta.index not in self._calls_made:
            self._calls_made[delta.index] = []
            message["role"] = "assistant"
        message["content"] = delta.text
        if reasoning := join_text(delta.fragments, "reasoning"):
            message["reasoning_content"] = reasoning
        if calls := tool_calls_in(delta.fragments):
            message["tool_calls"] = [self._call(delta.index, name, arguments) for name, arguments in calls]
        # Empty content is null in a message with calls. A stream cannot retract an earlier "", so it sends null while a
        # call may still come.
        if self._calls_made[delta.index] or (not delta.finish and (reasoning or self._request.tools)):
            message["content"] = message["content"] or None
        return message

    def _call(self, choice: int, name: str | None, arguments: str) -> dict[str, Any]:
        made = self._calls_made[choice]
        made += [] if name is None else [name]
        kind, key = ("custom", "input") if made[-1] in self._custom else ("function", "arguments")
        call: dict[str, Any] = {kind: {key: arguments}}
        if name is not None:
            call = {"id": new_id("call_"), "type": kind, kind: {"name": name, key: arguments}}
        return {"index": len(made) - 1} | call if self._request.stream else call

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        content = [
            self._scored(token, entry.chosen)
            | {"top_logprobs": list(map(self._scored, entry.top_tokens, entry.top_logprobs))}
            for token, entry in zip(delta.tokens, delta.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._tokenizer.token_bytes(token)
        return {"token": token_text(piece), "logprob": clamp_logprob(logprob), "bytes": list(piece)}
