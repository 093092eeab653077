"""Hopper's bulk copies, which the emulator cannot run, against the copies that other cards make."""

import pytest
import torch

from support.tiny import random_blocks
from tandem.kernels.blocks import Blocks
from tandem.kernels.cuda.backend import CudaKernels
from tandem.kernels.cuda.launch import Launcher, compile_for
from tandem.kernels.cuda.matmul import Matrix
from tandem.kernels.formats import FORMATS


def blocks(name, rows, columns):
    return Blocks(FORMATS[name], torch.from_numpy(random_blocks(name, rows, columns, spread=columns**-0.5)))


class HopperCompiler(Launcher):
    capability, processors = (9, 0), 132

    def _load(self, kernel, signature):
        self.compiled = kernel.function, compile_for(kernel.source(signature), self.capability)
        return lambda grid, arguments: None


def test_the_bulk_ring_compiles():
    launcher = HopperCompiler(torch.device("cpu"))
    Matrix.stacked(launcher, [blocks("Q4_K", 16, 256), blocks("Q6_K", 16, 256)]).fused_product(torch.zeros(9, 256))
    function, cubin = launcher.compiled
    assert "BulkRing" in function and cubin.startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 30])
def test_both_rings_give_the_same_bits(tokens, monkeypatch):
    kernels = CudaKernels(Launcher(torch.device("cuda", 0)))
    parts, x = [blocks("Q4_K", 3000, 12288), blocks("Q6_K", 1000, 12288)], torch.randn(tokens, 12288).half().cuda()
    usual = kernels.linear(x, kernels.matrix(parts), True)
    monkeypatch.setattr(Matrix, "_ring", "LaneRing")
    assert kernels.linear(x, kernels.matrix(parts), True).equal(usual)
