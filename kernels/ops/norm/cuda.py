"""Launches `csrc/norm.cu`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.ops.norm.interface import NormOps, PostNormWeights
from tandem.kernels.runtime.launch import Kernel, Launcher

_COPY_SCALED = Kernel("norm.cu", "copy_scaled<128>", warps=4)


class CudaNorm(NormOps):
    _launch: Launcher

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = residual.shape
        warps = min(8, -(-width // 128))
        out = torch.empty_like(residual, dtype=torch.float16)
        kernel = Kernel("norm.cu", f"add_rms_norm<{width}, {warps}>", warps, 4 * warps)
        self._launch(kernel, (rows, 1, 1), residual, delta, weight, out, float(epsilon))
        return out

    def post_norm_add(
        self, residual: Tensor, terms: Sequence[Tensor], closing: PostNormWeights, weights: Tensor, epsilon: float
    ) -> Tensor:
        (rows, width), stack = residual.shape, weights.shape[:-1]
        warps = min(8, -(-width // 128))
        out = residual.new_empty(*stack, rows, width, dtype=torch.float16)
        function = f"post_norm_add<{width}, {warps}, {len(terms)}, {stack.numel()}>"
        self._launch(
            Kernel("norm.cu", function, warps, 4 * 4 * warps),
            (rows, 1, 1),
            *(residual, terms[0], terms[-1], closing.output_norms, closing.norm, closing.scale),
            *(weights, out, float(epsilon)),
        )
        return out

    def copy_scaled(self, residual: Tensor, scale: float, into: Tensor) -> None:
        """A kernel of torch's would keep those on either side of it from overlapping."""
        rows, width = residual.shape
        self._launch(
            _COPY_SCALED, (rows, -(-width // (4 * 128)), 1), residual, into, width, into.stride(0), float(scale)
        )
