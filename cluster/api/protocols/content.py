"""The content of a message, which is a string or a list of parts, and the text that the model reads of it."""

from collections.abc import Sequence
from typing import Annotated

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.fields import ApiModel, expecting

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_PLACEHOLDER = "[Content of type {} is left out: you can read only text.]"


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
