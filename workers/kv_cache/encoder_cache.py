"""The host's record of the encoder cache, which holds the embeddings of recent images on the vision tower's device."""

from collections.abc import Sequence

from msgspec.structs import replace

from tandem.workers.protocol.images import PromptImage, SpanImages


class EncoderCache:
    """A ring of `num_rows` rows, so that an image is not encoded again for each chunk or for its chat's next turn.

    The device encodes and reads the images in the order in which they are asked for here.
    """

    def __init__(self, num_rows: int) -> None:
        self._num_rows, self._next_row = num_rows, 0
        self._rows: dict[bytes, range] = {}

    def for_span(self, images: Sequence[PromptImage], start: int, end: int) -> SpanImages | None:
        """Return what a prefill of these positions needs of a prompt's images, or None if they all come later."""
        if not images or images[0].start >= end:
            return None
        span = SpanImages(sum(each.rope_shift for each in images if each.end <= start), [], [])
        for each in (each for each in images if each.start < end and start < each.end):
            if (digest := each.image.digest) in self._rows:
                each = replace(each, image=each.image.without_pixels())
            else:
                self._allocate(digest, each.image.num_tokens)
            span.images.append(each)
            span.cache_rows.append(self._rows[digest].start)
        return span

    def _allocate(self, digest: bytes, count: int) -> None:
        first = self._next_row if self._next_row + count <= self._num_rows else 0
        self._next_row = stop = first + count
        self._rows = {key: rows for key, rows in self._rows.items() if rows.stop <= first or stop <= rows.start}
        self._rows[digest] = range(first, stop)
