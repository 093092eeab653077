"""Weights that one process of a plan reads from another."""

import pytest
import torch

from support.kernels.emulator import EmulatedKernels
from support.models.tiny import dequantised, random_blocks
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor
from tandem.workers.weights.lending import LendingError, LendingProbe, open_handles


@pytest.mark.parametrize("make", [lambda: CpuKernels(1), EmulatedKernels], ids=["cpu", "cuda, emulated"])
def test_a_matrix_over_borrowed_bytes_keeps_its_scale(make):
    kernels, data = make(), random_blocks("NVFP4", 24, 1088)
    packed = kernels.packed(kernels.matrix([QuantTensor(FORMATS["NVFP4"], torch.from_numpy(data), 0.25)]))
    borrowed = kernels.matrix_from_packed(
        packed, QuantTensor(FORMATS["NVFP4"], torch.from_numpy(data).to("meta"), 0.25)
    )
    assert kernels.packed(borrowed).data_ptr() == packed.data_ptr()
    rows = kernels.embed(borrowed, torch.arange(24, dtype=torch.int32), 0)
    torch.testing.assert_close(rows, torch.from_numpy(dequantised("NVFP4", data)) / 4, rtol=2e-3, atol=1e-4)


def test_the_probe_finds_memory_that_cannot_be_opened_or_is_zeroed_on_either_side():
    probe = LendingProbe(torch.device("cpu"))
    LendingProbe.check_borrowed(probe.handles)
    probe.check_intact()
    with pytest.raises(LendingError, match="No such file"):
        LendingProbe.check_borrowed({"probe": (open, ("/proc/0/fd/0",))})
    open_handles(probe.handles)["probe"][-1] = 0
    with pytest.raises(LendingError, match="the borrower read wrong bytes"):
        LendingProbe.check_borrowed(probe.handles)
    with pytest.raises(LendingError, match="changed the lender's bytes"):
        probe.check_intact()
