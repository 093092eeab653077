"""Holds the GPU kernels back until they are known to be right on this kind of card."""

import functools
import logging
from collections.abc import Iterable
from pathlib import Path

import torch
from cuda.bindings import driver, nvrtc

from tandem.kernels.cache import cached
from tandem.kernels.check import Check
from tandem.kernels.cuda.backend import CudaKernels
from tandem.kernels.cuda.launch import OLDEST_CAPABILITY, Launcher, source_files
from tandem.kernels.interface import Kernels

log = logging.getLogger(__name__)


def open_kernels(device: torch.device) -> CudaKernels:
    launch = Launcher(device)
    if launch.capability < OLDEST_CAPABILITY:
        card = torch.cuda.get_device_name(device)
        raise RuntimeError(f"{card} is too old: the kernels need compute capability 8.0 (Ampere) or later")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    return CudaKernels(launch)


def check_once(kernels: Kernels, checks: Iterable[Check]) -> None:
    """Run those that have not yet passed with this card, driver and code."""
    card = torch.cuda.get_device_name(kernels.device)
    launchers = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    setting = repr((card, torch.__version__, driver.cuDriverGetVersion(), nvrtc.nvrtcVersion()))
    setting += repr((source_files(), launchers))

    @functools.cache
    def announce() -> None:
        log.warning("First start on %s: compiling the kernels and checking them against the reference.", card)

    def run(check: Check) -> bytes:
        announce()
        check.run(kernels)
        return b"passed"

    for check in checks:
        cached("checked", f"{check.function.__name__}{check.arguments}{setting}", functools.partial(run, check))
