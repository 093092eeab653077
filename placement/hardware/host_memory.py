"""The memory that CPU workers on this machine may take."""

from pathlib import Path

import psutil

HOST_SHARE = 0.9  # Ray kills workers when the machine is 95% full

# The limit, the use and the name for file cache in memory.stat, under cgroups v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_cache"),
)


def available_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Within a container's limit, if there is one. File cache counts as free."""
    available = psutil.virtual_memory().available
    for limit, use, statistics, cache in _CGROUP_FILES:
        try:
            counts = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())
            left = int((cgroup / limit).read_text()) - int((cgroup / use).read_text()) + int(counts.get(cache, 0))
        except (OSError, ValueError):  # the other version, or a limit of "max"
            continue
        available = min(available, max(left, 0))
    return int(available * HOST_SHARE)
