"""IQ1_S and IQ1_M. Their codes index a grid of -1, 0 and 1, which comes from the gguf package."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from gguf import quants
from torch import Tensor

from tandem.kernels.quant.bits import fields, half


class Ternary(NamedTuple):
    """The fields of blocks, as [blocks, ...]. A weight is (its grid value ± 1/8) * (2 * step + 1) * factor."""

    low: Tensor  # Each eight weights have an index. These are its low eight bits.
    high: Tensor  # These are its three high bits, and then a bit that is set if 1/8 is subtracted.
    steps: Tensor  # Each 16 or 32 weights have one.
    factor: Tensor

    def eighths(self) -> Tensor:
        """Return the weights before scaling, times 8 and plus 9, as uint8 [blocks, 256]."""
        levels = torch.from_numpy(grid()).to(self.low.device)[self.low | (self.high & 7).int() << 8]
        return (8 * levels + 2 - 2 * (self.high >> 3)[..., None]).flatten(1)

    def scales(self) -> Tensor:
        return self.factor * (2 * self.steps + 1) / 8


@functools.cache
def grid() -> np.ndarray:
    """Return the grid's values plus one, as uint8 [entries, 8]."""
    quants.IQ1_S.init_grid()
    return (np.reshape(quants.IQ1_S.grid, quants.IQ1_S.grid_shape) + 1).astype(np.uint8)  # type: ignore[arg-type]


def _threes(packed: Tensor) -> Tensor:
    """Return the four 3-bit fields at the low end of each 16 bits, as [blocks, words, 4]."""
    low, high = packed[:, ::2], packed[:, 1::2]
    return torch.stack([low, low >> 3, low >> 6 | high << 2, high >> 1], 2) & 7


def iq1_s(blocks: Tensor) -> Ternary:
    tops = blocks[:, 35::2] >> 4
    high = _threes(blocks[:, 34:]) | (tops & 8)[..., None]
    return Ternary(blocks[:, 2:34], high.flatten(1), tops & 7, half(blocks, 0))


def iq1_m(blocks: Tensor) -> Ternary:
    tops = blocks[:, 49::2] >> 4  # These nibbles make up the factor.
    factor = half(tops[:, ::2] | tops[:, 1::2] << 4, 0)
    return Ternary(blocks[:, :32], fields(blocks[:, 32:48], 4), _threes(blocks[:, 48:]).flatten(1), factor)
