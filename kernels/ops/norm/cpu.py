"""Calls `csrc/norm.h`. The scaled copies run the reference."""

from collections.abc import Sequence
from ctypes import byref

import torch
from torch import Tensor, float32

from tandem.kernels.ops.norm.interface import PostNormWeights
from tandem.kernels.ops.norm.reference import ReferenceNorm
from tandem.kernels.runtime.cpu_library import CpuLibrary, address_of, c_struct

CPostNormWeights = c_struct(p="norm output_norms scale")


class CpuNorm(ReferenceNorm, CpuLibrary):
    signatures = "add_rms_norm ppppiifp>, post_norm_add ppppppiiifp>"

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float, bias: Tensor | None = None
    ) -> Tensor:
        if bias is not None:
            residual += bias
        tokens, hidden_size = residual.shape
        out = torch.empty_like(residual)
        inputs = (address_of(each, float32, tokens, hidden_size) for each in (residual, delta))
        norm = address_of(weight, float32, hidden_size)
        self._library.add_rms_norm(self._pool, *inputs, norm, tokens, hidden_size, epsilon, out.data_ptr())
        return out

    def post_norm_add(
        self, residual: Tensor, outputs: Sequence[Tensor], post_norm: PostNormWeights, weights: Tensor, epsilon: float
    ) -> Tensor:
        (tokens, hidden_size), stack = residual.shape, weights.shape[:-1]
        if len(outputs) != (1 if post_norm.output_norms is None else 2):
            raise ValueError(f"Expected two outputs with `output_norms` or one without, not {len(outputs)}.")
        described = CPostNormWeights(
            address_of(post_norm.norm, float32, hidden_size),
            address_of(post_norm.output_norms, float32, 2, hidden_size),
            address_of(post_norm.scale, float32, 1),
        )
        out = torch.empty(*stack, tokens, hidden_size, dtype=float32)
        inputs = (address_of(each, float32, tokens, hidden_size) for each in (residual, outputs[0], outputs[-1]))
        norms, sizes = address_of(weights, float32, *stack, hidden_size), (stack.numel(), tokens, hidden_size)
        self._library.post_norm_add(self._pool, *inputs, byref(described), norms, *sizes, epsilon, out.data_ptr())
        return out
