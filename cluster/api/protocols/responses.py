"""OpenAI's POST /v1/responses. The server stores nothing, so each request carries the whole conversation."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.fields import ApiModel, ResponseFormat, expecting
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.content import Content, ContentPart, content_text, tool_result_text
from tandem.cluster.api.protocols.conversation import conversation_job, tool_settings, with_verbosity
from tandem.cluster.api.protocols.fields import MAX_MESSAGES, MAX_TOOLS, ConversationFields, Mode, Refused, Verbosity
from tandem.cluster.api.protocols.responses_formatter import ResponsesApiFormatter
from tandem.cluster.api.protocols.responses_tools import SEARCH, ClientTool, ResponsesTool, client_tools, full_name
from tandem.cluster.api.protocols.streaming import GenerationResponse
from tandem.cluster.text.chat import history
from tandem.cluster.text.tool_parsers import free_form

_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")


class Item(ApiModel):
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


class NamedFunction(ApiModel):
    type: Literal["function", "custom"]
    name: str


class AllowedFunctions(ApiModel):
    type: Literal["allowed_tools"]
    mode: Mode
    tools: list[NamedFunction]


class TextOptions(ApiModel):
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


async def create_response(service: Service, request: ResponsesRequest) -> GenerationResponse:
    if request.prompt:
        raise unsupported("prompt", "A stored prompt")
    if "message.output_text.logprobs" in request.include:
        raise unsupported("include", "Including log-probabilities")
    offered = _client_tools(request)
    messages, schema = with_verbosity(_messages(request), request.text.verbosity), request.text.format.output_schema()
    conversation = request.to_conversation(messages=messages, schema=schema, **_tool_settings(request, offered))
    if service.model.defaults.get("prefill_assistant") and conversation.can_prefill:
        conversation = conversation.with_prefill()
    job = await conversation_job(service, request, conversation, param="input", schema_param="text.format")
    formatter = ResponsesApiFormatter(_echoed_settings(service, request), {each.tool.name: each for each in offered})
    return GenerationResponse(Generation(service, job), formatter, request.stream)


def _echoed_settings(service: Service, request: ResponsesRequest) -> dict[str, Any]:
    """Return the settings that the response repeats, with the server's defaults applied."""
    echoed = {"instructions", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "metadata", "reasoning"}
    used = request.with_defaults(service.model.defaults)
    offered = [tool for tool in request.tools if not tool.hosted]
    return used.model_dump(include=echoed) | {
        "model": service.model.name,
        "max_output_tokens": None if used.max_tokens == -1 else used.max_tokens,
        "tools": [tool.model_dump(exclude_unset=True) for tool in offered],
    }


def _client_tools(request: ResponsesRequest) -> list[ClientTool]:
    """Return the tools from `tools` and from the input items. A tool that is added again replaces the earlier one."""
    listed = list(client_tools(request.tools, "tools"))
    added = {
        entry.tool.name: entry
        for index, item in enumerate(request.input)
        if item.type in _ITEMS_WITH_TOOLS
        for entry in client_tools(item.tools, f"input[{index}].tools")
    }
    offered = [entry for entry in listed if entry.tool.name not in added] + list(added.values())
    if len(offered) > MAX_TOOLS:
        raise invalid("tools", f"There are more than {MAX_TOOLS} tools.")
    return offered


def _tool_settings(request: ResponsesRequest, offered: list[ClientTool]) -> dict[str, Any]:
    tools = [entry.tool for entry in offered]
    choice, parallel = request.tool_choice, request.parallel_tool_calls
    if isinstance(choice, NamedFunction):
        return tool_settings(tools, "required", [choice.name], parallel=False)
    if isinstance(choice, AllowedFunctions):
        return tool_settings(tools, choice.mode, [each.name for each in choice.tools], parallel)
    return tool_settings(tools, choice, None, parallel)


def _messages(request: ResponsesRequest) -> list[history.Message]:
    """Convert the input items to messages. An assistant's reasoning, text and calls are joined into one message."""
    messages: list[history.Message] = [{"role": "system", "content": text} for text in [request.instructions] if text]

    def assistant_turn(*unless_it_has: str) -> history.Message:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(request.input):
        param = f"input[{index}]"
        if item.type == "message" and item.role == "assistant":
            turn, text = assistant_turn(), content_text(item.content, f"{param}.content")
            turn["content"] = "\n".join(filter(None, [turn["content"], text]))
        elif item.type == "message":
            role = "user" if item.role == "user" else "system"
            messages.append({"role": role, "content": content_text(item.content, f"{param}.content")})
        elif item.type == "agent_message":
            messages.append({"role": "user", "content": _agent_message_text(item, f"{param}.content")})
        elif item.type == "reasoning":
            if text := content_text(item.content or item.summary, f"{param}.content"):
                assistant_turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        elif item.type in ("function_call", "custom_tool_call", "tool_search_call"):
            assistant_turn().setdefault("tool_calls", []).append(_past_call(item))
        elif item.type == "tool_search_output":
            found = ", ".join(entry.tool.name for entry in client_tools(item.tools, f"{param}.tools")) or "none"
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": f"Tools found: {found}"})
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            output = tool_result_text(item.output, f"{param}.output")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        elif item.type != "additional_tools":
            raise unsupported(param, f"An item of type `{item.type}`")
    return messages


def _agent_message_text(item: Item, param: str) -> str:
    """Return the text that one Codex agent sends to another.

    Codex marks it as encrypted, but it is plain text, because this server encrypts nothing.
    """
    if isinstance(item.content, str):
        return item.content
    parts = [
        ContentPart(type="text", text=each.encrypted_content) if each.encrypted_content else each
        for each in item.content
    ]
    return content_text(parts, param)


def _past_call(item: Item) -> dict[str, Any]:
    name = SEARCH if item.type == "tool_search_call" else full_name(item.namespace, item.name)
    given = {free_form.KEY: item.input} if item.type == "custom_tool_call" else item.arguments
    return history.tool_call_entry(item.call_id, name, given)
