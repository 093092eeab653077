"""Launches `csrc/norm.cu`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.ops.norm.interface import NormOps, PostNormWeights
from tandem.kernels.runtime.launch import Kernel, Launcher

_COPY_SCALED = Kernel("norm.cu", "copy_scaled<128>", warps=4)


class CudaNorm(NormOps):
    launch: Launcher

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float, bias: Tensor | None = None
    ) -> Tensor:
        tokens, hidden_size = residual.shape
        warps = min(8, -(-hidden_size // 128))
        out = torch.empty_like(residual, dtype=torch.float16)
        name, biases = ("add_rms_norm", ()) if bias is None else ("add_bias_rms_norm", (bias,))
        kernel = Kernel("norm.cu", f"{name}<{hidden_size}, {warps}>", warps, 4 * warps)
        self.launch(kernel, (tokens, 1, 1), residual, delta, weight, out, float(epsilon), *biases)
        return out

    def post_norm_add(
        self, residual: Tensor, outputs: Sequence[Tensor], post_norm: PostNormWeights, weights: Tensor, epsilon: float
    ) -> Tensor:
        (tokens, hidden_size), stack = residual.shape, weights.shape[:-1]
        warps = min(8, -(-hidden_size // 128))
        out = residual.new_empty(*stack, tokens, hidden_size, dtype=torch.float16)
        function = f"post_norm_add<{hidden_size}, {warps}, {len(outputs)}, {stack.numel()}>"
        self.launch(
            Kernel("norm.cu", function, warps, 4 * 4 * warps),
            (tokens, 1, 1),
            *(residual, outputs[0], outputs[-1], post_norm.output_norms, post_norm.norm, post_norm.scale),
            *(weights, out, float(epsilon)),
        )
        return out

    def post_norm_add_scaled(
        self, residual: Tensor, outputs: Sequence[Tensor], post_norm: PostNormWeights, scale: float, epsilon: float
    ) -> Tensor:
        tokens, hidden_size = residual.shape
        warps, out = min(8, -(-hidden_size // 128)), torch.empty_like(residual, dtype=torch.float16)
        self.launch(
            Kernel("norm.cu", f"post_norm_add_scaled<{hidden_size}, {warps}, {len(outputs)}>", warps, 4 * 4 * warps),
            (tokens, 1, 1),
            *(residual, outputs[0], outputs[-1], post_norm.output_norms, post_norm.norm, post_norm.scale),
            *(out, float(epsilon), float(scale)),
        )
        return out

    def copy_scaled(self, residual: Tensor, scale: float, into: Tensor) -> None:
        """A torch kernel here would keep the kernels before and after it from overlapping."""
        tokens, hidden_size = residual.shape
        grid = tokens, -(-hidden_size // (4 * 128)), 1
        self.launch(_COPY_SCALED, grid, residual, into, hidden_size, into.stride(0), float(scale))
