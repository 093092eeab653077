"""Launches `csrc/hyper_connection.cu`, which explains the sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS, HyperConnectionOps, HyperConnectionWeights
from tandem.kernels.runtime.launch import Kernel, Launcher

_SLICE, _SLICE_ROWS, _RECORD = 128, 8, 32


class CudaHyperConnection(HyperConnectionOps):
    _launch: Launcher

    def hc_pre(
        self,
        streams: Tensor,
        terms: Sequence[Tensor],
        shares: Tensor | None,
        mixing: HyperConnectionWeights,
        norm: Tensor,
    ) -> tuple[Tensor, Tensor]:
        records = _post_and_project(self._launch, streams, terms, shares, mixing.projection)
        rows, width, weights = len(streams), len(norm), len(mixing.projection)
        out, shares = (
            streams.new_empty(rows, width, dtype=torch.float16),
            streams.new_empty(rows, 1 + NUM_STREAMS, NUM_STREAMS),
        )
        warps = min(16, -(-width // 128))
        self._launch(
            Kernel("hyper_connection.cu", f"hc_pre<{width}, {weights}, {warps}>", warps, 4 * warps),
            (rows, 1 + (weights > NUM_STREAMS), 1),
            *(streams, records, mixing.scales, mixing.biases, norm, out, shares),
            *(mixing.rounds, float(mixing.floor), float(mixing.epsilon)),
        )
        return out, shares

    def hc_post(self, streams: Tensor, terms: Sequence[Tensor], shares: Tensor) -> None:
        _post_and_project(self._launch, streams, terms, shares)


def _post_and_project(
    launch: Launcher, streams: Tensor, terms: Sequence[Tensor], shares: Tensor | None, projection: Tensor | None = None
) -> Tensor:
    """Returns the records of the projection."""
    rows, width, weights = len(streams), streams.shape[1] // NUM_STREAMS, 0 if projection is None else len(projection)
    slices = -(-width // _SLICE)
    records = streams.new_empty(rows if weights else 0, slices, _RECORD)
    launch(
        Kernel(
            "hyper_connection.cu", f"hc_post<{width}, {weights}>", _SLICE_ROWS, 4 * _SLICE_ROWS * NUM_STREAMS * _SLICE
        ),
        (-(-rows // _SLICE_ROWS), slices, 1),
        *(streams, *(*terms, None, None)[:2], shares, projection, records, rows),
    )
    return records
