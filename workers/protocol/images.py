"""Images as requests and steps carry them. An image is a grid of tokens, which follow each other row by row."""

from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from tandem.placement.schema.plan import VisionConfig

_STORE_BYTES = 256 << 20


class Image(Struct, frozen=True, array_like=True, weakref=True):
    rows: int
    columns: int
    digest: bytes  # It is a cryptographic hash of the grid and the pixels.
    pixels: bytes  # They are RGB bytes, resized to the grid. They are left out where the receiver needs none.

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns

    def without_pixels(self) -> "Image":
        return replace(self, pixels=b"")


class PromptImage(Struct, frozen=True, array_like=True):
    """An image whose embeddings replace those of a prompt's tokens, from position `start` on."""

    start: int
    image: Image

    @property
    def end(self) -> int:
        return self.start + self.image.num_tokens

    @property
    def rope_shift(self) -> int:
        """In M-RoPE, the text after an image resumes past its longer side, and so this far from its own position."""
        return max(self.image.rows, self.image.columns) - self.image.num_tokens


class SpanImages(Struct, frozen=True, array_like=True):
    """The images that a prefill span overlaps. If one has its pixels, the tower first encodes them."""

    rope_offset: int  # This is the sum of the `rope_shift` of the images that end before the span.
    images: list[PromptImage]
    cache_rows: list[int]  # Each image's embeddings begin at this row of the encoder cache.


def images_error(images: Sequence[PromptImage], prompt_length: int, vision: VisionConfig | None) -> str | None:
    """Return why the engine cannot run a prompt's images, if it cannot. The prompt's first token must be text."""
    free = 1
    for each in images:
        image = each.image
        if not vision:
            return "this engine has no vision tower"
        if min(image.rows, image.columns) < 1 or image.num_tokens > vision.max_tokens:
            return f"an image has 1 to {vision.max_tokens} tokens"
        if len(image.pixels) != 3 * image.num_tokens * vision.token_side**2:
            return "an image's pixels do not fill its grid"
        if each.start < free or each.end > prompt_length:
            return "images must lie inside the prompt, in order"
        free = each.end
    return None


class ImageStore:
    """The images that a connection has carried lately, whose pixels it need not carry again.

    An agent sends every screenshot again in each turn. Both ends see the same requests, so they evict alike.
    """

    def __init__(self, max_bytes: int = _STORE_BYTES) -> None:
        self._images: OrderedDict[bytes, Image] = OrderedDict()
        self._spare_bytes = max_bytes

    def for_sending(self, images: Sequence[PromptImage]) -> list[PromptImage]:
        known = self._remember(images)
        return [
            replace(each, image=each.image.without_pixels()) if old else each
            for each, old in zip(images, known, strict=True)
        ]

    def received(self, images: Sequence[PromptImage]) -> list[PromptImage]:
        self._remember(images)
        return [replace(each, image=self._images[each.image.digest]) for each in images]

    def _remember(self, images: Sequence[PromptImage]) -> list[bool]:
        """Return whether each image was known. The images of this request stay, however large they are."""
        known = []
        for image in (each.image for each in images):
            known.append(image.digest in self._images)
            self._spare_bytes -= 0 if known[-1] else len(image.pixels)
            self._images.setdefault(image.digest, image)
            self._images.move_to_end(image.digest)
        own = len({each.image.digest for each in images})
        while self._spare_bytes < 0 and len(self._images) > own:
            self._spare_bytes += len(self._images.popitem(last=False)[1].pixels)
        return known
