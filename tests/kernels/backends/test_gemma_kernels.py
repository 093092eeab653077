"""The operations and sizes that only Gemma uses, on the CPU, on the emulator and on a GPU."""

import pytest
import torch

from support.kernels.cuda_kernels import error, launcher, weights
from support.kernels.emulator import EmulatedKernels
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.ops.activation.interface import TANH_GELU
from tandem.kernels.ops.attention.check import check_attention, check_query_rope
from tandem.kernels.ops.attention.interface import CAUSAL, AttentionMask
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.matmul.check import check_gated_matmul
from tandem.kernels.ops.matmul.config import MatmulConfig
from tandem.kernels.ops.norm.check import check_post_norm
from tandem.kernels.runtime.launch import compile_for

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def emulated():
    return EmulatedKernels()


@pytest.fixture(scope="module", params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request, emulated):
    if request.param == "gpu":
        return CudaKernels(launcher("gpu"))
    return emulated if request.param == "emulated" else CpuKernels(2)


@pytest.mark.parametrize(
    "arguments",
    [
        (512, False, "f16", CAUSAL, "normed keys", 1, 40),
        pytest.param((512, False, "f16", CAUSAL, "normed keys", 8, 200), marks=slow),
        pytest.param((512, False, "q8_0", CAUSAL, "normed keys"), marks=slow),
        pytest.param((512, False, "q4_0", AttentionMask(100), "normed"), marks=slow),
        pytest.param((256, False, "q8_0", AttentionMask(1024), "normed", 2), marks=slow),
    ],
    ids=str,
)
def test_attention_with_large_heads_and_normed_values_matches_the_reference(kernels, arguments):
    Check(check_attention, arguments).run(kernels)


def test_queries_may_be_rotated_without_keys(kernels):
    Check(check_query_rope, (512, "f16", "normed keys")).run(kernels)


@pytest.mark.parametrize("width", [2816, pytest.param(96, marks=slow), pytest.param(5376, marks=slow)])
def test_the_norms_after_a_sublayer_match_the_reference(kernels, width):
    Check(check_post_norm, (width,)).run(kernels)


@pytest.mark.parametrize("types", [("F16", "F16"), pytest.param(("F16", "BF16"), marks=slow)], ids=str)
def test_a_gated_matmul_may_use_gelu(kernels, types):
    Check(check_gated_matmul, (types, TANH_GELU)).run(kernels)


@slow
@pytest.mark.parametrize("kind", ["split", "staged"])
def test_every_kind_of_config_gives_torchs_gelu(emulated, kind):
    (gate, gate_values), (up, up_values) = weights("Q4_K", 24, 512), weights("Q4_K", 24, 512, seed=1)
    x = torch.randn(11, 512, generator=torch.Generator().manual_seed(0)).half()
    expected = torch.nn.functional.gelu(x.float() @ gate_values.T, approximate="tanh") * (x.float() @ up_values.T)
    matmul = emulated.gated_matrix(gate, up, TANH_GELU).matmul(MatmulConfig(kind, "LaneRing", 2, 1, 2, 2, 2))
    assert error(matmul(emulated.launch, x), expected) < 3e-3


@slow
def test_the_kernels_compile_for_users_gpus():
    """The emulator has held each kernel to 99 KB of shared memory."""
    kernels = EmulatedKernels()
    for cache_type in ("f16", "q8_0", "q4_0"):
        check_attention(kernels, 512, False, cache_type, CAUSAL, "normed keys", start=70)
    check_post_norm(kernels, 2816), check_gated_matmul(kernels, ("F16", "F16"), TANH_GELU)
    for source in kernels.launch.sources.values():
        assert all(compile_for(source, gpu).startswith(b"\x7fELF") for gpu in [(8, 6), (9, 0), (12, 0)])
