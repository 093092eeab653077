"""From a plan to a process that is ready for its first step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

from tandem.kernels.backends.interface import Kernels
from tandem.placement.schema.plan import Plan, Process, Slice
from tandem.workers.device.devices import check_kernels, fill_pool, take_memory
from tandem.workers.models.architecture import Architecture
from tandem.workers.weights.loader import WeightLoader

_ALIGNMENT_BYTES = 16 << 20  # out of the scratch: room for the last tensor, whatever lies between the others

Progress = Callable[[float], None]


class Startable(Protocol):
    def capture_graphs(self) -> None: ...

    def warm_up(self) -> None: ...


def open_loader(
    plan: Plan,
    process: Process,
    architectures: Sequence[Architecture],
    kernels: Kernels[Any],
    progress: Progress | None = None,
    slices: Mapping[str, Slice] | None = None,
) -> WeightLoader:
    """Check the kernels, and take the memory for weights and cache. The first's checkpoint serves all."""
    check_kernels(kernels, [check for each in architectures for check in each.checks(plan.engine_config)])
    take_memory(kernels.device, process.weight_bytes + process.cache_bytes + _ALIGNMENT_BYTES)
    return WeightLoader(
        architectures[0].checkpoint, slices or process.slices, kernels, plan.ctx_size, plan.engine_config, progress
    )


def make_ready(loaded: Sequence[Startable], processes: Iterable[tuple[torch.device, Process]]) -> None:
    """`processes` are all that the plan gives to this one. A graph cannot span cards."""
    pools: dict[torch.device, int] = {}
    for device, process in processes:
        pools[device] = pools.get(device, 0) + process.total_bytes - process.runtime_bytes
    cards = [device for device in pools if device.type == "cuda"]
    for each in loaded if len(cards) == 1 else ():
        each.capture_graphs()
    for device, total_bytes in pools.items():
        fill_pool(device, total_bytes)
    for each in loaded:
        each.warm_up()
    for card in cards:
        torch.cuda.synchronize(card)
