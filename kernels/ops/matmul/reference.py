"""The matmuls in plain torch. Each call dequantises its weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.activation.reference import activate
from tandem.kernels.ops.matmul.interface import MatmulOps
from tandem.kernels.quant.tensor import QuantTensor

Parts = tuple[QuantTensor, ...]


class _Gated(tuple[QuantTensor, ...]):
    activation: Activation


class ReferenceMatmul(MatmulOps[Parts]):
    def matrix(self, parts: Sequence[QuantTensor]) -> Parts:
        return tuple(part.in_memory() for part in parts)

    def gated_matrix(self, gate: QuantTensor, up: QuantTensor, activation: Activation = SILU) -> Parts:
        both = _Gated(self.matrix((gate, up)))
        both.activation = activation
        return both

    def packed(self, matrix: Parts) -> Tensor:
        (part,) = matrix
        return part.data

    def matrix_from_packed(self, packed: Tensor, like: QuantTensor) -> Parts:
        return (QuantTensor(like.format, packed, like.scale),)

    def embed(self, table: Parts, tokens: Tensor, first: int) -> Tensor:
        (part,) = table
        rows = tokens.long() - first
        held = (rows >= 0) & (rows < part.rows)
        return QuantTensor(part.format, part.data[rows * held], part.scale).dequantise() * held[:, None]

    def linear(self, x: Tensor, weight: Parts, invariant: bool) -> Tensor:
        dense = torch.cat([part.dequantise() for part in weight])
        if invariant:  # BLAS picks its summation order by shape and alignment.
            return torch.stack([dense @ row.clone() for row in x])
        return x @ dense.T

    def gated_linear(self, x: Tensor, weight: Parts, invariant: bool) -> Tensor:
        activation = weight.activation if isinstance(weight, _Gated) else SILU
        rows = (row.chunk(2) for row in self.linear(x, weight, invariant))
        return torch.stack([activate(gate, up, activation) for gate, up in rows])
