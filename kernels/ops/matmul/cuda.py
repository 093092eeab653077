"""Chooses a GPU matmul: a fused kernel for few tokens, and the int8 kernel or cuBLAS for many."""

import functools
from collections.abc import Iterator, Sequence
from weakref import WeakSet

import torch
from torch import Tensor

from tandem.kernels.ops.activation.interface import SILU, TANH_GELU, Activation
from tandem.kernels.ops.matmul import w8a8
from tandem.kernels.ops.matmul.config import MatmulConfig
from tandem.kernels.ops.matmul.cuda_matrix import FUSED_PREFILL_TOKENS, GATE_RUN, CudaMatrix
from tandem.kernels.ops.matmul.interface import MatmulOps
from tandem.kernels.quant.cuda_packing import Packed, layout_of
from tandem.kernels.quant.tensor import QuantTensor
from tandem.kernels.runtime.launch import Kernel, Launcher

_HALF_MAX = torch.finfo(torch.float16).max
_ACTIVATE = {gelu: Kernel("activation.cu", f"act_and_mul_half<128, {int(gelu)}>", warps=4) for gelu in (False, True)}


class CudaMatmul(MatmulOps[CudaMatrix]):
    def __init__(self, launch: Launcher) -> None:
        self.launch = launch
        # The tuner gets these next. The set is weak so that the matrices of a finished check drop out.
        self.untuned_matrices: WeakSet[CudaMatrix] = WeakSet()

    def matrix(self, parts: Sequence[QuantTensor]) -> CudaMatrix:
        return self._tuned_later(CudaMatrix.stacked(self.launch, parts))

    def gated_matrix(self, gate: QuantTensor, up: QuantTensor, activation: Activation = SILU) -> CudaMatrix:
        if activation not in (SILU, TANH_GELU):
            raise ValueError(f"the GPU kernels have no gated matmul with {activation}")
        return self._tuned_later(CudaMatrix.gated(self.launch, gate, up, gelu=activation == TANH_GELU))

    def grouped_matrix(self, weight: QuantTensor, groups: int) -> CudaMatrix:
        return CudaMatrix.stacked(self.launch, [weight])

    def packed(self, matrix: CudaMatrix) -> Tensor:
        (part,) = matrix.parts
        return part.data

    def matrix_from_packed(self, packed: Tensor, like: QuantTensor) -> CudaMatrix:
        part = Packed(layout_of(like.format), packed, like.rows, like.columns)
        return self._tuned_later(CudaMatrix(self.launch, [part]))

    def embed(self, table: CudaMatrix, tokens: Tensor, first: int) -> Tensor:
        (part,) = table.parts
        out = torch.empty(len(tokens), table.columns, device=tokens.device)
        kernel = Kernel("dequantise.cu", f"embed<{part.layout}, 16>", 16)
        self.launch(kernel, (len(tokens), 1, 1), part.data, tokens, out, first, table.rows, table.columns)
        return out

    def register_embedding(self, table: CudaMatrix) -> CudaMatrix:
        self.untuned_matrices.discard(table)
        return table

    def embed_runs(self, table: CudaMatrix, tokens: Tensor, first: int, run: int) -> Tensor:
        (part,) = table.parts
        out = torch.empty(len(tokens), run * table.columns, device=tokens.device)
        kernel = Kernel("dequantise.cu", f"embed_runs<{part.layout}, 8>", 8)
        self.launch(kernel, (len(tokens), 1, 1), part.data, tokens, out, first, table.rows // run, table.columns, run)
        return out

    def linear(self, x: Tensor, weight: CudaMatrix, invariant: bool) -> Tensor:
        if invariant or weight.fuses(len(x)):
            return weight.fused_matmul(x, invariant)
        if self.int8_prefill and w8a8.suits(weight, len(x)):
            return w8a8.linear(x, weight)
        return self._dense_matmul(x, weight.dequantise())

    def linear_in_blocks(self, x: Tensor, weight: CudaMatrix, tokens: int) -> Iterator[Tensor]:
        is_plain = isinstance(weight, CudaMatrix)  # A matrix in activation order is not.
        if is_plain and self.int8_prefill and not weight.fuses(len(x)) and w8a8.suits(weight, len(x)):
            return w8a8.linear_in_blocks(x, weight, tokens)
        return super().linear_in_blocks(x, weight, tokens)

    def gated_linear(self, x: Tensor, weight: CudaMatrix, invariant: bool) -> Tensor:
        if invariant or weight.fuses(len(x)):
            both = weight.fused_matmul(x, invariant)
            if weight.interleaved:
                return both
        elif self.int8_prefill and w8a8.suits(weight, len(x)):
            return w8a8.linear(x, weight, gated=True)
        else:
            both = x @ weight.dequantise().T
        width = weight.rows // 2
        out = x.new_empty(len(x), width)
        run = GATE_RUN if weight.interleaved else width
        self.launch(_ACTIVATE[weight.gelu], (len(x), -(-width // (8 * 128)), 1), both.half(), out, width, run)
        return out

    def grouped_linear(self, x: Tensor, weight: CudaMatrix, invariant: bool) -> Tensor:
        (groups, tokens, columns), (part,) = x.shape, weight.parts
        out, group_rows = x.new_empty(tokens, weight.rows), weight.rows // groups
        if invariant or tokens <= FUSED_PREFILL_TOKENS:
            config = weight.default_config(tokens)
            grid = -(-tokens // (8 * config.token_tiles)), group_rows // (16 * config.tiles), groups
            kernel = _grouped(weight.matmul(config).kernel, config)
            self.launch(kernel, grid, x, out, part.data, tokens, columns, group_rows)
        else:
            dense = weight.dequantise().view(groups, group_rows, columns)
            by_token = torch.bmm(x, dense.mT).transpose(0, 1)  # cuBLAS overflows to infinity, where decode saturates.
            torch.clamp(by_token, -_HALF_MAX, _HALF_MAX, out=out.view(tokens, groups, group_rows))
        return out

    def _dense_matmul(self, x: Tensor, dense: Tensor) -> Tensor:
        return torch.mm(x, dense.T, out_dtype=torch.float32)

    def _tuned_later(self, matrix: CudaMatrix) -> CudaMatrix:
        self.untuned_matrices.add(matrix)
        return matrix


@functools.cache
def _grouped(kernel: Kernel, config: MatmulConfig) -> Kernel:
    shape_and_format = kernel.function.partition("<")[2]
    function = f"grouped_matmul<{config.warps}, {config.token_tiles}, {shape_and_format}"
    return kernel._replace(file="matmul_grouped.cu", function=function)
