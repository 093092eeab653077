"""Sums beyond half precision saturate in every GPU matmul, whichever kernel the number of tokens selects."""

import pytest
import torch

from support.kernels.cuda_kernels import DEVICES, launcher
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.ops.activation.interface import SILU, TANH_GELU
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor

LARGEST = 65504


@pytest.fixture(params=DEVICES)
def kernels(request):
    return CudaKernels(launcher(request.param))


def rows_that_sum_to(sums, name="F16"):
    """Return 16 rows of 256 columns, whose products with inputs of 1 repeat `sums`."""
    values = (torch.tensor(sums) / 256).repeat(16 // len(sums))[:, None].repeat(1, 256)
    if name == "F16":
        return QuantTensor(FORMATS[name], values.half().view(torch.uint8))
    scales = values[:, :8, None].half().view(torch.uint8)
    return QuantTensor(FORMATS[name], torch.cat([scales, torch.ones(16, 8, 32, dtype=torch.uint8)], 2).flatten(1))


@pytest.mark.parametrize(
    ("tokens", "up_type", "activation"),
    [(70, "F16", SILU), (70, "F16", TANH_GELU), pytest.param(2, "Q8_0", SILU, marks=pytest.mark.slow)],
    ids=["prefill", "gelu", "two types in decode"],
)
def test_a_gate_beyond_half_precision_gives_no_nan(kernels, tokens, up_type, activation):
    gates, ups = [2.0**17, -(2.0**17), 2.0**17, 0.0], [2.0, 2.0, 0.0, 2.0**17]
    matrix = kernels.gated_matrix(rows_that_sum_to(gates), rows_that_sum_to(ups, up_type), activation)
    out = kernels.gated_linear(torch.ones(tokens, 256, device=kernels.device).half(), matrix, False)
    assert out.tolist() == [[LARGEST, 0, 0, 0] * 4] * tokens


def test_a_grouped_matmul_saturates_in_prefill(kernels):
    matrix = kernels.grouped_matrix(rows_that_sum_to([2.0**17, -(2.0**17), 3.0, 0.0]), 1)
    out = kernels.grouped_linear(torch.ones(1, 70, 256, device=kernels.device).half(), matrix, False)
    assert out.tolist() == [[LARGEST, -LARGEST, 3, 0] * 4] * 70
