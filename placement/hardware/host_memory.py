"""The memory that CPU workers on this machine may take."""

from pathlib import Path

import psutil

HOST_SHARE = 0.9  # Ray kills workers when the machine's memory is 95% full.

# Each entry names the limit, the usage, the statistics and their key for file cache, for cgroups v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_cache"),
)


def available_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the usable memory, within a container's limit if there is one. File cache counts as free."""
    available = psutil.virtual_memory().available
    for limit, use, statistics, cache in _CGROUP_FILES:
        try:
            counts = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())
            left = int((cgroup / limit).read_text()) - int((cgroup / use).read_text()) + int(counts.get(cache, 0))
        except (OSError, ValueError):  # The machine has the other version, or the limit is "max".
            continue
        available = min(available, max(left, 0))
    return int(available * HOST_SHARE)
