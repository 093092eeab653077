"""Calls `csrc/matmul.h`."""

import ctypes
from collections.abc import Sequence
from ctypes import byref
from dataclasses import dataclass, replace

import torch
from torch import Tensor, float32, int32

from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.matmul.interface import MatmulOps
from tandem.kernels.quant.streaming import pieces
from tandem.kernels.quant.tensor import QuantTensor
from tandem.kernels.runtime.cpu_library import CpuLibrary, address_of, c_struct

CPart = c_struct(p="format data", i="rows columns row_bytes", f="scale")


@dataclass(frozen=True)
class CpuMatrix:
    """A stack of parts, each with its bytes reordered into the tiles of `formats.h`."""

    parts: ctypes.Array[ctypes.Structure]
    data: tuple[Tensor, ...]  # `parts` points into these tensors.
    rows: int
    columns: int
    activation: Activation = SILU  # Only a gated matrix uses this.


class CpuMatmul(MatmulOps[CpuMatrix], CpuLibrary):
    signatures = "find_format s>p, pack ppp>, embed ppiip>, linear ppipip>, gated_linear pppifffp>"

    def matrix(self, parts: Sequence[QuantTensor]) -> CpuMatrix:
        widths = {part.columns for part in parts}
        if len(widths) != 1:
            raise ValueError(f"A matrix needs parts of one width, not {sorted(widths)}.")
        data = tuple(torch.empty(part.data.shape, dtype=torch.uint8) for part in parts)
        packed = (CPart * len(parts))(*map(self._pack, parts, data))
        return CpuMatrix(packed, data, sum(part.rows for part in parts), widths.pop())

    def gated_matrix(self, gate: QuantTensor, up: QuantTensor, activation: Activation = SILU) -> CpuMatrix:
        return replace(self.matrix([gate, up]), activation=activation)

    def packed(self, matrix: CpuMatrix) -> Tensor:
        (data,) = matrix.data
        return data

    def matrix_from_packed(self, packed: Tensor, like: QuantTensor) -> CpuMatrix:
        return CpuMatrix((CPart * 1)(self._describe(like, packed)), (packed,), like.rows, like.columns)

    def embed(self, table: CpuMatrix, tokens: Tensor, first: int) -> Tensor:
        (part,) = table.parts
        tokens = tokens.to(int32).contiguous()
        rows = tokens.shape[0]
        out = torch.empty(rows, table.columns, dtype=float32)
        self._library.embed(byref(part), address_of(tokens, int32, rows), rows, first, out.data_ptr())
        return out

    def linear(self, x: Tensor, weight: CpuMatrix, invariant: bool) -> Tensor:
        tokens = x.shape[0]
        out = torch.empty(tokens, weight.rows, dtype=float32)
        inputs = address_of(x, float32, tokens, weight.columns)
        self._library.linear(self._pool, weight.parts, len(weight.parts), inputs, tokens, out.data_ptr())
        return out

    def gated_linear(self, x: Tensor, weight: CpuMatrix, invariant: bool) -> Tensor:
        gate, up = weight.data
        tokens, width = x.shape[0], gate.shape[0]
        if up.shape[0] != width:
            raise ValueError(f"The gate has {width} rows, but up has {up.shape[0]}.")
        out = torch.empty(tokens, width, dtype=float32)
        inputs = address_of(x, float32, tokens, weight.columns)
        self._library.gated_linear(self._pool, weight.parts, inputs, tokens, *weight.activation, out.data_ptr())
        return out

    def _pack(self, part: QuantTensor, into: Tensor) -> ctypes.Structure:
        packed = self._describe(part, into)
        for top, raw in pieces(part):
            piece = self._describe(QuantTensor(part.format, raw), into[top : top + len(raw)])
            self._library.pack(self._pool, byref(piece), address_of(raw, torch.uint8, *raw.shape))
        return packed

    def _describe(self, part: QuantTensor, packed: Tensor) -> ctypes.Structure:
        kind = self._library.find_format(part.format.name.encode())
        if kind is None:
            raise ValueError(f"The CPU kernels have no type {part.format.name}.")
        row_bytes = part.format.row_bytes(part.columns)
        address = address_of(packed, torch.uint8, part.rows, row_bytes)
        return CPart(kind, address, part.rows, part.columns, row_bytes, part.scale)
