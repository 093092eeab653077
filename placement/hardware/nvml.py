"""Reads the usage and properties of this machine's GPUs. A value that NVML does not give is None."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml

_Reading = TypeVar("_Reading")


@dataclass(frozen=True)
class GpuUsage:
    used_bytes: int | None  # This counts every program on the GPU.
    utilisation: float | None  # A kernel ran for this fraction of the last sample period.


@dataclass(frozen=True)
class GpuProperties:
    name: str | None
    capability: tuple[int, int] | None
    lanes: int | None  # The slot gives the GPU this many PCIe lanes.
    max_lanes: int | None
    generation: int | None  # It is the fastest that both GPU and slot support. An idle GPU drops below it.


def usage_of(uuid: str) -> GpuUsage:
    with _reading(uuid) as read:
        memory, rates = read(pynvml.nvmlDeviceGetMemoryInfo), read(pynvml.nvmlDeviceGetUtilizationRates)
    return GpuUsage(memory.used if memory else None, rates.gpu / 100 if rates else None)


def properties_of(uuid: str) -> GpuProperties:
    with _reading(uuid) as read:
        return GpuProperties(
            read(pynvml.nvmlDeviceGetName),
            read(pynvml.nvmlDeviceGetCudaComputeCapability),
            read(pynvml.nvmlDeviceGetCurrPcieLinkWidth),
            read(pynvml.nvmlDeviceGetMaxPcieLinkWidth),
            read(pynvml.nvmlDeviceGetMaxPcieLinkGeneration),
        )


def driver_versions() -> tuple[str | None, int | None]:
    """Return the driver's version, and the newest CUDA version that it runs, such as 12080 for 12.8."""
    with _session():
        return _attempt(pynvml.nvmlSystemGetDriverVersion), _attempt(pynvml.nvmlSystemGetCudaDriverVersion)


@contextmanager
def _reading(uuid: str) -> Iterator[Callable[[Callable[[Any], Any]], Any]]:
    with _session():
        gpu = _attempt(pynvml.nvmlDeviceGetHandleByUUID, uuid)
        yield lambda query: _attempt(query, gpu) if gpu else None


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
