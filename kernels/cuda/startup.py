"""Holds the GPU kernels back until they are known to be right on this kind of card, and tunes them for it."""

import functools
import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path

import torch
from cuda.bindings import driver, nvrtc

from tandem.kernels.cache import cached, locked, tuning_seconds
from tandem.kernels.check import Check
from tandem.kernels.cuda.backend import CudaKernels
from tandem.kernels.cuda.launch import OLDEST_CAPABILITY, Launcher, source_files
from tandem.kernels.cuda.matmul import Matrix
from tandem.kernels.cuda.timing import Stopwatch
from tandem.kernels.cuda.tuning import Tuner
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
    card, setting = torch.cuda.get_device_name(kernels.device), _setting(kernels.device)

    @functools.cache
    def announce() -> None:
        log.warning("First start on %s: compiling the kernels and checking them against the reference.", card)

    def run(check: Check) -> bytes:
        announce()
        check.run(kernels)
        return b"passed"

    for check in checks:
        cached("checked", f"{check.function.__name__}{check.arguments}{setting}", functools.partial(run, check))


def tune_once(kernels: Kernels[Matrix], prefill_tokens: int) -> None:
    """Every matrix made on this card since the last call. Call it before any of them is in a CUDA graph."""
    assert isinstance(kernels, CudaKernels)
    device, mixtures, kernels.untuned_mixtures = kernels.device, kernels.untuned_mixtures, []
    matrices = [each for each in Matrix.untuned if each.launch.device == device]
    seconds = tuning_seconds()
    if (matrices or mixtures) and seconds:
        launch = (matrices[0] if matrices else mixtures[0][0].gate).launch
        # Processes that share a card would disturb each other's timings.
        with launch.current(), locked(f"card-{torch.cuda.get_device_properties(device).uuid}"):
            # cuBLAS keeps its workspace, which must not be cut from the memory of a trial.
            torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)
            Tuner(launch, _setting(device), seconds, Stopwatch).tune(matrices, prefill_tokens, mixtures)
            torch.cuda.empty_cache()
    Matrix.untuned -= [each for each in Matrix.untuned if each.launch.device == device]


def _setting(device: torch.device) -> str:
    """The card, the driver and the code."""
    card = torch.cuda.get_device_properties(device)
    launchers = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    versions = torch.__version__, driver.cuDriverGetVersion(), nvrtc.nvrtcVersion()
    setting = repr((card.name, card.multi_processor_count, versions, source_files(), launchers))
    return hashlib.sha256(setting.encode()).hexdigest()
