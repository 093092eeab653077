"""Top-k and the block convolution on CUDA: emulated, and on the GPU where there is one."""

import pytest
import torch

from support.kernels.cuda_kernels import DEVICES, launcher
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.ops.block_conv.check import check_block_conv
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.sampling.check import check_top_k
from tandem.kernels.runtime.launch import compile_for


@pytest.fixture(params=DEVICES)
def kernels(request):
    return CudaKernels(launcher(request.param))


@pytest.mark.parametrize(("count", "size"), [(1, 5), (5, 5), (128, 700), (256, 40_000), (300, 700), (16, 270_000)])
def test_top_k_matches_torch(kernels, count, size):
    Check(check_top_k, (count, size)).run(kernels)


def test_ties_go_to_the_first_and_an_overflowing_list_loses_no_token(kernels):
    """In the last row twelve threads hold the 3,000 highest, so the candidates bound nothing and the list overflows."""
    logits = torch.zeros(4, 256_000)
    logits[1], logits[2] = -torch.inf, torch.nan
    logits[1, 90_000] = 1
    logits[3].view(-1, 1024)[:, :12] = 1 + torch.arange(3000.0).view(-1, 12)
    _, tokens = kernels.top_k(logits.to(kernels.device), 16)
    assert tokens.tolist() == logits.sort(descending=True, stable=True).indices[:, :16].tolist()


@pytest.mark.parametrize("taps", [2, 6])
def test_the_convolution_matches_the_reference(kernels, taps):
    Check(check_block_conv, (taps,)).run(kernels)


def test_the_kernels_compile_for_users_gpus():
    emulator = launcher("emulated")
    for check in (check_top_k, check_block_conv):
        Check(check).run(CudaKernels(emulator))
    sources = {k.file: source for k, source in emulator.sources.items() if k.file in ("top_k.cu", "block_conv.cu")}
    cubins = [compile_for(source, gpu) for source in sources.values() for gpu in ((8, 6), (8, 9), (12, 0))]
    assert [cubin[:4] for cubin in cubins] == [b"\x7fELF"] * 6
