"""Launches `src/streams.cu`, which explains the sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.cuda.launch import Kernel, Launcher
from tandem.kernels.interface import STREAMS, Mixing

_SLICE, _SLICE_ROWS, _RECORD = 128, 8, 32


def write_streams(
    launch: Launcher, streams: Tensor, terms: Sequence[Tensor], shares: Tensor | None, projection: Tensor | None = None
) -> Tensor:
    """Returns the records of the projection."""
    rows, width, weights = len(streams), streams.shape[1] // STREAMS, 0 if projection is None else len(projection)
    slices = -(-width // _SLICE)
    records = streams.new_empty(rows if weights else 0, slices, _RECORD)
    launch(
        Kernel("streams.cu", f"write_streams<{width}, {weights}>", _SLICE_ROWS, 4 * _SLICE_ROWS * STREAMS * _SLICE),
        (-(-rows // _SLICE_ROWS), slices, 1),
        *(streams, *(*terms, None, None)[:2], shares, projection, records, rows),
    )
    return records


def read_streams(
    launch: Launcher, streams: Tensor, terms: Sequence[Tensor], shares: Tensor | None, mixing: Mixing, norm: Tensor
) -> tuple[Tensor, Tensor]:
    records = write_streams(launch, streams, terms, shares, mixing.projection)
    rows, width, weights = len(streams), len(norm), len(mixing.projection)
    out, shares = streams.new_empty(rows, width, dtype=torch.float16), streams.new_empty(rows, 1 + STREAMS, STREAMS)
    warps = min(16, -(-width // 128))
    launch(
        Kernel("streams.cu", f"read_streams<{width}, {weights}, {warps}>", warps, 4 * warps),
        (rows, 1 + (weights > STREAMS), 1),
        *(streams, records, mixing.scales, mixing.biases, norm, out, shares),
        *(mixing.rounds, float(mixing.floor), float(mixing.epsilon)),
    )
    return out, shares
