"""Opens the CUDA backend. On the first start with a kind of GPU, it also checks and tunes the kernels."""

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
        gpu = torch.cuda.get_device_name(device)
        raise RuntimeError(f"{gpu} is too old: the kernels need compute capability 8.0 (Ampere) or later")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    return CudaKernels(launch)


def check_once(kernels: Kernels, checks: Iterable[Check]) -> None:
    """Run the checks that have not yet passed with this GPU, driver and code."""
    gpu, setting = torch.cuda.get_device_name(kernels.device), _setting(kernels.device)

    @functools.cache
    def announce() -> None:
        log.warning("First start on %s: compiling the kernels and checking them against the reference.", gpu)

    def run(check: Check) -> bytes:
        announce()
        check.run(kernels)
        return b"passed"

    for check in checks:
        cached("checked", f"{check.function.__name__}{check.arguments}{setting}", functools.partial(run, check))


def tune_once(kernels: Kernels[CudaMatrix], prefill_tokens: int) -> None:
    """Tune the matrices that `kernels` has made since the last call. None of them may be in a CUDA graph yet."""
    assert isinstance(kernels, CudaKernels)
    device, matrices, moe_layers = kernels.device, list(kernels.untuned_matrices), kernels.untuned_experts
    kernels.untuned_matrices, kernels.untuned_experts = WeakSet(), []
    attention_layers, kernels.untuned_attention = kernels.untuned_attention, []
    seconds = tuning_seconds()
    if (matrices or moe_layers) and seconds:
        # Processes that share a GPU would disturb each other's timings.
        with kernels.launch.current(), locked(f"gpu-{torch.cuda.get_device_properties(device).uuid}"):
            # cuBLAS keeps its workspace for good. It allocates it here, so that it does not pin a trial's memory.
            torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)
            tuner = Tuner(kernels.launch, _setting(device), seconds, GpuTimer)
            kernels.attention_choices |= tuner.tune(matrices, prefill_tokens, moe_layers, attention_layers)
            torch.cuda.empty_cache()


def _setting(device: torch.device) -> str:
    """Return a hash of the GPU's kind, the driver and the code, which keys the cached results."""
    gpu = torch.cuda.get_device_properties(device)
    python_sources = [path.read_text() for path in sorted(SOURCES.rglob("*.py"))]
    versions = torch.__version__, driver.cuDriverGetVersion(), nvrtc.nvrtcVersion()
    setting = repr((gpu.name, gpu.multi_processor_count, versions, source_files(), python_sources))
    return hashlib.sha256(setting.encode()).hexdigest()
