"""From a plan to a runner that is ready for its first step."""

from collections.abc import Callable
from typing import Any

from tandem.kernels.interface import Kernels
from tandem.placement.plan import Plan, Process
from tandem.workers.collectives import Collectives
from tandem.workers.devices import check_kernels, fill_pool, take_memory
from tandem.workers.engine.runner import Runner
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.loader import Loader
from tandem.workers.models.model import Model

_ALIGNMENT_BYTES = 16 << 20  # out of the scratch: room for the last tensor, whatever lies between the others


def start_runner(
    plan: Plan,
    process: Process,
    architecture: Architecture,
    kernels: Kernels[Any],
    collectives: Collectives,
    progress: Callable[[float], None] | None = None,
    bytes_taken: int = 0,
) -> Runner:
    """`bytes_taken` is what the plan gives to another runner of this process."""
    check_kernels(kernels, architecture.checks(plan.limits))
    resident = process.weight_bytes + process.cache_bytes
    take_memory(kernels.device, resident + _ALIGNMENT_BYTES)
    loader = Loader(architecture.checkpoint, process.slices, kernels, plan.ctx_size, plan.limits, progress)
    model = Model(architecture, range(*process.layers), loader, collectives)
    runner = Runner(model, collectives, plan.limits, plan.max_model_len)
    collectives.meet("loaded")
    runner.capture_graphs()
    fill_pool(kernels.device, bytes_taken + resident + process.scratch_bytes)
    runner.warm_up()
    return runner
