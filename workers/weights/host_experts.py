"""Loads experts into pinned host memory, and connects them to the device's pool."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.moe.interface import LocalExperts
from tandem.kernels.quant.tensor import QuantTensor
from tandem.placement.schema.plan import Process
from tandem.workers.device.devices import check_kernels
from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.weights.host_matrix import host_matrix

_PREFETCH_PAIRS = 32  # A prefill that gives the average expert this many tokens copies whole layers ahead.


class HostExperts:
    """The experts that the plan keeps in one process's host memory. Layers must be loaded in the order they run."""

    def __init__(self, process: Process, kernels: Kernels[Any]) -> None:
        self._kernels, self._names = kernels, {name for layer in process.host_experts for name in layer}
        slot_bytes, layers = process.pool_bytes // process.pool_slots, len(process.host_experts)
        extra = process.scratch_bytes // slot_bytes if kernels.device.type == "cuda" else 0
        self._pool = kernels.expert_pool = kernels.new_expert_pool(process.pool_slots, slot_bytes, layers, extra)
        HEARTBEAT.device_beats = self._pool.copied
        self._checked: set[Check] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def check(self, check: Check) -> None:
        """Run a start-up check of the pool's kernels, which no model needs unless its plan has a pool."""
        if check not in self._checked:
            self._checked.add(check)
            check_kernels(self._kernels, [check])

    def matrix(self, stack: QuantTensor, experts: int) -> tuple[Any, Tensor]:
        """Repack a stack into host memory. Return it as a matrix, and as the bytes of each expert."""
        return host_matrix(self._kernels, stack, experts)

    def register(
        self, experts: LocalExperts[Any], stored: Sequence[Tensor], top_k: int, count: int
    ) -> LocalExperts[Any]:
        """Do as `register_experts` does, for matrices from `matrix`. The layer has `count` experts on all ranks."""
        layer = self._pool.add(stored, experts.local, _PREFETCH_PAIRS * count // top_k)
        return self._kernels.register_experts(replace(experts, pooled=layer), top_k)
