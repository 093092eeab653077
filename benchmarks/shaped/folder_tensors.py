"""The tensors of a matrix in each quantisation scheme of safetensors folders, and random values to fill them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8, "U8": 1, "F8_E4M3": 1, "BOOL": 1}

# These are the standard deviations of the random codes, before their scales.
_INT4_STD, _FP8_STD, _NVFP4_STD = 4.6, 206.0, 3.4

Fill = Callable[[np.random.Generator, int], np.ndarray]  # It returns at least this many bytes.


class Tensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    fill: Fill

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.type]


Linear = Callable[[str, int, int], list[Tensor]]  # It takes a module's name, rows and columns.


def constant(name: str, kind: str, shape: tuple[int, ...], value: Any) -> Tensor:
    """`value` is a number, or a sequence that is repeated."""
    stored = np.array(value, {"F16": "<f2", "I32": "<i4", "I64": "<i8", "BOOL": "?"}.get(kind, "<f4")).reshape(-1)
    if kind == "BF16":
        stored = (stored.view("<u4") >> 16).astype("<u2")
    return Tensor(name, kind, shape, lambda rng, size: np.tile(stored, -(-size // stored.nbytes)))


def _bits(keep: int = 0xFFFF, set_to: int = 0) -> Fill:
    """Each 16 bits are random within the mask `keep`, and also have the bits of `set_to`."""

    def fill(rng: np.random.Generator, size: int) -> np.ndarray:
        words = rng.bit_generator.random_raw(-(-size // 8)).view("<u2")
        words &= keep
        words |= set_to
        return words

    return fill


def _centred_nibbles(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return odd codes around 8. Codes from 0 to 15 would have a mean, which grows from layer to layer."""
    return _bits(set_to=0x1111)(rng, size)


def random_floats(name: str, *shape: int) -> Tensor:
    """Return BF16 values that roughly preserve the variance of their input."""
    exponent = 127 + round(math.log2(shape[-1] ** -0.5 / 1.5))
    return Tensor(name, "BF16", shape, _bits(0x807F, exponent << 7))


def bf16(name: str, rows: int, columns: int) -> list[Tensor]:
    return [random_floats(f"{name}.weight", rows, columns)]


def w4a16(name: str, rows: int, columns: int) -> list[Tensor]:
    return [
        Tensor(f"{name}.weight_packed", "I32", (rows, columns // 8), _centred_nibbles),
        constant(f"{name}.weight_scale", "BF16", (rows, columns // 128), columns**-0.5 / _INT4_STD),
        constant(f"{name}.weight_shape", "I64", (2,), [rows, columns]),
    ]


def nvfp4(name: str, rows: int, columns: int) -> list[Tensor]:
    return [
        Tensor(f"{name}.weight_packed", "U8", (rows, columns // 2), _bits()),
        Tensor(f"{name}.weight_scale", "F8_E4M3", (rows, columns // 16), _bits(0x0F0F, 0x6060)),
        constant(f"{name}.weight_global_scale", "F32", (1,), columns**0.5 * _NVFP4_STD * 64),
        constant(f"{name}.input_global_scale", "F32", (1,), 100.0),
    ]


def _fp8(name: str, rows: int, columns: int, scale: str, grid: tuple[int, int]) -> list[Tensor]:
    return [
        Tensor(f"{name}.weight", "F8_E4M3", (rows, columns), _bits(0x9E9E, 0x6060)),  # They run from 32 to 448.
        constant(f"{name}.{scale}", "BF16", grid, columns**-0.5 / _FP8_STD),
    ]


def fp8_tiles(name: str, rows: int, columns: int) -> list[Tensor]:
    return _fp8(name, rows, columns, "weight_scale_inv", (-(-rows // 128), -(-columns // 128)))


def fp8_rows(name: str, rows: int, columns: int) -> list[Tensor]:
    return _fp8(name, rows, columns, "weight_scale", (rows, 1))


def awq(name: str, rows: int, columns: int) -> list[Tensor]:
    return [Tensor(f"{name}.qweight", "I32", (columns, rows // 8), _centred_nibbles), *_groups(name, rows, columns, 8)]


def gptq(name: str, rows: int, columns: int) -> list[Tensor]:
    """The matrix is in activation order. Matrices of one width share their order, as those of one input must."""
    index = np.random.default_rng(columns).permutation(columns) // 128
    return [
        Tensor(f"{name}.qweight", "I32", (columns // 8, rows), _centred_nibbles),
        constant(f"{name}.g_idx", "I32", (columns,), index),
        *_groups(name, rows, columns, 7),
    ]


def _groups(name: str, rows: int, columns: int, zero: int) -> list[Tensor]:
    return [
        Tensor(f"{name}.qzeros", "I32", (columns // 128, rows // 8), _bits(0, zero * 0x1111)),
        constant(f"{name}.scales", "F16", (columns // 128, rows), columns**-0.5 / _INT4_STD),
    ]
