"""Gives out the GPU kernels once they are known to be right on this kind of card."""

import logging
from collections.abc import Collection
from pathlib import Path

import torch
from cuda.bindings import driver, nvrtc

from tandem.kernels.cache import cached
from tandem.kernels.check import check_kernels
from tandem.kernels.cuda.backend import CudaKernels
from tandem.kernels.cuda.launch import OLDEST_CAPABILITY, Launcher, source_files

log = logging.getLogger(__name__)


def checked_kernels(device: torch.device, types: Collection[str]) -> CudaKernels:
    """`types` are the weight types that will be used."""
    card, launch = torch.cuda.get_device_name(device), Launcher(device)
    if launch.capability < OLDEST_CAPABILITY:
        raise RuntimeError(f"{card} is too old: the kernels need compute capability 8.0 (Ampere) or later")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    kernels = CudaKernels(launch)

    def check() -> bytes:
        log.warning("First start on %s: compiling the kernels and checking them against the reference.", card)
        check_kernels(kernels, sorted(types))
        return b"passed"

    launchers = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    versions = torch.__version__, driver.cuDriverGetVersion(), nvrtc.nvrtcVersion()
    cached("checked", repr((card, sorted(types), versions, source_files(), launchers)), check)
    return kernels
