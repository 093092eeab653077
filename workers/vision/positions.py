"""Where the tokens of a prefill span lie for RoPE, and how far they see, if the prompt has images."""

import numpy as np

from tandem.workers.protocol.step import TokenSpan


def rope_positions(span: TokenSpan) -> np.ndarray:
    """Return M-RoPE's [tokens, 3]. An image that starts at p has (p, p + row, p + column), and text has all alike."""
    positions = np.arange(span.start, span.end)
    coordinates = np.repeat(positions[:, None], 3, 1)
    if not span.images:
        return coordinates
    for each in span.images.images:
        inside = (each.start <= positions) & (positions < each.end)
        index = positions[inside] - each.start
        coordinates[inside] += np.stack([0 * index, *np.divmod(index, each.image.columns)], 1) - index[:, None]
        coordinates[positions >= each.end] += each.rope_shift
    return coordinates + span.images.rope_offset


def rope_offset(span: TokenSpan) -> int:
    """Return how far the rotary position of text after this span is from its position in the KV cache."""
    return span.images.rope_offset + sum(each.rope_shift for each in span.images.images) if span.images else 0


def last_visible(span: TokenSpan) -> np.ndarray:
    """Return the last position that each token sees, if the tokens of an image see each other."""
    last = np.arange(span.start, span.end)
    for each in span.images.images if span.images else ():
        last[max(each.start - span.start, 0) : each.end - span.start] = min(each.end, span.end) - 1
    return last
