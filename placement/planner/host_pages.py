"""Chooses how many evicted KV cache pages the prefix cache keeps in host memory."""

from collections import Counter
from collections.abc import Sequence

from tandem.placement.planner.snapshots import free_host_bytes
from tandem.placement.schema.devices import GIB, DeviceBudget
from tandem.placement.schema.plan import Plan

_DEFAULT_BYTES = 8 * GIB  # This is the default of llama.cpp's --cache-ram.
_DEFAULT_CONTEXTS = 8  # By default, a small KV cache gets no more than this many times its own size.
_MIN_PAGES_WITH_DISK = 16  # Pages reach the disk through host memory.


def host_pages(plan: Plan, budgets: Sequence[DeviceBudget], cache_ram: int | None, page_tokens: int) -> int:
    """Return as many pages as fit `cache_ram` bytes and the host memory that the plan and its snapshots leave free.

    None selects the default, and a negative number sets no limit. Both take at most half of the free memory.
    """
    config = plan.engine_config
    if not config.reuse_prefixes or not plan.page_bytes:
        return 0
    is_given = cache_ram is not None and cache_ram >= 0
    bounds = [free // (1 if is_given else 2) // each for each, free in _host_memory(plan, budgets)]
    if cache_ram is None:
        bounds += [_DEFAULT_BYTES // plan.page_bytes, _DEFAULT_CONTEXTS * plan.ctx_size // page_tokens]
    elif is_given:
        bounds.append(cache_ram // plan.page_bytes)
    return max(min(bounds, default=_DEFAULT_BYTES // plan.page_bytes), _MIN_PAGES_WITH_DISK if config.cache_disk else 0)


def _host_memory(plan: Plan, budgets: Sequence[DeviceBudget]) -> list[tuple[int, int]]:
    """Return the bytes of one page and the bytes free for all of them, for each CPU worker or GPU machine."""
    free: dict[object, int] = dict(free_host_bytes(plan, budgets).items())
    page_bytes: Counter[object] = Counter()
    for process in plan.processes:
        device = plan.devices[process.device]
        if device.kind == "cpu":  # Its total already counts the snapshots.
            free[process.device] = device.usable_bytes - device.total_bytes
        elif device.node in free:
            free[device.node] -= plan.engine_config.snapshots * process.snapshot_bytes
        page_bytes[process.device if device.kind == "cpu" else device.node] += process.page_bytes
    return [(each, free[owner]) for owner, each in (+page_bytes).items() if owner in free]
