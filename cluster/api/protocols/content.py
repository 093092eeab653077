"""The content of a message, which is a string or a list of parts, and the text that the model reads of it."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.fields import ApiModel, expecting

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_IMAGE_TYPES = ("image_url", "input_image", "image")
# In a message's text, an image part stands between two of these, until `ConversationImages` takes it out.
IMAGE_MARK = f"#{secrets.token_hex(16)}#"

Detail = Literal["auto", "low", "high", "original"]


class ImageUrl(ApiModel):
    url: str
    detail: Detail = "auto"


class Source(ApiModel):
    """Where Anthropic's image block has its file."""

    type: str = ""
    data: str = ""
    url: str = ""


class ImagePart(NamedTuple):
    param: str
    type: str
    detail: str
    in_result: bool
    url: str

    def as_text(self) -> str:
        return f"{IMAGE_MARK}{self.param} {self.type} {self.detail} {self.in_result:d} {self.url}{IMAGE_MARK}"

    @classmethod
    def parse(cls, between_marks: str) -> "ImagePart":
        param, kind, detail, in_result, url = between_marks.split(" ", 4)
        return cls(param, kind, detail, in_result == "1", url)


class ContentPart(ApiModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    tool_name: str = ""  # A `tool_reference` part has this field.
    image_url: Annotated[str | ImageUrl, expecting('a URL, or {"url": "...", "detail": "auto", "low" or "high"}')] = ""
    detail: Detail = "auto"
    source: Annotated[str | Source, expecting('an object like {"type": "base64", "data": "..."}')] = ""


Content = Annotated[str | list[ContentPart], expecting('a string, or parts like {"type": "text", "text": "..."}')]


def content_text(content: str | Sequence[ContentPart], param: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part_text(part, f"{param}[{index}]") for index, part in enumerate(content))


def tool_result_text(content: str | Sequence[ContentPart], param: str) -> str:
    """Return a tool result's text, with placeholders for the parts that are neither text nor images.

    A file stays in an agent's history, so refusing it would fail every later turn.
    """
    if isinstance(content, str):
        return content
    return "\n".join(_result_part_text(part, f"{param}[{index}]") for index, part in enumerate(content))


def left_out(kind: str) -> str:
    return f"[Content of type {kind} is left out: you can read only text.]"


def _result_part_text(part: ContentPart, param: str) -> str:
    if part.type in _IMAGE_TYPES:
        return _image(part, param, in_result=True).as_text()
    if part.type == "tool_reference":  # Claude Code's tool search returns these.
        return f"Tool found: {part.tool_name}"
    return part_text(part, param) if part.type in _TEXT_TYPES else left_out(part.type)


def _image(part: ContentPart, param: str, in_result: bool) -> ImagePart:
    given, source = part.image_url, part.source
    url, detail = (given, part.detail) if isinstance(given, str) else (given.url, given.detail)
    if isinstance(source, Source):
        url = f"data:;base64,{source.data}" if source.type == "base64" else source.url
    return ImagePart(param, part.type, detail, in_result, url)


def part_text(part: ContentPart, param: str) -> str:
    if part.type in _IMAGE_TYPES:
        return _image(part, param, in_result=False).as_text()
    if part.type not in (*_TEXT_TYPES, "refusal"):
        raise unsupported(param, f"Content of type `{part.type}`")
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise invalid(param, f"`{param}` has no `text`.")
    return text
