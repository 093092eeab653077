"""The cards that this process can see: their free memory and their speeds. It makes no CUDA context.

CUDA numbers cards by CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER, and NVML ignores both: only UUIDs join the two.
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
from tandem.placement.schema.devices import USUAL_SPEED, Bandwidth, pcie_rate
from tandem.placement.schema.options import DevicesUnavailable

_CUDA_ERROR_STUB_LIBRARY = 34
_CUDA_ERROR_NO_DEVICE = 100


@dataclass(frozen=True)
class GpuInfo:
    ordinal: int  # the N of cuda:N
    uuid: str
    free_bytes: int
    peers: frozenset[int] = frozenset()  # ordinals of the cards whose memory it can address
    total_bytes: int = 0
    bandwidth: Bandwidth = USUAL_SPEED


def have_peer_access(cards: Collection[GpuInfo]) -> bool:
    """False if there are several, of which none can address another's memory."""
    return len(cards) == 1 or any(other.ordinal in card.peers for card in cards for other in cards)


def survey_gpus() -> list[GpuInfo]:
    """By ordinal; none where there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    status = driver.cuInit(0)
    if status in (_CUDA_ERROR_NO_DEVICE, _CUDA_ERROR_STUB_LIBRARY):
        return []
    _check(driver, "cuInit", status)
    devices = [_ask(driver, "cuDeviceGet", ordinal) for ordinal in range(_ask(driver, "cuDeviceGetCount"))]
    uuids = [_uuid(driver, device) for device in devices]
    peers = [
        frozenset(
            ordinal
            for ordinal, other in enumerate(devices)
            if other != device and _ask(driver, "cuDeviceCanAccessPeer", device, other)
        )
        for device in devices
    ]
    return [
        GpuInfo(ordinal, uuids[ordinal], free, peers[ordinal], total, speed)
        for ordinal, (free, total, speed) in enumerate(_read_nvml(uuids))
    ]


def _ask(driver: ctypes.CDLL, function: str, *arguments: int) -> int:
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


def _read_nvml(uuids: list[str]) -> list[tuple[int, int, Bandwidth]]:
    try:
        pynvml.nvmlInit()
        try:
            cards = [pynvml.nvmlDeviceGetHandleByUUID(each) for each in uuids]
            return [(*_memory(card), _speed(cards, at)) for at, card in enumerate(cards)]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise DevicesUnavailable(
            f"NVML cannot read the free memory of {', '.join(uuids)}: {error}. Check nvidia-smi; "
            "MIG instances are not supported."
        ) from None


def _memory(card: Any) -> tuple[int, int]:
    """Free and total bytes."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(card)
    except pynvml.NVMLError_NotSupported:  # It has none of its own and uses the host's, as a GB10 does.
        return available_host_bytes(), psutil.virtual_memory().total
    return memory.free, memory.total


def _speed(cards: list[Any], ordinal: int) -> Bandwidth:
    """What NVML does not tell keeps its default."""
    card, speed = cards[ordinal], Bandwidth()
    with suppress(pynvml.NVMLError):
        megahertz = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
        rate = 2 * megahertz * 1e6 * pynvml.nvmlDeviceGetMemoryBusWidth(card) / 8  # on both edges of the clock
        speed = replace(speed, memory=rate or speed.memory)
    with suppress(pynvml.NVMLError):  # An idle card lowers its generation, so the current one would mislead.
        rate = pcie_rate(pynvml.nvmlDeviceGetMaxPcieLinkGeneration(card), pynvml.nvmlDeviceGetCurrPcieLinkWidth(card))
        speed = replace(speed, pcie=rate or speed.pcie)
    linked = [at for at, other in enumerate(cards) if at != ordinal and _share_nvlink(card, other)]
    return replace(speed, nvlink_group=str(min(ordinal, *linked))) if linked else speed


def _share_nvlink(card: Any, other: Any) -> bool:
    with suppress(pynvml.NVMLError):
        status = pynvml.nvmlDeviceGetP2PStatus(card, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return status == pynvml.NVML_P2P_STATUS_OK
    return False
