"""Takes the image parts out of a conversation, and puts their tokens and pixels into its prompt.

A message's content stays one string, which every rewrite and template can handle. An image is a mark in it that no
user can type, so a placeholder in the text stays text.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace

from tandem.cluster.api.errors import ApiError, invalid
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.content import IMAGE_MARK, ImagePart, left_out
from tandem.cluster.images.decoding import ImageError
from tandem.cluster.images.fetching import fetch
from tandem.cluster.images.processor import MAX_REQUEST_BYTES, Measured, PixelsFull
from tandem.cluster.text.chat.chat_format import Conversation
from tandem.cluster.text.chat.history import Message
from tandem.workers.protocol.images import PromptImage

_DATA_URL = re.compile(r"data:[^,]{0,200};\s*base64,", re.IGNORECASE)
_BARE_BASE64 = ("iVBORw0K", "/9j/", "UklGR", "R0lGOD")  # PNG, JPEG, WebP and GIF files begin so.
_MAX_FETCHED_BYTES = 64 << 20


class ConversationImages:
    """The images of one request. `conversation` has a short mark in the place of each."""

    def __init__(self, service: Service, conversation: Conversation) -> None:
        self._processor = service.model.images if service.engine.plan.engine_config.vision else None
        self._parts: list[ImagePart] = []
        self._sources: list[str | bytes] = []
        self._placed: list[tuple[int, ImagePart, Measured]] = []
        self._mark = ""
        for text in (conversation.content_prefix, conversation.reasoning_prefix):
            _refuse_images_in(text)
        self.conversation = replace(conversation, messages=list(map(self._marked, conversation.messages)))

    def __bool__(self) -> bool:
        return bool(self._parts)

    async def fetch(self) -> None:
        """Fetch the images that are given by URL, one after another."""
        fetched = 0
        for index, part in enumerate(self._parts):
            if not self._sources[index] and self._processor and self._processor.may_fetch and _is_web_address(part.url):
                with _naming(part):
                    self._sources[index] = await fetch(part.url.strip(), self._processor.may_fetch)
                    if (fetched := fetched + len(self._sources[index])) > _MAX_FETCHED_BYTES:
                        raise ImageError(f"brings the request's fetched files to over {_MAX_FETCHED_BYTES >> 20} MiB")

    def encode(self, text: str, encode_text: Callable[[str], list[int]], cache_salt: str = "") -> list[int]:
        """Return the prompt's tokens, for which only the images' headers are read."""
        if not (processor := self._processor) or not self._parts:
            return encode_text(text)
        if tags := processor.tower.markup.result_tags:
            text = self._after_results(text, *tags)
        first, *rest = text.split(self._mark)
        prompt = encode_text(first)
        for index, following in zip(map(int, rest[::2]), rest[1::2], strict=True):
            with _naming(part := self._parts[index]):
                measured = processor.measure(self._sources[index], part.detail == "low", cache_salt)
            self._placed.append((len(prompt) + 1, part, measured))
            prompt += [processor.opening, *[processor.placeholder] * measured.num_tokens, processor.closing]
            prompt += encode_text(following)
        return prompt

    def decode(self) -> list[PromptImage]:
        """Return the pixels of the images that `encode` placed."""
        images, size = [], 0
        for _, part, measured in self._placed:
            assert self._processor
            if (size := size + self._processor.pixel_bytes(measured)) > MAX_REQUEST_BYTES:
                raise invalid(part.param, f"With `{part.param}`, the images take over {MAX_REQUEST_BYTES >> 30} GiB.")
        for start, part, measured in self._placed:
            assert self._processor
            with _naming(part):
                images.append(PromptImage(start, self._processor.load(measured)))
        return images

    def _after_results(self, text: str, start_tag: str, end_tag: str) -> str:
        """Move each image of a tool result behind the result's end tag."""
        sections = text.split(start_tag)
        for index, section in enumerate(sections):
            result, end, rest = section.partition(end_tag)
            if index and end:
                pieces = result.split(self._mark)
                marks = (f"{self._mark}{number}{self._mark}" for number in pieces[1::2])
                sections[index] = "".join([*pieces[::2], end, *marks, rest])
        return start_tag.join(sections)

    def _marked(self, message: Message) -> Message:
        _refuse_images_in(message.get("reasoning_content") or "")
        if IMAGE_MARK not in message["content"]:
            return message
        if message["role"] not in ("user", "tool"):
            _refuse_images_in(message["content"])
        pieces = message["content"].split(IMAGE_MARK)
        for index in range(1, len(pieces), 2):
            part = ImagePart.parse(pieces[index])
            if (source := self._source(part)) is None:
                pieces[index] = left_out(part.type)
                continue
            assert self._processor
            # The line breaks that join a message's parts do not belong beside an image.
            before, after = pieces[index - 1].removesuffix("\n"), pieces[index + 1].removeprefix("\n")
            trims = self._processor.tower.markup.trims_text and not part.in_result
            pieces[index - 1], pieces[index + 1] = (before.rstrip(), after.lstrip()) if trims else (before, after)
            self._mark = self._mark or f"#{secrets.token_hex(16)}#"
            pieces[index] = f"{self._mark}{len(self._parts)}{self._mark}"
            self._parts.append(part)
            self._sources.append(source)
        return message | {"content": "".join(pieces)}

    def _source(self, part: ImagePart) -> str | None:
        """Return an image's base64, or "" if it is to be fetched. None leaves out an image in a tool result.

        Such an image stays in an agent's history, so refusing it would fail every later turn.
        """
        processor, url = self._processor, part.url.strip()
        if not processor:
            cause = "this server has no vision tower. A Qwen3.5 to 3.8 or Gemma 4 model gets one from --mmproj"
        elif len(self._parts) == processor.max_images:
            message = f"`{part.param}` is one image too many: a request may hold {processor.max_images} (--max-images)."
            raise invalid(part.param, message)
        elif inline := _DATA_URL.match(url):
            return url[inline.end() :]
        elif url.startswith(_BARE_BASE64):
            return url
        elif not _is_web_address(url):
            cause = (
                "it must be given as base64 data, in a URL like data:image/png;base64,... Files are not stored or read"
            )
        elif processor.may_fetch:
            return ""
        else:
            cause = "this server fetches no URLs. Send it as base64 data, or start the server with --media-allow-urls"
        if part.in_result:
            return None
        message = f"The image in `{part.param}` is not supported: {cause}."
        raise ApiError(400, message, param=part.param, code="unsupported_parameter")


def _is_web_address(url: str) -> bool:
    return url.lstrip()[:8].lower().startswith(("http://", "https://"))


def _refuse_images_in(text: str) -> None:
    if IMAGE_MARK in text:
        param = ImagePart.parse(text.split(IMAGE_MARK, 2)[1]).param
        raise invalid(param, f"`{param}` is an image, and only a user's message or a tool result can hold one.")


@contextlib.contextmanager
def _naming(part: ImagePart) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise ApiError(400, f"The image in `{part.param}` {error}.", param=part.param, code="invalid_image") from None
    except PixelsFull:
        message = "The server is busy: the images of unfinished requests fill its memory for them. Try again shortly."
        raise ApiError(429, message, code="queue_full") from None
