"""Turns image files into a model's tokens and pixels, and remembers the recent results."""

import binascii
import hashlib
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from urllib.parse import unquote

from tandem.cluster.images.decoding import ImageError, decode, picture_size
from tandem.cluster.images.fetching import AddressRule
from tandem.cluster.text.tokenizer.tokenizer import Tokenizer
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.protocol.images import Image
from tandem.workers.vision.tower import Tower

MAX_REQUEST_BYTES = 1 << 30  # One request's resized pixels may take this much, and all requests' twice as much.

_RECENT_BYTES = 256 << 20


class PixelsFull(Exception):
    """Unfinished requests hold all the memory that pixels may take."""


@dataclass(frozen=True)
class Measured:
    """An image whose header has been read. It has a file, unless it was decoded for an earlier request."""

    key: bytes
    salt: bytes
    max_tokens: int
    num_tokens: int
    source: bytes | Image


class ImageProcessor:
    """A model's image settings. Threads may share it."""

    def __init__(
        self,
        tower: Tower,
        tokenizer: Tokenizer,
        token_range: tuple[int, int],
        max_images: int,
        may_fetch: AddressRule | None = None,
    ) -> None:
        self.tower, self.max_images, self.may_fetch = tower, max_images, may_fetch
        self._min_tokens, self._max_tokens = token_range
        markup = tower.markup
        self.opening, self.closing = (_token(tokenizer, text) for text in (markup.opening, markup.closing))
        self.placeholder = _token(tokenizer, markup.placeholder) if markup.placeholder else 0
        self._lock = threading.Lock()
        self._alive = weakref.WeakValueDictionary[bytes, Image]()
        self._recent: OrderedDict[bytes, Image] = OrderedDict()  # An agent sends its screenshots again in each turn.

    def measure(self, source: str | bytes, low_detail: bool, cache_salt: str) -> Measured:
        """Count the tokens of a file, which may be in base64, without decoding its pixels."""
        max_tokens = min(self._max_tokens, self.tower.low_detail_tokens) if low_detail else self._max_tokens
        # With the salt, no cache's speed tells a client which images another has sent.
        salt = hashlib.sha256(cache_salt.encode()).digest()
        key = _digest(
            salt, (max_tokens, isinstance(source, str)), source.encode() if isinstance(source, str) else source
        )
        if known := self._alive.get(key):
            return Measured(key, salt, max_tokens, known.num_tokens, known)
        file = _from_base64(source) if isinstance(source, str) else source
        rows, columns = self._grid(*picture_size(file), max_tokens)
        return Measured(key, salt, max_tokens, rows * columns, file)

    def pixel_bytes(self, measured: Measured) -> int:
        return 3 * measured.num_tokens * self.tower.token_side**2

    def load(self, measured: Measured) -> Image:
        source = measured.source
        image = source if isinstance(source, Image) else self._alive.get(measured.key) or self._decode(measured, source)
        with self._lock:
            self._recent[measured.key] = self._alive[measured.key] = image
            self._recent.move_to_end(measured.key)
            excess = sum(len(each.pixels) for each in self._recent.values()) - _RECENT_BYTES
            while excess > 0 or len(self._recent) > 4 * self.max_images:
                excess -= len(self._recent.popitem(last=False)[1].pixels)
        return image

    def _decode(self, measured: Measured, file: bytes) -> Image:
        with self._lock:
            if sum(len(each.pixels) for each in self._alive.values()) > 2 * MAX_REQUEST_BYTES:
                raise PixelsFull
        side = self.tower.token_side

        def resize(height: int, width: int) -> tuple[int, int]:
            rows, columns = self._grid(height, width, measured.max_tokens)
            if rows * columns != measured.num_tokens:
                raise ImageError("is damaged: its size is not the one in its header")
            return rows * side, columns * side

        height, width, pixels = decode(file, resize)
        return Image(height // side, width // side, _digest(measured.salt, (height, width), pixels), pixels)

    def _grid(self, height: int, width: int, max_tokens: int) -> tuple[int, int]:
        return self.tower.grid(height, width, min(self._min_tokens, max_tokens), max_tokens)


def _token(tokenizer: Tokenizer, text: str) -> int:
    if len(tokens := tokenizer.encode(text, add_special=False)) != 1:
        raise CheckpointError(f"the model's tokenizer lacks {text}, which images need")
    return tokens[0]


def _digest(salt: bytes, settings: tuple[int, ...], data: bytes) -> bytes:
    digest = hashlib.sha256(salt + repr(settings).encode())
    digest.update(data)
    return digest.digest()


def _from_base64(text: str) -> bytes:
    """Accept line breaks, missing padding, percent escapes and the URL-safe alphabet, as clients write them."""
    try:
        escaped = "%" in text and text.count("%") < 1 << 18  # Unquoting takes an object for each escape.
        return binascii.a2b_base64((unquote(text) if escaped else text).replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise ImageError("is not valid base64") from None
