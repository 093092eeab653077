"""Binds a process to its planned device, and holds it to its planned memory."""

import logging
import os
import resource
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pynvml
import torch

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.kernels.ops.check import Check
from tandem.placement.schema.plan import Device

log = logging.getLogger(__name__)


def bind_device(device: Device, threads: int) -> torch.device:
    """Call it from each thread that computes: the current GPU and the thread count belong to a thread."""
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    if device.kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} cannot use {device.name}: install a CUDA build of torch")
    bound = torch.device("cuda", _ordinal(device.uuid)) if device.uuid else torch.device(device.name)
    torch.cuda.set_device(bound)
    return bound


def kernels_for(device: torch.device, threads: int) -> Kernels[Any]:
    if device.type == "cuda":
        from tandem.kernels.backends.cuda_startup import open_kernels

        return open_kernels(device)
    if os.environ.get("TANDEM_KERNELS") == "reference":
        return ReferenceKernels()
    from tandem.kernels.backends.cpu import CpuKernels
    from tandem.kernels.runtime.cpu_build import NoCompiler

    try:
        return CpuKernels(threads)
    except NoCompiler as error:
        log.warning("Falling back on very slow CPU kernels. %s", error)
        return ReferenceKernels()


def check_kernels(kernels: Kernels[Any], checks: Iterable[Check]) -> None:
    if kernels.device.type == "cuda":
        from tandem.kernels.backends.cuda_startup import check_once

        check_once(kernels, checks)


def tune_kernels(kernels: Kernels[Any], prefill_tokens: int) -> None:
    """For the matrices loaded since the last call, before any graph is captured with them."""
    if kernels.device.type == "cuda":
        from tandem.kernels.backends.cuda_startup import tune_once

        tune_once(kernels, prefill_tokens)


def take_memory(device: torch.device, count: int) -> None:
    """Add one piece to torch's pool. Later tensors are cut from it, with no rounding between them."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.empty(count, dtype=torch.uint8, device=device)


def fill_pool(device: torch.device, total_bytes: int) -> None:
    """Grow torch's pool to this size, so that another program cannot take what a long prompt will need."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        held = []  # A piece may come from a gap in the pool, and must not be found there again.
        while (missing := total_bytes - torch.cuda.memory_reserved(device)) > 0:
            held.append(torch.empty(missing, dtype=torch.uint8, device=device))


def memory_in_use(device: torch.device | None) -> dict[str, int]:
    """Empty where it is not known."""
    if device is None:
        return {}
    if device.type == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pages = Path("/proc/self/statm")
        used = int(pages.read_text().split()[1]) * resource.getpagesize() if pages.exists() else peak
        return {"used_bytes": used, "peak_bytes": max(used, peak)}
    given_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    counted = _driver_count(device)
    return {"used_bytes": counted, "peak_bytes": counted + given_back} if counted else {}


def _uuid(ordinal: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(ordinal).uuid}"


def _ordinal(uuid: str) -> int:
    for ordinal in range(torch.cuda.device_count()):
        if _uuid(ordinal) == uuid:
            return ordinal
    raise RuntimeError(f"the planned card {uuid} is not visible to this process; check CUDA_VISIBLE_DEVICES")


def _driver_count(device: torch.device) -> int | None:
    """None where NVML cannot tell, as in a container with process ids of its own."""
    try:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(_uuid(device.index))
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    except pynvml.NVMLError:
        return None
    return next((each.usedGpuMemory for each in processes if each.pid == os.getpid()), None)
