"""Brings a file's blocks onto a GPU, in the layouts of `src/formats.cuh`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.blocks import Blocks
from tandem.kernels.cuda.layouts import LAYOUTS, Tiles
from tandem.kernels.formats import CUDA_TILE_ROWS, Format

_WEIGHTS_AT_A_TIME = 1 << 23


@dataclass(frozen=True)
class Packed:
    layout: str  # its name in formats.cuh
    data: Tensor  # uint8 [tiles, pieces, bytes a piece]
    rows: int
    columns: int


def layout_of(form: Format) -> str:
    return form.name if form.name in LAYOUTS else "F16"


def pack(blocks: Blocks, device: torch.device) -> Packed:
    return _pack(blocks, _row_scales(blocks), device)


def pack_stacked(parts: Sequence[Blocks], device: torch.device) -> list[Packed]:
    """Neighbours of one type become one part."""
    packed = []
    for form, neighbours in itertools.groupby(parts, lambda part: part.format):
        run = list(neighbours)
        data = torch.cat([part.data for part in run]) if len(run) > 1 else run[0].data
        packed.append(_pack(Blocks(form, data), torch.cat([_row_scales(part) for part in run]), device))
    return packed


def pack_interleaved(first: Blocks, second: Blocks, run: int, device: torch.device) -> Packed:
    """`run` rows of each in turn. They have one type and shape."""

    def in_turn(*tensors: Tensor) -> Tensor:
        return torch.stack([each.unflatten(0, (-1, run)) for each in tensors], 1).flatten(0, 2)

    scales = in_turn(_row_scales(first), _row_scales(second))
    return _pack(Blocks(first.format, in_turn(first.data, second.data)), scales, device)


def _row_scales(blocks: Blocks) -> Tensor:
    return torch.full((blocks.rows,), blocks.scale, dtype=torch.float32)


def _pack(blocks: Blocks, row_scales: Tensor, device: torch.device) -> Packed:
    form = blocks.format
    _, piece_columns, bits = form.storage("cuda")
    layout = layout_of(form)
    tiles, pieces = -(-blocks.rows // CUDA_TILE_ROWS), -(-blocks.columns // piece_columns)
    data = torch.empty(tiles, pieces, int(CUDA_TILE_ROWS * piece_columns * bits / 8), dtype=torch.uint8, device=device)
    step = max(1, _WEIGHTS_AT_A_TIME // (CUDA_TILE_ROWS * pieces * piece_columns))
    rows = step * CUDA_TILE_ROWS
    for into, raw, scales in zip(data.split(step), blocks.data.split(rows), row_scales.split(rows), strict=True):
        padded = data.new_zeros(len(into) * CUDA_TILE_ROWS, form.row_bytes(pieces * piece_columns))
        padded[: len(raw), : raw.shape[1]] = raw.to(device)
        scales = torch.nn.functional.pad(scales, (0, len(padded) - len(raw)))
        planes = LAYOUTS[layout](Tiles(Blocks(form, padded), pieces, scales))
        torch.cat([plane.reshape(len(into), pieces, -1) for plane in planes], 2, out=into)
    return Packed(layout, data, blocks.rows, blocks.columns)
