"""The delta rule with a sigmoid as its output gate."""

import pytest

from support.kernels.cuda_kernels import DEVICES, emulated, launcher
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.delta_rule.check import check_sigmoid_delta_rule


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_the_kernels_match_the_reference(device):
    makers = dict(cpu=lambda: CpuKernels(1), emulated=emulated, gpu=lambda: CudaKernels(launcher(device)))
    Check(check_sigmoid_delta_rule, (32,)).run(makers[device]())
