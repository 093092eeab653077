"""The devices that a plan may use, and the memory that each offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

MIB = 1 << 20
GIB = 1 << 30

DRIVER_BYTES = 512 * MIB  # the part of a card's nominal size that no process can have


def pcie_rate(generation: int, lanes: int) -> float:
    """Bytes a second, each way."""
    return lanes * (250e6 * generation if generation < 3 else 985e6 * 2 ** (generation - 3))


@dataclass(frozen=True)
class Bandwidth:
    """A card's nominal rates, in bytes a second. The defaults stand in where they are not known."""

    memory: float = 900e9
    pcie: float = pcie_rate(4, 16)
    nvlink_group: str | None = None  # the same for the cards of one machine that NVLink joins


USUAL_SPEED = Bandwidth()


@dataclass(frozen=True)
class DeviceBudget:
    """Room for one shard, and for the drafter. A card named twice makes two offers, each with half its memory."""

    name: str  # "cuda:1" or "cpu:0"; on another machine, "cuda:1@HOST"
    usable_bytes: int
    uuid: str | None = None
    node: str | None = None
    draft_only: bool = False  # named by --device-draft but not by --device
    gpu_bytes: int = 0  # its share of a GPU's whole size
    bandwidth: Bandwidth = USUAL_SPEED
    optional: bool = False  # not named by the user, so --split-mode auto may leave it out
    host_bytes: int = 0  # free on a GPU's machine; 0 where that is not known

    @property
    def kind(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.name.startswith("cuda") else "cpu"


def described_budgets(sizes: Sequence[int]) -> list[DeviceBudget]:
    """Idle cards of these nominal sizes, named in order."""
    return [DeviceBudget(f"cuda:{index}", max(size - DRIVER_BYTES, 0)) for index, size in enumerate(sizes)]


def format_bytes(count: int) -> str:
    if count >= GIB:
        return f"{count / GIB:.2f} GiB"
    if count >= MIB:
        return f"{count / MIB:.0f} MiB"
    return f"{-(-count // 1024)} KiB" if count else "0"
