"""Chooses how many snapshots of a slot's state the prefix cache keeps in host memory."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tandem.placement.memory.runtime import CUDA_HOST_BYTES
from tandem.placement.schema.devices import GIB, DeviceBudget, format_bytes
from tandem.placement.schema.options import PlanRefused
from tandem.placement.schema.plan import Plan

# A snapshot costs a copy and, in a prompt, one more step. It must save at least this many tokens.
MIN_SNAPSHOT_GAIN = 256
_MAX_BYTES = 8 * GIB  # This is also the default of llama.cpp's --cache-ram.
_MAX_SNAPSHOTS = 1024


def default_snapshots(plan: Plan, budgets: Sequence[DeviceBudget]) -> int:
    """Return as many as the KV cache can use, within 8 GiB and half of the host memory that the plan leaves free."""
    bounds = [_MAX_SNAPSHOTS, plan.ctx_size // MIN_SNAPSHOT_GAIN, _MAX_BYTES // max(plan.snapshot_bytes, 1)]
    bounds += [free // 2 // each for each, free in _host_memory(plan, budgets)]
    return max(min(bounds), 1)


def check_host_memory(plan: Plan, budgets: Sequence[DeviceBudget]) -> None:
    count = plan.engine_config.snapshots
    for each, free in _host_memory(plan, budgets):
        if count * each > free:
            raise PlanRefused(
                f"The prefix cache's snapshots need {format_bytes(count * each)} of host memory, and "
                f"{format_bytes(free)} is free. Free some, or give --ctx-checkpoints {free // each}."
            )


def free_host_bytes(plan: Plan, budgets: Sequence[DeviceBudget]) -> dict[str | None, int]:
    """Return the host memory that pinned weights leave on each GPU machine, where that is known."""
    free = {budget.node: budget.host_bytes for budget in budgets if budget.host_bytes}
    for process in plan.processes:
        if process.host_bytes and (node := plan.devices[process.device].node) in free:
            free[node] = max(free[node] - process.host_bytes - CUDA_HOST_BYTES, 0)
    return free


def _host_memory(plan: Plan, budgets: Sequence[DeviceBudget]) -> Iterator[tuple[int, int]]:
    """Yield the bytes of one snapshot and the bytes free for all of them, for each CPU worker or GPU machine."""
    by_device: Counter[int] = Counter()
    for process in plan.processes:
        by_device[process.device] += process.snapshot_bytes
    by_node: Counter[str | None] = Counter()
    for index, each in (+by_device).items():
        device = plan.devices[index]
        if device.kind == "cpu":  # Its total already counts the plan's snapshots.
            yield each, device.usable_bytes - device.total_bytes + plan.engine_config.snapshots * each
        else:
            by_node[device.node] += each
    free = free_host_bytes(plan, budgets)
    yield from ((each, free[node]) for node, each in by_node.items() if node in free)
