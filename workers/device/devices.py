"""The functions that bind a process to its planned device, set up its kernels and manage its memory."""

import bisect
import logging
import os
import platform
import resource
from collections.abc import Iterable, Mapping
from typing import Any

import psutil
import pynvml
import torch

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.kernels.ops.check import Check
from tandem.kernels.stopwatch import timed
from tandem.placement.memory.accounting import round_up
from tandem.placement.schema.plan import Device

log = logging.getLogger(__name__)

_MIN_BLOCK_BYTES = 512 << 20
_IDLE_BYTES = 16 << 20  # Smaller free blocks are left to small tensors.


@timed("context")
def bind_device(device: Device, threads: int) -> torch.device:
    """Select the device. Every computing thread must call this, because these torch settings are per thread."""
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    if device.kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        remedy = "install a CUDA build of torch"
        if torch.version.cuda:
            remedy = f"the driver is missing or too old for CUDA {torch.version.cuda}; `tandem doctor` has the remedy"
        raise RuntimeError(f"torch {torch.__version__} cannot use {device.name}: {remedy}")
    bound = torch.device("cuda", _ordinal(device.uuid)) if device.uuid else torch.device(device.name)
    torch.cuda.set_device(bound)
    torch.cuda.synchronize(bound)  # This creates the CUDA context.
    return bound


def is_wsl() -> bool:
    """Return whether this is Windows' Subsystem for Linux, whose GPUs are managed by Windows' driver."""
    return "microsoft" in platform.release().lower()


def kernels_for(device: torch.device, threads: int) -> Kernels[Any]:
    """Return the kernel backend for a device."""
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
        log.warning("The CPU worker falls back on very slow kernels. %s", error)
        return ReferenceKernels()


@timed("checks")
def check_kernels(kernels: Kernels[Any], checks: Iterable[Check]) -> None:
    """Compare a GPU's kernels with the reference before they are used."""
    if kernels.device.type == "cuda":
        from tandem.kernels.backends.cuda_startup import check_once

        check_once(kernels, checks)


@timed("tuning")
def tune_kernels(kernels: Kernels[Any], prefill_tokens: int) -> None:
    """Tune for the matrices loaded since the last call. This must precede the capture of any graph that uses them."""
    if kernels.device.type == "cuda":
        from tandem.kernels.backends.cuda_startup import tune_once

        tune_once(kernels, prefill_tokens)


@timed("allocation")
def take_memory(device: torch.device, count: int) -> None:
    """Add one block of `count` bytes to torch's caching allocator, so that later tensors are packed tightly in it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        _allocate(device, count)


@timed("allocation")
def fill_pools(total_bytes: Mapping[torch.device, int]) -> None:
    """Grow torch's pools to these sizes, so that another program cannot take what a long prompt will need."""
    gpus = [device for device in total_bytes if device.type == "cuda"]
    if gpus:
        torch.cuda.empty_cache()  # This acts on every GPU, so it must precede all the filling.
    held = []  # A block may come from a gap in the pool, so it is held to keep the next one out of that gap.
    for gpu in gpus:
        while (missing := total_bytes[gpu] - torch.cuda.memory_reserved(gpu)) > 0:
            held += _allocate(gpu, missing)


def take_idle_memory(device: torch.device, left_bytes: int) -> list[torch.Tensor]:
    """Allocate the large blocks that are free in torch's caching allocator, but leave `left_bytes` in one piece.

    Each request fits a free block, so none reaches the driver. That holds only under the allocator's default settings.
    """
    if any(os.environ.get(name) for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")):
        return []
    stream = torch.cuda.current_stream(device).cuda_stream
    sizes = sorted(
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if (segment["device"], segment["stream"], segment["segment_pool_id"]) == (device.index, stream, (0, 0))
        for block in segment["blocks"]
        if block["state"] == "inactive"
    )
    left_bytes = round_up(left_bytes, _IDLE_BYTES)  # The allocator would round it otherwise.
    if (shared := bisect.bisect_left(sizes, left_bytes)) == len(sizes):
        return []
    sizes[shared] -= left_bytes
    requests = (size for size in (left_bytes, *sizes) if size >= _IDLE_BYTES)
    return [torch.empty(size, dtype=torch.uint8, device=device) for size in requests][1:]


def memory_in_use(device: torch.device | None) -> dict[str, int]:
    """Return this process's current and peak memory use, or nothing if that is unknown."""
    if device is None:
        return {}
    if device.type == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        used = psutil.Process().memory_info().rss
        return {"used_bytes": used, "peak_bytes": max(used, peak)}
    released = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    used = _nvml_used_bytes(device)
    return {"used_bytes": used, "peak_bytes": used + released} if used else {}


def _allocate(device: torch.device, count: int) -> list[torch.Tensor]:
    """Allocate `count` bytes in one block, or else in several. WSL2 can refuse a large block although it is free."""
    try:
        return [torch.empty(count, dtype=torch.uint8, device=device)]
    except torch.OutOfMemoryError:
        if count < 2 * _MIN_BLOCK_BYTES:
            raise
    return _allocate(device, count // 2) + _allocate(device, count - count // 2)


def _uuid(ordinal: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(ordinal).uuid}"


def _ordinal(uuid: str) -> int:
    for ordinal in range(torch.cuda.device_count()):
        if _uuid(ordinal) == uuid:
            return ordinal
    raise RuntimeError(f"the planned GPU {uuid} is not visible to this process; check CUDA_VISIBLE_DEVICES")


def _nvml_used_bytes(device: torch.device) -> int | None:
    """Return this process's GPU memory, or None if NVML cannot tell, as in a container with its own process ids."""
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(_uuid(device.index))
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError:
        return None
    return next((each.usedGpuMemory for each in processes if each.pid == os.getpid()), None)
