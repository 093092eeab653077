"""Lists the GPUs that this process can see, with their free memory and bandwidth. It creates no CUDA context.

CUDA numbers GPUs by CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER, and NVML ignores both, so only UUIDs match the two.
"""

import ctypes
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil
import pynvml

from tandem.placement.hardware.host_memory import available_host_bytes
from tandem.placement.schema.devices import DEFAULT_BANDWIDTH, Bandwidth, pcie_rate
from tandem.placement.schema.options import DevicesUnavailable

_CUDA_ERROR_STUB_LIBRARY = 34
_CUDA_ERROR_NO_DEVICE = 100


@dataclass(frozen=True)
class GpuInfo:
    ordinal: int  # It is the N of cuda:N.
    uuid: str
    free_bytes: int
    peers: frozenset[int] = frozenset()  # The GPU can address the memory of the GPUs with these ordinals.
    total_bytes: int = 0
    bandwidth: Bandwidth = DEFAULT_BANDWIDTH
    model: str | None = None  # It is a name such as "NVIDIA GeForce RTX 3090".
    drives_display: bool = False


def have_peer_access(gpus: Collection[GpuInfo]) -> bool:
    """Return False if there are several GPUs and none can address another's memory."""
    return len(gpus) == 1 or any(other.ordinal in gpu.peers for gpu in gpus for other in gpus)


def survey_gpus() -> list[GpuInfo]:
    """Return the GPUs by ordinal. There are none without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    status = driver.cuInit(0)
    if status in (_CUDA_ERROR_NO_DEVICE, _CUDA_ERROR_STUB_LIBRARY):
        return []
    _check(driver, "cuInit", status)
    devices = [_query(driver, "cuDeviceGet", ordinal) for ordinal in range(_query(driver, "cuDeviceGetCount"))]
    uuids = [_uuid(driver, device) for device in devices]
    peers = [
        frozenset(
            ordinal
            for ordinal, other in enumerate(devices)
            if other != device and _query(driver, "cuDeviceCanAccessPeer", device, other)
        )
        for device in devices
    ]
    return [
        GpuInfo(ordinal, uuids[ordinal], free, peers[ordinal], total, bandwidth, model, display)
        for ordinal, (free, total, bandwidth, model, display) in enumerate(_read_nvml(uuids))
    ]


def with_free_memory(gpus: list[GpuInfo]) -> list[GpuInfo]:
    """Return surveyed GPUs with the memory that is free now. This does not open the CUDA driver."""
    readings = _read_nvml([gpu.uuid for gpu in gpus])
    return [replace(gpu, free_bytes=free) for gpu, (free, *_) in zip(gpus, readings, strict=True)]


def _query(driver: ctypes.CDLL, function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    _check(driver, function, getattr(driver, function)(ctypes.byref(answer), *arguments))
    return answer.value


def _uuid(driver: ctypes.CDLL, device: int) -> str:
    octets = ctypes.create_string_buffer(16)
    _check(driver, "cuDeviceGetUuid", driver.cuDeviceGetUuid_v2(octets, device))
    return f"GPU-{uuid.UUID(bytes=octets.raw)}"


def _check(driver: ctypes.CDLL, function: str, status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        cause = name.value.decode() if name.value else f"error {status}"
        raise DevicesUnavailable(
            f"The NVIDIA driver failed in {function}: {cause}. Check nvidia-smi, or use --device cpu:0."
        )


def _read_nvml(uuids: list[str]) -> list[tuple[int, int, Bandwidth, str | None, bool]]:
    try:
        pynvml.nvmlInit()
        try:
            gpus = [pynvml.nvmlDeviceGetHandleByUUID(each) for each in uuids]
            return [
                (*_memory(gpu), _bandwidth(gpus, at), _model(gpu), _drives_display(gpu)) for at, gpu in enumerate(gpus)
            ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise DevicesUnavailable(
            f"NVML cannot read the free memory of {', '.join(uuids)}: {error}. Check nvidia-smi; "
            "MIG instances are not supported."
        ) from None


def _memory(gpu: Any) -> tuple[int, int]:
    """Return the free and total bytes."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
    except pynvml.NVMLError_NotSupported:  # The GPU has no memory of its own and uses the host's, as a GB10 does.
        return available_host_bytes(), psutil.virtual_memory().total
    return memory.free, memory.total


def _model(gpu: Any) -> str | None:
    with suppress(pynvml.NVMLError):
        return pynvml.nvmlDeviceGetName(gpu)
    return None


def _drives_display(gpu: Any) -> bool:
    with suppress(pynvml.NVMLError):
        return pynvml.nvmlDeviceGetDisplayActive(gpu) == pynvml.NVML_FEATURE_ENABLED
    return False


def _bandwidth(gpus: list[Any], ordinal: int) -> Bandwidth:
    """A rate that NVML does not give keeps its default."""
    gpu, bandwidth = gpus[ordinal], Bandwidth()
    with suppress(pynvml.NVMLError):
        megahertz = pynvml.nvmlDeviceGetMaxClockInfo(gpu, pynvml.NVML_CLOCK_MEM)
        rate = 2 * megahertz * 1e6 * pynvml.nvmlDeviceGetMemoryBusWidth(gpu) / 8  # Data moves on both clock edges.
        bandwidth = replace(bandwidth, memory=rate or bandwidth.memory)
    with suppress(pynvml.NVMLError):  # An idle GPU lowers its PCIe generation, so the current one would mislead.
        rate = pcie_rate(pynvml.nvmlDeviceGetMaxPcieLinkGeneration(gpu), pynvml.nvmlDeviceGetCurrPcieLinkWidth(gpu))
        bandwidth = replace(bandwidth, pcie=rate or bandwidth.pcie)
    linked = [at for at, other in enumerate(gpus) if at != ordinal and _share_nvlink(gpu, other)]
    return replace(bandwidth, nvlink_group=str(min(ordinal, *linked))) if linked else bandwidth


def _share_nvlink(gpu: Any, other: Any) -> bool:
    with suppress(pynvml.NVMLError):
        status = pynvml.nvmlDeviceGetP2PStatus(gpu, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return status == pynvml.NVML_P2P_STATUS_OK
    return False
