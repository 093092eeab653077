"""The request fields that chat completions, responses and messages share."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, Field, ValidationInfo

from tandem.cluster.api.errors import unsupported
from tandem.cluster.api.generation.fields import ApiModel, GenerationFields, expecting
from tandem.cluster.text.chat.chat_format import Conversation, Effort

MAX_MESSAGES = 16384
MAX_TOOLS = 512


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

    def to_conversation(self, **contents: Any) -> Conversation:
        """Return a conversation of these contents, with the request's thinking settings and template variables."""
        variables = self.chat_template_kwargs
        return Conversation(thinking=self.wants_thinking(), effort=self.effort(), variables=variables, **contents)
