"""The cards that this process can see, and their free memory. It makes no CUDA context, so takes none of it.

CUDA numbers cards by CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER, and NVML ignores both: only UUIDs join the two.
"""

import ctypes
import uuid
from collections.abc import Collection
from dataclasses import dataclass

import pynvml

from tandem.placement.wishes import DevicesUnavailable

_CUDA_ERROR_STUB_LIBRARY = 34
_CUDA_ERROR_NO_DEVICE = 100


@dataclass(frozen=True)
class Card:
    ordinal: int  # the N of cuda:N
    uuid: str
    free_bytes: int
    peers: frozenset[int] = frozenset()  # ordinals of the cards whose memory it can address
    total_bytes: int = 0


def have_peer_access(cards: Collection[Card]) -> bool:
    """False if there are several, of which none can address another's memory."""
    return len(cards) == 1 or any(other.ordinal in card.peers for card in cards for other in cards)


def survey_cards() -> list[Card]:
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
        Card(ordinal, uuids[ordinal], memory.free, peers[ordinal], memory.total)
        for ordinal, memory in enumerate(_memory(uuids))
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


def _memory(uuids: list[str]) -> list[pynvml.c_nvmlMemory_t]:
    try:
        pynvml.nvmlInit()
        try:
            return [pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(each)) for each in uuids]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise DevicesUnavailable(
            f"NVML cannot read the free memory of {', '.join(uuids)}: {error}. Check nvidia-smi; "
            "MIG instances are not supported."
        ) from None
