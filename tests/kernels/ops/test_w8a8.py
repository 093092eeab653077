"""The int8 prefill matmul: emulated on the CPU, and on the GPU where there is one."""

import pytest
from torch.nn.functional import gelu, silu

from support.kernels.cuda_kernels import DEVICES, error, inputs, launcher, stack, weights
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.matmul import w8a8
from tandem.kernels.ops.matmul.check import check_int8_matmul
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.runtime.launch import Launcher

# A Gaussian row whose peak of about 3.3 deviations maps to 127 is off by 0.75%, and a matmul rounds two of them.
ROUNDING = 0.014


@pytest.fixture(params=DEVICES)
def launch(request):
    return launcher(request.param)


def row_errors(ours, expected):
    return (ours.cpu().float() - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize(("columns", "rows"), [(512, dict(Q4_K=250, Q6_K=22)), (352, dict(Q8_0=19, F16=45))])
def test_a_stack_of_types_matches_the_gguf_packages_values(launch, columns, rows):
    matrix, dense = stack(launch, columns, **rows)
    x = inputs(131, columns)
    ours, expected = w8a8.linear(x.to(launch.device), matrix).cpu(), x.float() @ dense.T
    assert error(ours, expected) < ROUNDING
    assert max(row_errors(ours, expected).max(), row_errors(ours.T, expected.T).max()) < 1.5 * ROUNDING


@pytest.mark.parametrize(("up_type", "activation"), [("Q4_K", silu), ("Q6_K", lambda x: gelu(x, approximate="tanh"))])
def test_the_gated_activation_matches_torch(launch, up_type, activation):
    (gate, gate_values), (up, up_values) = weights("Q4_K", 136, 256), weights(up_type, 136, 256, seed=1)
    x, matrix = inputs(20, 256), CudaMatrix.gated(launch, gate, up, gelu=activation is not silu)
    expected = activation(x.float() @ gate_values.T) * (x.float() @ up_values.T)
    assert error(w8a8.linear(x.to(launch.device), matrix, gated=True), expected) < 1.6 * ROUNDING


def test_outliers_constant_rows_and_zeros_stay_finite_and_accurate(launch):
    matrix, dense = stack(launch, 512, Q4_K=250, Q6_K=22)
    x = inputs(5, 512)
    x[0, 7], x[1, 300], x[2], x[3], x[4] = 10_000, -65_504, 3, x[3] / 1000, 0
    ours = w8a8.linear(x.to(launch.device), matrix).cpu()
    assert row_errors(ours[:4], x[:4].float() @ dense.T).max() < 1.5 * ROUNDING
    assert not ours[4].any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_type_is_read(name):
    matrix, dense = stack(launcher("gpu"), 4608, **{name: 300})
    x, kernels = inputs(600, 4608), CudaKernels(matrix.launch)
    kernels.int8_prefill = True
    Check(check_int8_matmul, (name,)).run(kernels)
    assert error(w8a8.linear(x.cuda(), matrix), x.float() @ dense.T) < 1.2 * ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [257, 3000])
def test_hoppers_kernel_gives_the_portable_kernels_bits(tokens, monkeypatch):
    launch = launcher("gpu")
    if not launch.is_hopper:
        pytest.skip("needs an H100 or H200")
    gate, up = (weights("Q4_K", 4104, 1280, seed)[0] for seed in range(2))
    x, plain, gated = (
        inputs(tokens, 1280).cuda(),
        CudaMatrix.stacked(launch, [gate]),
        CudaMatrix.gated(launch, gate, up),
    )
    hopper = w8a8.linear(x, plain), w8a8.linear(x, gated, gated=True)
    monkeypatch.setattr(Launcher, "is_hopper", False)
    assert w8a8.linear(x, plain).equal(hopper[0]) and w8a8.linear(x, gated, gated=True).equal(hopper[1])
