"""Holds the GPU kernels back until they are known to be right on this kind of card, and tunes them for it."""

import functools
import hashlib
import logging
from collections.abc import Iterable
from weakref import WeakSet

import torch
from cuda.bindings import driver, nvrtc

from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.backends.interface import Kernels
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix
from tandem.kernels.runtime.cache import cached, locked, tuning_seconds
from tandem.kernels.runtime.launch import MIN_CAPABILITY, SOURCES, Launcher, source_files
from tandem.kernels.runtime.timing import GpuTimer
from tandem.kernels.tuning.tuner import Tuner

log = logging.getLogger(__name__)


def open_kernels(device: torch.device) -> CudaKernels:
    launch = Launcher(device)
    if launch.capability < MIN_CAPABILITY:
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


def tune_once(kernels: Kernels[CudaMatrix], prefill_tokens: int) -> None:
    """Tune the matrices that `kernels` has made since the last call. None of them may be in a CUDA graph yet."""
    assert isinstance(kernels, CudaKernels)
    device, matrices, mixtures = kernels.device, list(kernels.untuned_matrices), kernels.untuned_experts
    kernels.untuned_matrices, kernels.untuned_experts = WeakSet(), []
    seconds = tuning_seconds()
    if (matrices or mixtures) and seconds:
        launch = (matrices[0] if matrices else mixtures[0][0].gate).launch
        # Processes that share a card would disturb each other's timings.
        with launch.current(), locked(f"card-{torch.cuda.get_device_properties(device).uuid}"):
            # cuBLAS keeps its workspace, which must not be cut from the memory of a trial.
            torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)
            Tuner(launch, _setting(device), seconds, GpuTimer).tune(matrices, prefill_tokens, mixtures)
            torch.cuda.empty_cache()


def _setting(device: torch.device) -> str:
    """The card, the driver and the code."""
    card = torch.cuda.get_device_properties(device)
    launchers = [path.read_text() for path in sorted(SOURCES.rglob("*.py"))]
    versions = torch.__version__, driver.cuDriverGetVersion(), nvrtc.nvrtcVersion()
    setting = repr((card.name, card.multi_processor_count, versions, source_files(), launchers))
    return hashlib.sha256(setting.encode()).hexdigest()
