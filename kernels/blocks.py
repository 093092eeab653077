"""A matrix as a GGUF file stores it, and the meaning of its bytes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.formats import Format

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Blocks:
    format: Format
    data: Tensor  # uint8 [rows, bytes a row], contiguous

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def columns(self) -> int:
        return self.data.shape[1] // self.format.block_bytes * self.format.block

    def codes(self) -> Tensor:
        """The unsigned integer stored for each weight of a quantised matrix: uint8 [rows, columns]."""
        return _QUANTISED[self.format.name].codes(self._each_block()).reshape(self.rows, self.columns)

    def dequantise(self) -> Tensor:
        """float32 [rows, columns]."""
        if self.format.name in FLOATS:
            return self.data.view(FLOATS[self.format.name]).float()
        kind, blocks = _QUANTISED[self.format.name], self._each_block()
        scale, offset = kind.scales(blocks)
        codes = kind.codes(blocks).reshape(*scale.shape, -1).float() - kind.zero
        values = codes * scale[..., None]
        return (values if offset is None else values + offset[..., None]).reshape(self.rows, self.columns)

    def _each_block(self) -> Tensor:
        return self.data.view(-1, self.format.block_bytes)


@dataclass(frozen=True)
class _Quantised:
    """weight = (code - zero) * scale + offset, with a scale and an offset for each group of a block."""

    codes: Callable[[Tensor], Tensor]
    scales: Callable[[Tensor], tuple[Tensor, Tensor | None]]
    zero: int = 0


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold `run` values in their lowest `bits`, the next `run` values above those, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1).flatten(1)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()


def _scale_only(blocks: Tensor) -> tuple[Tensor, None]:
    return _half(blocks, 0), None


def _scale_and_offset(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return _half(blocks, 0), _half(blocks, 2)


def _five_bits(blocks: Tensor) -> Tensor:
    return _fields(blocks[:, -16:], 4, 16) | _fields(blocks[:, -20:-16], 1, 1) << 4


def _six_bit_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales, minimums, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1)
    minimums = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1)
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minimums


_QUANTISED = {
    "Q4_0": _Quantised(lambda b: _fields(b[:, 2:], 4, 16), _scale_only, zero=8),
    "Q4_1": _Quantised(lambda b: _fields(b[:, 4:], 4, 16), _scale_and_offset),
    "Q5_0": _Quantised(_five_bits, _scale_only, zero=16),
    "Q5_1": _Quantised(_five_bits, _scale_and_offset),
    "Q8_0": _Quantised(lambda b: b[:, 2:] ^ 128, _scale_only, zero=128),
    "Q4_K": _Quantised(lambda b: _fields(b[:, 16:], 4, 32), _six_bit_scales),
    "Q5_K": _Quantised(lambda b: _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4, _six_bit_scales),
    "Q6_K": _Quantised(
        lambda b: _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4,
        lambda b: (_half(b, 208) * b[:, 192:208].view(torch.int8), None),
        zero=32,
    ),
}
