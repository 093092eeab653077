"""The interface of the matmuls with quantised weights."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.base import Ops
from tandem.kernels.quant.tensor import QuantTensor

BLOCK_TOKENS = 256  # The int8 matmul pads its tokens to a multiple of this.
MAX_ROUTER_ROWS = 1024  # A matrix with at most this many rows could be an MoE router.

Matrix = TypeVar("Matrix")


class MatmulOps(Ops, Generic[Matrix]):
    """`Matrix` is the backend's own form of a weight."""

    int8_prefill = False  # If set, a GPU rounds both operands of a long prefill's matmuls to 8 bits.

    @abstractmethod
    def matrix(self, parts: Sequence[QuantTensor]) -> Matrix:
        """Stack the rows of `parts`, which may be lazy and may differ in format. The weights stay quantised."""

    @abstractmethod
    def gated_matrix(self, gate: QuantTensor, up: QuantTensor, activation: Activation = SILU) -> Matrix:
        """Return the weight of `gated_linear`. The activation must be SILU or TANH_GELU."""

    @abstractmethod
    def packed(self, matrix: Matrix) -> Tensor:
        """Return the device bytes of a one-part matrix."""

    @abstractmethod
    def matrix_from_packed(self, packed: Tensor, like: QuantTensor) -> Matrix:
        """Wrap the result of `packed` without a copy. Only the format, shape and scale of `like` are read."""

    @abstractmethod
    def embed(self, table: Matrix, tokens: Tensor, first: int) -> Tensor:
        """Return row `token - first` of a one-part matrix for each token, in float32. A missing row gives zeros."""

    def register_embedding(self, table: Matrix) -> Matrix:
        """Return the matrix for `embed_runs`. No matmul will read it."""
        return table

    def embed_runs(self, table: Matrix, tokens: Tensor, first: int, run: int) -> Tensor:
        """Embed as `embed` does, in a table that has `run` consecutive rows for each token. They are concatenated."""
        rows = tokens[:, None] * run + torch.arange(run, dtype=tokens.dtype)
        return self.embed(table, rows.flatten(), first * run).view(len(tokens), -1)

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, invariant: bool) -> Tensor:
        """Return x @ weight.T in float32. If `invariant`, a token's bits must not depend on the other tokens."""

    def linear_in_blocks(self, x: Tensor, weight: Matrix, tokens: int) -> Iterator[Tensor]:
        """Return the bits of a prefill's `linear` in blocks of `tokens` rows, which is a multiple of BLOCK_TOKENS.

        A backend may compute each block only when it is taken, so that the caller can send the one before meanwhile.
        """
        return iter(self.linear(x, weight, False).split(tokens))

    @abstractmethod
    def gated_linear(self, x: Tensor, weight: Matrix, invariant: bool) -> Tensor:
        """Return activation(x @ gate.T, x @ up.T) in the activation type."""

    def grouped_matrix(self, weight: QuantTensor, groups: int) -> Any:
        """Return the weight of `grouped_linear`: `groups` stacked matrices, each with a multiple of 32 rows."""
        weight = weight.in_memory()
        return [self.matrix([replace(weight, data=rows)]) for rows in weight.data.chunk(groups)]

    def grouped_linear(self, x: Tensor, weight: Any, invariant: bool) -> Tensor:
        """Multiply each group of x [groups, tokens, width] by its own matrix, and concatenate the results' columns.

        The result has the activation type.
        """
        return torch.cat([self.linear(own, each, invariant) for own, each in zip(x, weight, strict=True)], 1)
