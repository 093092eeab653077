"""Launches `csrc/hyper_connection.cu`, which explains the sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS, HyperConnectionOps, HyperConnectionWeights
from tandem.kernels.runtime.launch import Kernel, Launcher

_SLICE, _SLICE_TOKENS, _RECORD = 128, 8, 32
_SHARED_BYTES = 4 * _SLICE_TOKENS * NUM_STREAMS * _SLICE


class CudaHyperConnection(HyperConnectionOps):
    launch: Launcher

    def hc_pre(
        self, streams: Tensor, outputs: Sequence[Tensor], mixes: Tensor | None, hc: HyperConnectionWeights, norm: Tensor
    ) -> tuple[Tensor, Tensor]:
        records = _post_and_project(self.launch, streams, outputs, mixes, hc.projection)
        tokens, hidden_size, weights = len(streams), len(norm), len(hc.projection)
        out = streams.new_empty(tokens, hidden_size, dtype=torch.float16)
        mixes = streams.new_empty(tokens, 1 + NUM_STREAMS, NUM_STREAMS)
        warps = min(16, -(-hidden_size // 128))
        self.launch(
            Kernel("hyper_connection.cu", f"hc_pre<{hidden_size}, {weights}, {warps}>", warps, 4 * warps),
            (tokens, 1 + (weights > NUM_STREAMS), 1),
            *(streams, records, hc.scales, hc.biases, norm, out, mixes),
            *(hc.sinkhorn_iters, float(hc.hc_epsilon), float(hc.epsilon)),
        )
        return out, mixes

    def hc_post(self, streams: Tensor, outputs: Sequence[Tensor], mixes: Tensor) -> None:
        _post_and_project(self.launch, streams, outputs, mixes)


def _post_and_project(
    launch: Launcher, streams: Tensor, outputs: Sequence[Tensor], mixes: Tensor | None, projection: Tensor | None = None
) -> Tensor:
    """Return the partial sums of the projection, as one record for each slice of columns."""
    tokens, hidden_size = len(streams), streams.shape[1] // NUM_STREAMS
    weights, slices = 0 if projection is None else len(projection), -(-hidden_size // _SLICE)
    records = streams.new_empty(tokens if weights else 0, slices, _RECORD)
    launch(
        Kernel("hyper_connection.cu", f"hc_post<{hidden_size}, {weights}>", _SLICE_TOKENS, _SHARED_BYTES),
        (-(-tokens // _SLICE_TOKENS), slices, 1),
        *(streams, *(*outputs, None, None)[:2], mixes, projection, records, tokens),
    )
    return records
