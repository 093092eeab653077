"""The formats whose codes index a table. The tables come from the gguf package."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from gguf import quants
from torch import Tensor

from tandem.kernels.quant import ternary
from tandem.kernels.quant.bits import fields, half

IQ4_LEVELS: tuple[int, ...] = quants.IQ4_NL.kvalues
FP4_LEVELS: tuple[int, ...] = quants.MXFP4.kvalues  # These are the E2M1 values, doubled.


class Lookups(NamedTuple):
    """The fields of a codebook format, as uint8 [blocks, ...]. A grid entry holds four or eight weights' magnitudes."""

    low: Tensor  # These are the low eight bits of each entry's index.
    high: Tensor
    signs: Tensor  # Each weight has one.
    steps: Tensor  # Each 16 or 32 weights have one.


@dataclass(frozen=True)
class Codebook:
    """A weight is ±magnitude * (step + 1/2) * unit * d, where d is the float16 that starts the block."""

    name: str
    read: Callable[[Tensor], Lookups]
    unit: float
    even_signs: bool  # If set, the file stores seven signs of eight, and the last makes their parity even.

    @functools.cached_property
    def grid(self) -> np.ndarray:
        """The magnitudes, as uint8 [entries, weights]."""
        kind = getattr(quants, self.name)
        kind.init_grid()
        return kind.grid.reshape(kind.grid_shape).astype(np.uint8)

    def integers(self, blocks: Tensor) -> Tensor:
        low, high, signs, _ = self.read(blocks)
        magnitudes = torch.from_numpy(self.grid).to(blocks.device)[low | high.int() << 8].flatten(1)
        return magnitudes.view(torch.int8) * (1 - 2 * signs.view(torch.int8))

    def scales(self, blocks: Tensor) -> Tensor:
        return half(blocks, 0) * (self.read(blocks).steps + 0.5) * self.unit


def _with_eighth_sign(bits: Tensor) -> Tensor:
    sevens = bits.unflatten(-1, (-1, 7))
    return torch.cat([sevens, sevens.sum(-1, keepdim=True, dtype=torch.uint8) & 1], -1).flatten(1)


def _signs_and_steps_in_words(low: Tensor, words: Tensor) -> Lookups:
    bits = fields(words, 1).unflatten(1, (8, 32))
    return Lookups(low, torch.zeros_like(low), _with_eighth_sign(bits[..., :28]), words[:, 3::4] >> 4)


def _iq2_xxs(b: Tensor) -> Lookups:
    low, words = b[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    return _signs_and_steps_in_words(low.flatten(1), words.flatten(1))


def _iq2_xs(b: Tensor) -> Lookups:
    upper = fields(b[:, 3:66:2], 1).unflatten(1, (32, 8))
    return Lookups(b[:, 2:66:2], upper[..., 0], _with_eighth_sign(upper[..., 1:]), fields(b[:, 66:], 4))


def _iq2_s(b: Tensor) -> Lookups:
    return Lookups(b[:, 2:34], fields(b[:, 66:74], 2), fields(b[:, 34:66], 1), fields(b[:, 74:], 4))


def _iq3_xxs(b: Tensor) -> Lookups:
    return _signs_and_steps_in_words(b[:, 2:66], b[:, 66:])


def _iq3_s(b: Tensor) -> Lookups:
    return Lookups(b[:, 2:66], fields(b[:, 66:74], 1), fields(b[:, 74:106], 1), fields(b[:, 106:], 4))


CODEBOOKS = {
    "IQ2_XXS": Codebook("IQ2_XXS", _iq2_xxs, 0.25, even_signs=True),
    "IQ2_XS": Codebook("IQ2_XS", _iq2_xs, 0.25, even_signs=True),
    "IQ2_S": Codebook("IQ2_S", _iq2_s, 0.25, even_signs=False),
    "IQ3_XXS": Codebook("IQ3_XXS", _iq3_xxs, 0.5, even_signs=True),
    "IQ3_S": Codebook("IQ3_S", _iq3_s, 2, even_signs=False),
}


@functools.cache
def tables_header() -> str:
    """Return the tables as C++ for CPU and CUDA, with four bytes in a word. The including file defines TABLE.

    In an entry of four weights, byte j is weight j's magnitude. In an entry of eight, the two nibbles of byte j are the
    indices in IQ2_LEVELS of weights j and j + 4. In IQ1_GRID they are those weights plus one.
    """
    iq2_levels = quants.IQ2_XXS.grid_map

    def define(storage: str, name: str, values: np.ndarray | tuple[int, ...]) -> str:
        words = np.array(values).astype(np.uint8).ravel().view("<u4")
        return f"{storage} unsigned {name}[] = {{{', '.join(map(hex, words))}}};\n"

    text = define("constexpr", "IQ4_LEVELS", IQ4_LEVELS) + define("constexpr", "FP4_LEVELS", FP4_LEVELS)
    text += define("constexpr", "IQ2_LEVELS", (*iq2_levels, *[0] * 13))
    for name, codebook in CODEBOOKS.items():
        entries = codebook.grid
        if entries.shape[1] == 8:
            levels = np.searchsorted(iq2_levels, entries)
            entries = levels[:, :4] | levels[:, 4:] << 4
        text += define("TABLE", f"{name}_GRID", entries)
    text += define("TABLE", "IQ1_GRID", ternary.grid()[:, :4] | ternary.grid()[:, 4:] << 4)
    return "#pragma once\n" + text
