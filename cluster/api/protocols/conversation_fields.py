"""The request fields and message content that chat completions, responses and messages share."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, Field, ValidationInfo

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.fields import ApiModel, GenerationFields, expecting
from tandem.cluster.text.chat.chat_format import Effort

MAX_MESSAGES = 16384
MAX_TOOLS = 512

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_PLACEHOLDER = "[Content of type {} is left out: you can read only text.]"

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Mode = Literal["none", "auto", "required"]
Verbosity = Literal["low", "medium", "high"]


def _refuse(value: Any, field: ValidationInfo) -> Any:
    if value:
        raise unsupported(str(field.field_name))
    return value


Refused = Annotated[Any, AfterValidator(_refuse), Field(description="Refused, unless it is empty.")]


class Thinking(ApiModel):
    """Anthropic's `thinking` object. DeepSeek's chat API has it too."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None


class ReasoningOptions(ApiModel):
    effort: Effort | None = None
    enabled: bool | None = None  # OpenRouter's clients send this field.
    mode: Literal["standard"] = "standard"


class ConversationFields(GenerationFields):
    """The fields of every request that holds a conversation."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    enable_thinking: bool | None = Field(None, validation_alias=AliasChoices("enable_thinking", "think"))
    thinking: Annotated[bool | Thinking, expecting('true, false, or a `type` such as "enabled"')] = Thinking()
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    parse_tool_calls: Literal[True] = True

    def wants_thinking(self) -> bool | None:
        """Return whether the request turns thinking on or off, or None if it does not say."""
        if self.enable_thinking is not None:
            return self.enable_thinking
        if isinstance(self.thinking, bool):
            return self.thinking
        return self.reasoning.enabled if self.thinking.type is None else self.thinking.type != "disabled"

    def effort(self) -> Effort | None:
        return self.reasoning_effort or self.reasoning.effort


class ContentPart(ApiModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    tool_name: str = ""  # A `tool_reference` part has this field.


Content = Annotated[str | list[ContentPart], expecting('a string, or parts like {"type": "text", "text": "..."}')]


def content_text(content: str | Sequence[ContentPart], param: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part_text(part, f"{param}[{index}]") for index, part in enumerate(content))


def tool_result_text(content: str | Sequence[ContentPart], param: str) -> str:
    """Return a tool result's text, with placeholders for its other parts.

    A screenshot stays in an agent's history, so refusing it would fail every later turn.
    """
    if isinstance(content, str):
        return content
    return content_text([part if part.type in _TEXT_TYPES else _placeholder(part) for part in content], param)


def _placeholder(part: ContentPart) -> ContentPart:
    found = part.type == "tool_reference"  # Claude Code's tool search returns these.
    return ContentPart(type="text", text=f"Tool found: {part.tool_name}" if found else _PLACEHOLDER.format(part.type))


def part_text(part: ContentPart, param: str) -> str:
    if part.type not in (*_TEXT_TYPES, "refusal"):
        raise unsupported(param, f"Content of type `{part.type}`")
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise invalid(param, f"`{param}` has no `text`.")
    return text
