"""From a conversation to a job: the way that chat, responses and messages share."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from tandem.cluster.api.errors import ApiError, invalid, unsupported
from tandem.cluster.api.generation.fields import Fields, GenerationFields, expecting
from tandem.cluster.api.generation.job import Job, encode_prompt, make_job, off_loop_if_long
from tandem.cluster.api.generation.service import Service
from tandem.cluster.text.chat import history
from tandem.cluster.text.chat.chat_format import Conversation, Effort, dialect_of
from tandem.cluster.text.chat.output_spec import ReplyForm
from tandem.cluster.text.chat.template import TemplateError
from tandem.cluster.text.grammar.json_schema import Schema
from tandem.cluster.text.tool_parsers.base import Tool

MAX_MESSAGES = 16384
MAX_TOOLS = 512

_SERVERS_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_MARKUP_LENGTH = 32  # about what a template adds to a message
_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_UNSEEN = "[Content of type {} is left out: you can read only text.]"
_VERBOSITY_NOTES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Mode = Literal["none", "auto", "required"]
Verbosity = Literal["low", "medium", "high"]


def _refuse(value: Any, field: ValidationInfo) -> Any:
    if value:
        raise unsupported(str(field.field_name))
    return value


Refused = Annotated[Any, AfterValidator(_refuse), Field(description="Refused, unless it is empty.")]


class Thinking(Fields):
    """Anthropic's field, which DeepSeek's API has in chat too."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None


class ReasoningOptions(Fields):
    effort: Effort | None = None
    enabled: bool | None = None  # OpenRouter's spelling
    mode: Literal["standard"] = "standard"


class ConversationFields(GenerationFields):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    enable_thinking: bool | None = None
    thinking: Annotated[bool | Thinking, expecting('true, false, or a `type` such as "enabled"')] = Thinking()
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    parse_tool_calls: Literal[True] = True

    def thinks(self) -> bool | None:
        if self.enable_thinking is not None:
            return self.enable_thinking
        if isinstance(self.thinking, bool):
            return self.thinking
        return self.reasoning.enabled if self.thinking.type is None else self.thinking.type != "disabled"

    def effort(self) -> Effort | None:
        return self.reasoning_effort or self.reasoning.effort


class Part(Fields):
    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    tool_name: str = ""  # of a tool_reference


Content = Annotated[str | list[Part], expecting('a string, or parts like {"type": "text", "text": "..."}')]


def text_of(content: str | Sequence[Part], param: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part_text(part, f"{param}[{index}]") for index, part in enumerate(content))


def result_of(content: str | Sequence[Part], param: str) -> str:
    """A tool's screenshot stays in an agent's history, so refusing it would fail every later turn."""
    if isinstance(content, str):
        return content
    return text_of([part if part.type in _TEXT_TYPES else _stand_in(part) for part in content], param)


def _stand_in(part: Part) -> Part:
    found = part.type == "tool_reference"  # Claude Code's tool search returns these.
    return Part(type="text", text=f"Tool found: {part.tool_name}" if found else _UNSEEN.format(part.type))


def part_text(part: Part, param: str) -> str:
    if part.type not in (*_TEXT_TYPES, "refusal"):
        raise unsupported(param, f"Content of type `{part.type}`")
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise invalid(param, f"`{param}` has no `text`.")
    return text


def make_tool(name: str, description: str | None, parameters: Schema | None, strict: bool) -> Tool:
    return Tool(name, description, parameters or Tool(name).parameters, strict)


def ends_with_reply(conversation: Conversation) -> bool:
    last = conversation.messages[-1] if conversation.messages else {}
    return last.get("role") == "assistant" and "tool_calls" not in last


def continuing(conversation: Conversation) -> Conversation:
    """The model goes on from the last message's text, or from its reasoning if it has no text."""
    *earlier, last = conversation.messages
    thought = "" if last["content"] else last.get("reasoning_content", "")
    return replace(conversation, messages=earlier, reply_start=last["content"], reasoning_start=thought)


def with_verbosity(messages: list[history.Message], verbosity: Verbosity) -> list[history.Message]:
    """Open models have no such setting, so they are asked in the system message."""
    if verbosity not in _VERBOSITY_NOTES or not messages:
        return messages
    at = int(messages[0]["role"] == "system")
    return [*messages[:at], {"role": "system", "content": _VERBOSITY_NOTES[verbosity]}, *messages[at:]]


def tool_settings(tools: Sequence[Tool], mode: Mode, only: Sequence[str] | None, parallel: bool) -> dict[str, Any]:
    """A Conversation's fields. `only` names the tools that may be called."""
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise invalid("tools", "Two tools have the same name.")
    for name in only or ():
        if name not in by_name:
            raise invalid("tool_choice", f"`tool_choice` names `{name}`, which is not in `tools`.")
    allowed = () if mode == "none" else tuple(tools if only is None else map(by_name.__getitem__, dict.fromkeys(only)))
    if mode == "required" and not allowed:
        raise invalid("tool_choice", "`tool_choice` asks for a call, but there are no `tools`.")
    # Unless a grammar keeps the model from calling a tool, it must not see it.
    shown = tuple(tools) if mode == "required" else allowed
    return {"tools": shown, "callable": allowed, "must_call": mode == "required", "parallel": parallel}


async def conversation_job(
    service: Service,
    fields: GenerationFields,
    conversation: Conversation,
    *,
    param: str,
    format_param: str,
    logprobs: int | None = None,
) -> Job:
    """`param` and `format_param` name the messages' and the schema's fields in errors."""

    def prepare() -> Job:
        text, form = _prompt(service, conversation, param)
        return make_job(
            service,
            fields,
            [encode_prompt(service, text, param, add_special=False)],
            param=param,
            logprobs=logprobs,
            continues=bool(form.continued),
            form=form,
            form_param=format_param if form.schema is not None and not form.must_call else "tools",
        )

    service.refuse_if_busy()  # before the work, as well as after it
    return await off_loop_if_long(service, _work(conversation), prepare)


async def prompt_length(service: Service, conversation: Conversation, param: str) -> int:
    def count() -> int:
        return len(service.tokenizer.encode(_prompt(service, conversation, param)[0], add_special=False))

    return await off_loop_if_long(service, _work(conversation), count, generates=False)


def _work(conversation: Conversation) -> float:
    """Only plain text has a cost that its length tells."""
    values = [conversation.reply_start, conversation.reasoning_start]
    values += [value for message in conversation.messages for value in message.values()]
    plain = not conversation.tools and conversation.schema is None and all(isinstance(each, str) for each in values)
    if not plain or not all(isinstance(each, bool) for each in conversation.variables.values()):
        return math.inf
    return sum(map(len, values)) + _MARKUP_LENGTH * len(conversation.messages)


def _prompt(service: Service, conversation: Conversation, param: str) -> tuple[str, ReplyForm]:
    if service.template is None:
        raise ApiError(400, "This model has no chat template. Use /v1/completions.", code="no_chat_template")
    if not conversation.messages:
        raise invalid(param, f"`{param}` holds nothing to reply to.")
    for name in _SERVERS_OWN_VARIABLES:
        if name in conversation.variables:
            raise unsupported(f"chat_template_kwargs.{name}")
    try:
        text, form = dialect_of(service.template).prompt(conversation, service.defaults.get("chat_template_kwargs", {}))
    except (TemplateError, RecursionError) as error:
        raise invalid(param, str(error)) from None
    if conversation.reply_start and (form.must_call or form.schema is not None):
        raise unsupported(param, "Continuing a reply under a schema or a forced call")
    return text, form
