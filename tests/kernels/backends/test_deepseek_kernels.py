"""DeepSeek-V4's CUDA kernels: emulated on the CPU, and on the GPU where there is one."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.kernels.cuda_kernels import DEVICES, Recorder, emulated, launcher
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.kernels.batch import PAGE_TOKENS, to_device
from tandem.kernels.ops.activation.interface import SILU
from tandem.kernels.ops.check import Check, KernelError, make_batch
from tandem.kernels.ops.hyper_connection.check import check_hyper_connection
from tandem.kernels.ops.latent.check import LatentSizes, check_latent
from tandem.kernels.ops.latent.interface import Compressor, LatentParams, LatentState
from tandem.kernels.ops.matmul.check import check_grouped_matmul
from tandem.kernels.ops.moe.check import check_scored_routing
from tandem.kernels.runtime.launch import compile_for

SMALL = [
    Check(check_latent, (LatentSizes(40, 64, 4, 24, 32),)),
    Check(check_latent, (LatentSizes(40, 64, 128),)),
    Check(check_latent, (LatentSizes(40, 64, causal=False),)),
    Check(check_hyper_connection, (288,)),
    Check(check_scored_routing),
    Check(check_grouped_matmul, ("Q8_0", 384)),
]
FLASH = [
    Check(check_latent, (LatentSizes(1024, 512, 4, 64, 128),)),
    Check(check_latent, (LatentSizes(1024, 512, 128),)),
    Check(check_latent, (LatentSizes(1024, 512),)),
    Check(check_hyper_connection, (4096,)),
    Check(check_scored_routing, (256, 6)),
    Check(check_grouped_matmul, ("Q8_0", 4096)),
]


def kernels_on(device):
    return emulated() if device == "emulated" else CudaKernels(launcher(device))


def name_of(value):
    return f"{value.function.__name__}{value.arguments}" if isinstance(value, Check) else None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("check", SMALL, ids=name_of)
def test_awkward_sizes_match_the_reference(check, device):
    check.run(kernels_on(device))


@pytest.mark.parametrize("device", [pytest.param("emulated", marks=pytest.mark.slow), DEVICES[1]])
@pytest.mark.parametrize("check", FLASH, ids=name_of)
def test_the_real_models_sizes_match_the_reference(check, device):
    check.run(kernels_on(device))


@pytest.mark.parametrize("device", DEVICES)
def test_selection_is_exact_among_ties_and_when_tokens_are_scored_a_few_at_a_time(device, monkeypatch):
    """Small integers need no rounding. One token's scores are all zero, and another's are all at most zero."""
    kernels, pages, heads, size = kernels_on(device), 140, 24, 32
    monkeypatch.setattr("tandem.kernels.ops.latent.cuda.INDEX_SCORE_BYTES", 2 * pages * PAGE_TOKENS)
    torch.manual_seed(0)
    batch = make_batch([(0, pages * PAGE_TOKENS - 4, 4), (0, 2050, 1)], torch.randperm(pages)[None].int(), True)
    queries, weights = torch.randint(-1, 2, (6, 64 + heads * size)).float(), torch.randint(-2, 3, (6, heads)).float()
    weights[0], weights[1], index = 0, -weights[1].abs(), torch.randint(-1, 2, (pages, 16, size)).half()
    unused, compressor = torch.zeros(64), Compressor(torch.zeros(4, 1), torch.zeros(1))
    latent = LatentParams(
        unused, unused, torch.zeros(1), torch.zeros(1), 1, 1, 1.0, (compressor,) * 2, heads, index_topk=511
    )

    def select(on):
        state = LatentState(unused, unused, (unused, index.to(on.device)))
        inputs = (
            queries.to(on.device),
            weights.to(on.device),
            to_device(latent, on.device),
            state,
            to_device(batch, on.device),
        )
        return on.index_top_k(*inputs)[:5].tolist()

    assert select(kernels) == select(ReferenceKernels())


@pytest.mark.parametrize(
    "capability",
    [(12, 0), *(pytest.param(each, marks=pytest.mark.slow) for each in [(8, 6), (8, 9), (9, 0)])],
    ids=str,
)
def test_the_real_models_kernels_compile_for_users_gpus(capability, monkeypatch):
    for module in ("latent", "hyper_connection", "moe", "matmul"):  # Nothing runs, so there is nothing to compare.
        for name in ("require_close", "require_invariant", "_check_selection"):
            monkeypatch.setattr(f"tandem.kernels.ops.{module}.check.{name}", lambda *_: None, raising=False)
    recorder = Recorder(capability)
    kernels = CudaKernels(recorder)
    for check in FLASH:
        with contextlib.suppress(KernelError):
            check.run(kernels)
    kernels.act_and_mul(torch.zeros(1, 4096), SILU)
    assert len(recorder.sources) > 15
    with ThreadPoolExecutor(2) as pool:
        cubins = pool.map(compile_for, recorder.sources.values(), [capability] * len(recorder.sources))
        assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
