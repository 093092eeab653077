"""Launches `csrc/gated_residual.cu`, which explains the sizes."""

import torch
from torch import Tensor

from tandem.kernels.ops.gated_residual.interface import GatedResidualOps
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix
from tandem.kernels.runtime.launch import Kernel, Launcher

_FEW_TOKENS = 32


class CudaGatedResidual(GatedResidualOps):
    launch: Launcher

    def add_and_norm_streams(
        self, streams: Tensor, output: Tensor | None, projected: Tensor | None, norm: Tensor | None, epsilon: float
    ) -> Tensor:
        hidden_size = streams.shape[1] // NUM_STREAMS
        warps = min(8, -(-hidden_size // 128))
        out = streams if norm is None else torch.empty_like(streams, dtype=torch.float16)
        self.launch(
            Kernel("gated_residual.cu", f"add_and_norm_streams<{hidden_size}, {warps}>", warps, 4 * warps),
            (len(streams), NUM_STREAMS, 1),
            *(streams, output, projected, norm, out, 0 if projected is None else projected.shape[1], float(epsilon)),
        )
        return out

    def mix_streams(self, normed: Tensor, projected: Tensor, up: CudaMatrix, rank: int) -> Tensor:
        (part,), tokens, hidden_size = up.parts, len(normed), normed.shape[1] // NUM_STREAMS
        # With many tokens, wider blocks compute the bottleneck's activation fewer times.
        tiles, group = (1, 8) if tokens <= _FEW_TOKENS else (4 if rank <= 320 else 2, 32)
        across, groups = -(-hidden_size // (16 * tiles)), -(-tokens // group)
        down = groups if tokens <= _FEW_TOKENS else min(groups, max(1, 2 * self.launch.num_sms // across))
        shared_bytes = group * (2 * (rank + -rank % 64 + 32) + 4 * NUM_STREAMS * (16 * tiles + 4))
        function = f"mix_streams<{part.layout}, {rank}, {tiles}, {group}>"
        out = normed.new_empty(tokens, hidden_size)
        self.launch(
            Kernel("gated_residual.cu", function, NUM_STREAMS * tiles, shared_bytes),
            (across, down, 1),
            *(normed, projected, part.data, out, tokens, hidden_size, projected.shape[1]),
        )
        return out
