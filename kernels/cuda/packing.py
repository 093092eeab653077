"""Rearranges a file's blocks into the layouts of `src/formats.cuh`. Quantised types lose nothing and gain no bits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.blocks import FLOATS, Blocks
from tandem.kernels.formats import CUDA_TILE_ROWS, Format

_WEIGHTS_AT_A_TIME = 1 << 23


@dataclass(frozen=True)
class Packed:
    layout: str  # its name in formats.cuh
    data: Tensor  # uint8 [tiles, pieces, bytes a piece]
    rows: int
    columns: int


def pack(blocks: Blocks, device: torch.device) -> Packed:
    form = blocks.format
    _, piece_columns, bits = form.storage("cuda")
    tiles, pieces = -(-blocks.rows // CUDA_TILE_ROWS), -(-blocks.columns // piece_columns)
    data = torch.empty(tiles, pieces, int(CUDA_TILE_ROWS * piece_columns * bits / 8), dtype=torch.uint8, device=device)
    step = max(1, _WEIGHTS_AT_A_TIME // (CUDA_TILE_ROWS * pieces * piece_columns))
    for into, raw in zip(data.split(step), blocks.data.split(step * CUDA_TILE_ROWS), strict=True):
        padded = torch.zeros(len(into) * CUDA_TILE_ROWS, form.row_bytes(pieces * piece_columns), **_like(data))
        padded[: len(raw), : raw.shape[1]] = raw.to(device)
        torch.cat([part.reshape(len(into), pieces, -1) for part in _parts(Blocks(form, padded), pieces)], 2, out=into)
    return Packed("F16" if form.name in FLOATS else form.name, data, blocks.rows, blocks.columns)


def _like(tensor: Tensor) -> dict:
    return {"dtype": tensor.dtype, "device": tensor.device}


def _parts(blocks: Blocks, pieces: int) -> Sequence[Tensor]:
    """What a piece is made of, each [tiles, pieces, ...]."""
    form = blocks.format
    if form.name in FLOATS:
        return [_halves(blocks, pieces)]
    bits, scales = _LAYOUTS[form.name]
    # tile, row half, g, piece, chunk, group, t, and a column's three lowest bits
    codes = blocks.codes().view(blocks.rows // 16, 2, 8, pieces, -1, 2, 4, 2, 2, 2)
    return [_chunks(codes, bits), *scales(_by_piece(blocks.data, pieces, form))]


def _by_piece(data: Tensor, pieces: int, form: Format) -> Tensor:
    """[tiles, pieces, rows, blocks, bytes a block]"""
    return data.view(len(data) // 16, 16, pieces, -1, form.block_bytes).transpose(1, 2)


def _halves(blocks: Blocks, pieces: int) -> Tensor:
    values = blocks.data.view(FLOATS[blocks.format.name]).half()
    if not values.isfinite().all():
        raise ValueError(f"a {blocks.format.name} weight is not a number, or too large for the GPU's half precision")
    # tile, row half, g, piece, group, t, operand, pair, element
    values = values.view(-1, 2, 8, pieces, 2, 4, 2, 2, 2).permute(0, 3, 4, 6, 2, 5, 7, 1, 8)
    return values.contiguous().view(torch.uint8)


def _chunks(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes.permute(0, 3, 4, 5, 2, 6, 1, 7, 8, 9)
    planes = [_into_bytes((codes & 15).permute(0, 3, 4, 2, 6, 5, 1, 9, 7, 8), 4)]
    if bits == 5:
        planes.append(_into_bytes((codes >> 4).permute(0, 3, 4, 2, 6, 9, 5, 8, 1, 7), 1))
    if bits == 6:
        planes.append(_into_bytes((codes >> 4).permute(0, 3, 4, 2, 6, 5, 9, 1, 8, 7), 2))
    return torch.cat(planes, 3)


def _into_bytes(fields: Tensor, bits: int) -> Tensor:
    """[tiles, pieces, chunks, ...] to [tiles, pieces, chunks, bytes], each byte filled from its low end."""
    packed, *rest = fields.reshape(*fields.shape[:3], -1, 8 // bits).unbind(-1)
    for i, field in enumerate(rest, 1):
        packed = packed | field << bits * i
    return packed


def _half_scales(blocks: Tensor) -> list[Tensor]:
    return [blocks[..., :2]]


def _half_scales_and_offsets(blocks: Tensor) -> list[Tensor]:
    return [torch.cat([blocks[..., :2], blocks[..., 2:4]], 3)]


def _six_bit_scales(blocks: Tensor) -> list[Tensor]:
    return [blocks[..., :16]]


def _byte_scales(blocks: Tensor) -> list[Tensor]:
    return [torch.cat([blocks[..., 192:208:2], blocks[..., 193:208:2]], 3) ^ 128, blocks[..., 208:]]


_LAYOUTS: dict[str, tuple[int, Callable[[Tensor], list[Tensor]]]] = {
    "Q4_0": (4, _half_scales),
    "Q4_1": (4, _half_scales_and_offsets),
    "Q5_0": (5, _half_scales),
    "Q5_1": (5, _half_scales_and_offsets),
    "Q8_0": (8, _half_scales),
    "Q4_K": (4, _six_bit_scales),
    "Q5_K": (5, _six_bit_scales),
    "Q6_K": (6, _byte_scales),
}
