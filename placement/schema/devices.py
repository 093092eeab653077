"""The devices that a plan may use, with the memory and bandwidth of each."""

from dataclasses import dataclass
from typing import Literal

MIB = 1 << 20
GIB = 1 << 30


def pcie_rate(generation: int, lanes: int) -> float:
    """Return the bytes per second in each direction."""
    return lanes * (250e6 * generation if generation < 3 else 985e6 * 2 ** (generation - 3))


@dataclass(frozen=True)
class Bandwidth:
    """A GPU's nominal rates in bytes per second. The defaults stand in for rates that are not known."""

    memory: float = 900e9
    pcie: float = pcie_rate(4, 16)
    nvlink_group: str | None = None  # The GPUs of one machine that NVLink joins have the same value.


DEFAULT_BANDWIDTH = Bandwidth()


@dataclass(frozen=True)
class DeviceBudget:
    """The memory for one shard and for the drafter. A GPU that is named twice makes two budgets of half its memory."""

    name: str  # It is "cuda:1" or "cpu:0", or "cuda:1@HOST" on another machine.
    usable_bytes: int
    uuid: str | None = None
    node: str | None = None
    draft_only: bool = False  # --device-draft names the device, and --device does not.
    gpu_bytes: int = 0  # This is the budget's share of the GPU's total memory.
    bandwidth: Bandwidth = DEFAULT_BANDWIDTH
    optional: bool = False  # The user did not name the device, so --split-mode auto may leave it out.
    host_bytes: int = 0  # This much host memory is free on the GPU's machine. 0 means unknown.
    gpu_model: str | None = None  # It is NVML's name for a surveyed GPU.
    drives_display: bool = False

    @property
    def kind(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.name.startswith("cuda") else "cpu"


def format_bytes(count: int) -> str:
    if count >= GIB:
        return f"{count / GIB:.2f} GiB"
    if count >= MIB:
        return f"{count / MIB:.0f} MiB"
    return f"{-(-count // 1024)} KiB" if count else "0"
