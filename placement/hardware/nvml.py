"""What NVML says of a card on this machine. A reading that a card or a container does not give is None."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml

_Reading = TypeVar("_Reading")


@dataclass(frozen=True)
class Activity:
    used_bytes: int | None  # by every program
    utilisation: float | None  # the share of the last moment in which a kernel ran


@dataclass(frozen=True)
class Make:
    name: str | None
    capability: tuple[int, int] | None
    lanes: int | None  # of PCIe, as the card is plugged in
    max_lanes: int | None
    generation: int | None  # the fastest that card and slot agree on; an idle card drops below it


def usage_of(uuid: str) -> Activity:
    with _reading(uuid) as read:
        memory, rates = read(pynvml.nvmlDeviceGetMemoryInfo), read(pynvml.nvmlDeviceGetUtilizationRates)
    return Activity(memory.used if memory else None, rates.gpu / 100 if rates else None)


def properties_of(uuid: str) -> Make:
    with _reading(uuid) as read:
        return Make(
            read(pynvml.nvmlDeviceGetName),
            read(pynvml.nvmlDeviceGetCudaComputeCapability),
            read(pynvml.nvmlDeviceGetCurrPcieLinkWidth),
            read(pynvml.nvmlDeviceGetMaxPcieLinkWidth),
            read(pynvml.nvmlDeviceGetMaxPcieLinkGeneration),
        )


def driver_versions() -> tuple[str | None, int | None]:
    """The driver's own, and the newest CUDA that it runs, as in 12080 for 12.8."""
    with _session():
        return _attempt(pynvml.nvmlSystemGetDriverVersion), _attempt(pynvml.nvmlSystemGetCudaDriverVersion)


@contextmanager
def _reading(uuid: str) -> Iterator[Callable[[Callable[[Any], Any]], Any]]:
    with _session():
        card = _attempt(pynvml.nvmlDeviceGetHandleByUUID, uuid)
        yield lambda gauge: _attempt(gauge, card) if card else None


@contextmanager
def _session() -> Iterator[None]:
    _attempt(pynvml.nvmlInit)
    try:
        yield
    finally:
        _attempt(pynvml.nvmlShutdown)


def _attempt(function: Callable[..., _Reading], *arguments: Any) -> _Reading | None:
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None
