"""Calls `csrc/norm.h`. `copy_scaled` runs the reference."""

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

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = residual.shape
        out = torch.empty_like(residual)
        self._library.add_rms_norm(
            self._pool,
            address_of(residual, float32, rows, width),
            address_of(delta, float32, rows, width),
            address_of(weight, float32, width),
            rows,
            width,
            epsilon,
            out.data_ptr(),
        )
        return out

    def post_norm_add(
        self, residual: Tensor, terms: Sequence[Tensor], closing: PostNormWeights, weights: Tensor, epsilon: float
    ) -> Tensor:
        (rows, width), stack = residual.shape, weights.shape[:-1]
        if len(terms) != (1 if closing.output_norms is None else 2):
            raise ValueError(f"Two terms go with their norms, and one without; these are {len(terms)}.")
        described = CPostNormWeights(
            address_of(closing.norm, float32, width),
            address_of(closing.output_norms, float32, 2, width),
            address_of(closing.scale, float32, 1),
        )
        out = torch.empty(*stack, rows, width, dtype=float32)
        self._library.post_norm_add(
            self._pool,
            *(address_of(each, float32, rows, width) for each in (residual, terms[0], terms[-1])),
            byref(described),
            address_of(weights, float32, *stack, width),
            *(stack.numel(), rows, width, epsilon, out.data_ptr()),
        )
        return out
