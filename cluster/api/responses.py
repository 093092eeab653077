"""POST /v1/responses. Nothing is stored, so each request carries the whole conversation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from tandem.cluster.api.conversing import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Content,
    ConversationFields,
    Mode,
    ReasoningOptions,
    ToolName,
    Verbosity,
    continuing,
    conversation_job,
    ends_with_reply,
    make_tool,
    result_of,
    text_of,
    tool_settings,
    with_verbosity,
)
from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.fields import Fields, LimitedSchema, ResponseFormat, expecting
from tandem.cluster.api.generation import Generation
from tandem.cluster.api.job import with_defaults
from tandem.cluster.api.reply import Reply
from tandem.cluster.api.responses_shape import Callee, ResponseShape
from tandem.cluster.api.service import Service
from tandem.cluster.text import history
from tandem.cluster.text.calls import free_form
from tandem.cluster.text.calls.base import Tool
from tandem.cluster.text.calls.values import arguments_object
from tandem.cluster.text.dialect import Conversation

# OpenAI's servers would run these. Agents list them unasked, so they are left out rather than refused.
_HOSTED_TOOLS = ("web_search", "file_search", "code_interpreter", "image_generation")


class Item(Fields):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str = "{}"
    input: str = ""
    output: Content = ""


_Items = Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES)]


class InputFormat(Fields):
    type: str = "text"
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(Fields):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: LimitedSchema | None = None
    strict: bool = False
    format: InputFormat = InputFormat()  # of a custom tool
    tools: list["ResponsesTool"] = Field(default_factory=list, max_length=MAX_TOOLS)  # of a namespace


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
    refused = ConversationFields.refused | {"context_management": ()}

    input: _Items = Field(description="A string is one message from the user.")
    instructions: str | None = None
    tools: list[ResponsesTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Mode | NamedFunction | AllowedFunctions,
        expecting('"none", "auto", "required", a function by name, or `allowed_tools`'),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    metadata: dict[str, str] = Field(default_factory=dict)
    prompt: Any = Field(None, description="Refused: prompts are not stored.")
    include: list[str] = Field(default_factory=list, description="Log-probabilities are refused; the rest is ignored.")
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
    functions = list(_functions(request.tools, "tools"))
    if len(functions) > MAX_TOOLS:
        raise invalid("tools", f"There are more than {MAX_TOOLS} tools.")
    conversation = Conversation(
        messages=with_verbosity(_messages(request), request.text.verbosity),
        schema=request.text.format.answer_schema(),
        thinks=request.thinks(),
        effort=request.reasoning.effort,
        variables=request.chat_template_kwargs,
        **_tool_settings(request, functions),
    )
    if service.defaults.get("prefill_assistant") and ends_with_reply(conversation):
        conversation = continuing(conversation)
    job = await conversation_job(service, request, conversation, param="input", format_param="text.format")
    names = {
        _full_name(space, str(each.name)): Callee(space, str(each.name), each.type == "custom")
        for space, each in functions
    }
    return Reply(Generation(service, job), ResponseShape(_settings_in_force(service, request), names), request.stream)


def _settings_in_force(service: Service, request: ResponsesRequest) -> dict[str, Any]:
    echoed = {"instructions", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "metadata", "reasoning"}
    used = with_defaults(service, request)
    offered = [tool for tool in request.tools if not tool.type.startswith(_HOSTED_TOOLS)]
    return used.model_dump(include=echoed) | {
        "model": service.model_name,
        "max_output_tokens": None if used.max_tokens == -1 else used.max_tokens,
        "tools": [tool.model_dump(exclude_unset=True) for tool in offered],
    }


def _functions(tools: list[ResponsesTool], param: str, namespace: str = "") -> Iterator[tuple[str, ResponsesTool]]:
    for index, tool in enumerate(tools):
        place = f"{param}[{index}]"
        if tool.type.startswith(_HOSTED_TOOLS):
            continue
        if tool.type not in ("function", "custom") and (tool.type != "namespace" or namespace):
            raise unsupported(place, f"A tool of type `{tool.type}`")
        if tool.name is None:
            raise invalid(f"{place}.name", f"`{place}` has no `name`.")
        yield from (
            [(namespace, tool)] if tool.type != "namespace" else _functions(tool.tools, f"{place}.tools", tool.name)
        )


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _tool(namespace: str, given: ResponsesTool) -> Tool:
    name = _full_name(namespace, str(given.name))
    if given.type == "custom":
        return free_form.free_form_tool(name, given.description, given.format.syntax, given.format.definition)
    return make_tool(name, given.description, given.parameters, given.strict)


def _tool_settings(request: ResponsesRequest, functions: list[tuple[str, ResponsesTool]]) -> dict[str, Any]:
    tools = [_tool(space, each) for space, each in functions]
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
        elif item.type == "reasoning":
            if text := text_of(item.content or item.summary, f"{param}.content"):
                assistants("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        elif item.type in ("function_call", "custom_tool_call"):
            name = _full_name(item.namespace, item.name)
            arguments = (
                arguments_object(item.arguments) if item.type == "function_call" else {free_form.KEY: item.input}
            )
            assistants().setdefault("tool_calls", []).append(history.call_entry(item.call_id, name, arguments))
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            output = result_of(item.output, f"{param}.output")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        else:
            raise unsupported(param, f"An item of type `{item.type}`")
    return messages
