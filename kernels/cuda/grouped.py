"""Launches `src/grouped.cu`; or, for a long prefill, cuBLAS."""

import functools

import torch
from torch import Tensor

from tandem.kernels.cuda.launch import Kernel
from tandem.kernels.cuda.matmul import FUSED_PREFILL_TOKENS, Matrix
from tandem.kernels.cuda.tilings import Tiling


def grouped_linear(x: Tensor, weight: Matrix, invariant: bool) -> Tensor:
    (groups, tokens, columns), (part,) = x.shape, weight.parts
    out, group_rows = x.new_empty(tokens, weight.rows), weight.rows // groups
    if invariant or tokens <= FUSED_PREFILL_TOKENS:
        tiling = weight.usual_tiling(tokens)
        grid = -(-tokens // (8 * tiling.octets)), group_rows // (16 * tiling.tiles), groups
        weight.launch(
            _grouped(weight.product(tiling).kernel, tiling), grid, x, out, part.data, tokens, columns, group_rows
        )
    else:
        dense = weight.expand().view(groups, group_rows, columns)
        out.view(tokens, groups, group_rows).copy_(torch.bmm(x, dense.mT).transpose(0, 1))
    return out


@functools.cache
def _grouped(kernel: Kernel, tiling: Tiling) -> Kernel:
    shape_and_format = kernel.function.partition("<")[2]
    function = f"grouped_matmul<{tiling.warps}, {tiling.octets}, {shape_and_format}"
    return kernel._replace(file="grouped.cu", function=function)
