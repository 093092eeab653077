"""The request fields that chat completions, responses and messages share."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, Field, ValidationInfo

from tandem.cluster.api.errors import unsupported
from tandem.cluster.api.generation.fields import ApiModel, GenerationFields, expecting
from tandem.cluster.config.request_defaults import BudgetMessage, ReasoningFormat
from tandem.cluster.text.chat.chat_format import Conversation, Effort

MAX_MESSAGES = 16384
MAX_TOOLS = 512


ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Mode = Literal["none", "auto", "required"]
Verbosity = Literal["low", "medium", "high"]
_Budget = Annotated[int, Field(ge=-1, lt=2**31, description="Tokens of reasoning. -1 is the server's default.")]


def _refuse(value: Any, field: ValidationInfo) -> Any:
    if value:
        raise unsupported(str(field.field_name))
    return value


Refused = Annotated[Any, AfterValidator(_refuse), Field(description="Refused, unless it is empty.")]


class Thinking(ApiModel):
    """Anthropic's `thinking` object. DeepSeek's chat API has it too."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: _Budget = -1


class ReasoningOptions(ApiModel):
    effort: Effort | None = None
    enabled: bool | None = None  # OpenRouter's clients send this field and the next.
    max_tokens: _Budget = -1
    mode: Literal["standard"] = "standard"


class ConversationFields(GenerationFields):
    """The fields of every request that holds a conversation."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    enable_thinking: bool | None = Field(None, validation_alias=AliasChoices("enable_thinking", "think"))
    thinking: Annotated[
        bool | Thinking, expecting('true, false, or a `type` such as "enabled", with any `budget_tokens`')
    ] = Thinking()
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    reasoning_budget_tokens: _Budget = Field(
        -1, validation_alias=AliasChoices("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")
    )
    reasoning_budget_message: BudgetMessage | None = Field(None, description="It ends a thought that the budget cuts.")
    reasoning_format: ReasoningFormat = Field("auto", description="`none` leaves the reasoning in the content.")
    parse_tool_calls: Literal[True] = True

    def wants_thinking(self) -> bool | None:
        """Return whether the request turns thinking on or off, or None if it does not say."""
        if self.enable_thinking is not None:
            return self.enable_thinking
        if isinstance(self.thinking, bool):
            return self.thinking
        return self.reasoning.enabled if self.thinking.type is None else self.thinking.type != "disabled"

    def thinking_budget(self) -> tuple[int | None, str | None]:
        in_thinking = -1 if isinstance(self.thinking, bool) else self.thinking.budget_tokens
        given = (self.reasoning_budget_tokens, in_thinking, self.reasoning.max_tokens)
        return next((each for each in given if each >= 0), None), self.reasoning_budget_message

    def inlines_reasoning(self) -> bool:
        return self.reasoning_format == "none"

    def effort(self) -> Effort | None:
        return self.reasoning_effort or self.reasoning.effort

    def to_conversation(self, **contents: Any) -> Conversation:
        """Return a conversation of these contents, with the request's thinking settings and template variables."""
        variables = self.chat_template_kwargs
        return Conversation(thinking=self.wants_thinking(), effort=self.effort(), variables=variables, **contents)
