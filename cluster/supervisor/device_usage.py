"""Measures the memory use and utilisation of a plan's devices."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

from tandem.placement.hardware.nvml import usage_of
from tandem.placement.schema.plan import Plan

_MIN_SAMPLE_SECONDS = 1.0  # Over a shorter time, a process's CPU time is mostly rounding error.


class DeviceUsage:
    """Measures the devices of this node. For other nodes, it has only the memory that their actors report."""

    def __init__(self, node: str, cores: int) -> None:
        self._node, self._cores = node, cores
        self._sampled_at = 0.0
        self._processes: dict[int, psutil.Process] = {}
        self._shares: dict[int, float] = {}

    def read(self, plan: Plan, actors: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        """Return `used_bytes` and `utilisation` by device name. Either may be None."""
        local = {device.name for device in plan.devices if device.node == self._node}
        self._sample([actor["pid"] for actor in actors if actor["pid"] and _first_device(actor) in local])
        readings = {}
        for device in plan.devices:
            residents = [actor for actor in actors if _first_device(actor) == device.name]
            used = sum(actor.get("used_bytes", 0) for actor in residents) or None
            utilisation = None
            if device.name in local and device.uuid:
                activity = usage_of(device.uuid)
                used, utilisation = activity.used_bytes or used, activity.utilisation
            elif device.name in local:
                utilisation = min(1.0, sum(self._shares.get(actor["pid"], 0) for actor in residents))
            readings[device.name] = {"used_bytes": used, "utilisation": utilisation}
        return readings

    def _sample(self, pids: Sequence[int]) -> None:
        """Update each process's share of the cores since the last sample."""
        if time.monotonic() - self._sampled_at < _MIN_SAMPLE_SECONDS:
            return
        self._sampled_at = time.monotonic()
        processes, shares = {}, {}
        for pid in pids:
            with suppress(psutil.Error):
                processes[pid] = self._processes.get(pid) or psutil.Process(pid)
                shares[pid] = processes[pid].cpu_percent() / 100 / self._cores
        self._processes, self._shares = processes, shares


def _first_device(actor: Mapping[str, Any]) -> str:
    """Return the actor's first device. A drafter that is split by layers is one process, and is counted there."""
    return actor["device"].partition(",")[0]
