"""How many checkpoints of a slot's state the prefix cache keeps in host memory."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tandem.placement.schema.devices import GIB, DeviceBudget, format_bytes
from tandem.placement.schema.options import PlanRefused
from tandem.placement.schema.plan import Plan

# A checkpoint costs a copy, and in a prompt one more step. It must spare this many tokens.
MIN_SNAPSHOT_GAIN = 256
_MOST_BYTES = 8 * GIB  # This is also the default of llama.cpp's --cache-ram.
_MOST_CHECKPOINTS = 1024


def default_snapshots(plan: Plan, budgets: Sequence[DeviceBudget]) -> int:
    """As many as the KV cache can use, within 8 GiB and within half of the host memory that the plan leaves free."""
    bounds = [_MOST_CHECKPOINTS, plan.ctx_size // MIN_SNAPSHOT_GAIN, _MOST_BYTES // max(plan.snapshot_bytes, 1)]
    bounds += [free // 2 // each for each, free in _host_memory(plan, budgets)]
    return max(min(bounds), 1)


def check_host_memory(plan: Plan, budgets: Sequence[DeviceBudget]) -> None:
    count = plan.engine_config.snapshots
    for each, free in _host_memory(plan, budgets):
        if count * each > free:
            raise PlanRefused(
                f"The prefix cache's checkpoints need {format_bytes(count * each)} of host memory, and "
                f"{format_bytes(free)} is free. Free some, or give --ctx-checkpoints {free // each}."
            )


def _host_memory(plan: Plan, budgets: Sequence[DeviceBudget]) -> Iterator[tuple[int, int]]:
    """Yields the bytes of one checkpoint and the bytes free for all, for each CPU worker or each GPU machine."""
    by_device: Counter[int] = Counter()
    for process in plan.processes:
        by_device[process.device] += process.snapshot_bytes
    by_node: Counter[str | None] = Counter()
    for index, each in (+by_device).items():
        device = plan.devices[index]
        if device.kind == "cpu":  # Its total already counts the plan's checkpoints.
            yield each, device.usable_bytes - device.total_bytes + plan.engine_config.snapshots * each
        else:
            by_node[device.node] += each
    free = {budget.node: budget.host_bytes for budget in budgets if budget.host_bytes}
    yield from ((each, free[node]) for node, each in by_node.items() if node in free)
