"""POST /v1/responses. Nothing is stored, so each request carries the whole conversation."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.fields import Fields, ResponseFormat, expecting
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.job import with_defaults
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Content,
    ConversationFields,
    Mode,
    Part,
    Refused,
    Verbosity,
    continuing,
    conversation_job,
    ends_with_reply,
    result_of,
    text_of,
    tool_settings,
    with_verbosity,
)
from tandem.cluster.api.protocols.responses_formatter import ResponseShape
from tandem.cluster.api.protocols.responses_tools import SEARCH, Callee, ResponsesTool, callees, full_name
from tandem.cluster.api.protocols.streaming import Reply
from tandem.cluster.text.chat import history
from tandem.cluster.text.chat.chat_format import Conversation
from tandem.cluster.text.tool_parsers import free_form
from tandem.cluster.text.tool_parsers.json_values import arguments_object

_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")


class Item(Fields):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: Annotated[str | dict[str, Any], expecting("JSON in a string")] = "{}"
    input: str = ""
    output: Content = ""
    tools: list[ResponsesTool] = Field(default_factory=list, max_length=MAX_TOOLS)


_Items = Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES)]


class NamedFunction(Fields):
    type: Literal["function", "custom"]
    name: str


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Mode
    tools: list[NamedFunction]


class TextOptions(Fields):
    format: ResponseFormat = ResponseFormat()
    verbosity: Verbosity = "medium"


class ResponsesRequest(ConversationFields):
    input: _Items = Field(description="A string is one message from the user.")
    instructions: str | None = None
    tools: list[ResponsesTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Mode | NamedFunction | AllowedFunctions,
        expecting('"none", "auto", "required", a function by name, or `allowed_tools`'),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    metadata: dict[str, str] = Field(default_factory=dict)
    prompt: Any = Field(None, description="Refused: prompts are not stored.")
    include: list[str] = Field(default_factory=list, description="Log-probabilities are refused; the rest is ignored.")
    context_management: Refused = None
    top_logprobs: Literal[0] = 0
    n: Literal[1] = 1

    @field_validator("input", mode="before", json_schema_input_type=str | _Items)
    @classmethod
    def _take_a_string(cls, value: Any) -> Any:
        return [{"content": value}] if isinstance(value, str) else value


async def respond(service: Service, request: ResponsesRequest) -> Reply:
    if request.prompt:
        raise unsupported("prompt", "A stored prompt")
    if "message.output_text.logprobs" in request.include:
        raise unsupported("include", "Including log-probabilities")
    offered = _callees(request)
    conversation = Conversation(
        messages=with_verbosity(_messages(request), request.text.verbosity),
        schema=request.text.format.answer_schema(),
        thinks=request.thinks(),
        effort=request.effort(),
        variables=request.chat_template_kwargs,
        **_tool_settings(request, offered),
    )
    if service.defaults.get("prefill_assistant") and ends_with_reply(conversation):
        conversation = continuing(conversation)
    job = await conversation_job(service, request, conversation, param="input", format_param="text.format")
    names = {each.tool.name: each for each in offered}
    return Reply(Generation(service, job), ResponseShape(_settings_in_force(service, request), names), request.stream)


def _settings_in_force(service: Service, request: ResponsesRequest) -> dict[str, Any]:
    echoed = {"instructions", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "metadata", "reasoning"}
    used = with_defaults(service, request)
    offered = [tool for tool in request.tools if not tool.hosted]
    return used.model_dump(include=echoed) | {
        "model": service.model_name,
        "max_output_tokens": None if used.max_tokens == -1 else used.max_tokens,
        "tools": [tool.model_dump(exclude_unset=True) for tool in offered],
    }


def _callees(request: ResponsesRequest) -> list[Callee]:
    """Items add tools too. Two searches may find the same one."""
    listed = list(callees(request.tools, "tools"))
    added = {
        callee.tool.name: callee
        for index, item in enumerate(request.input)
        if item.type in _ITEMS_WITH_TOOLS
        for callee in callees(item.tools, f"input[{index}].tools")
    }
    offered = [callee for callee in listed if callee.tool.name not in added] + list(added.values())
    if len(offered) > MAX_TOOLS:
        raise invalid("tools", f"There are more than {MAX_TOOLS} tools.")
    return offered


def _tool_settings(request: ResponsesRequest, offered: list[Callee]) -> dict[str, Any]:
    tools = [callee.tool for callee in offered]
    choice, parallel = request.tool_choice, request.parallel_tool_calls
    if isinstance(choice, NamedFunction):
        return tool_settings(tools, "required", [choice.name], parallel=False)
    if isinstance(choice, AllowedFunctions):
        return tool_settings(tools, choice.mode, [each.name for each in choice.tools], parallel)
    return tool_settings(tools, choice, None, parallel)


def _messages(request: ResponsesRequest) -> list[history.Message]:
    """An assistant's reasoning, text and calls come as separate items, and go to the template as one message."""
    messages: list[history.Message] = [{"role": "system", "content": text} for text in [request.instructions] if text]

    def assistants(*unless_it_has: str) -> history.Message:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(request.input):
        param = f"input[{index}]"
        if item.type == "message" and item.role == "assistant":
            turn, text = assistants(), text_of(item.content, f"{param}.content")
            turn["content"] = "\n".join(filter(None, [turn["content"], text]))
        elif item.type == "message":
            role = "user" if item.role == "user" else "system"
            messages.append({"role": role, "content": text_of(item.content, f"{param}.content")})
        elif item.type == "agent_message":
            messages.append({"role": "user", "content": _agents_text(item, f"{param}.content")})
        elif item.type == "reasoning":
            if text := text_of(item.content or item.summary, f"{param}.content"):
                assistants("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        elif item.type in ("function_call", "custom_tool_call", "tool_search_call"):
            assistants().setdefault("tool_calls", []).append(_past_call(item))
        elif item.type == "tool_search_output":
            found = ", ".join(callee.tool.name for callee in callees(item.tools, f"{param}.tools")) or "none"
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": f"Tools found: {found}"})
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            output = result_of(item.output, f"{param}.output")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        elif item.type != "additional_tools":
            raise unsupported(param, f"An item of type `{item.type}`")
    return messages


def _agents_text(item: Item, param: str) -> str:
    """Codex marks what one agent writes to another as encrypted. This server encrypts nothing, so it is plain text."""
    if isinstance(item.content, str):
        return item.content
    parts = [
        Part(type="text", text=each.encrypted_content) if each.encrypted_content else each for each in item.content
    ]
    return text_of(parts, param)


def _past_call(item: Item) -> dict[str, Any]:
    name = SEARCH if item.type == "tool_search_call" else full_name(item.namespace, item.name)
    given = {free_form.KEY: item.input} if item.type == "custom_tool_call" else item.arguments
    return history.call_entry(item.call_id, name, arguments_object(given) if isinstance(given, str) else given)
