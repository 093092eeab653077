"""Launches `csrc/expert_pool.cu`. Only the device knows what is missing, so a CUDA graph can capture both kernels."""

from typing import get_args

from torch import Tensor

from tandem.kernels.ops.matmul.interface import MAX_ROUTER_ROWS
from tandem.kernels.ops.moe.pool import COLD, LEAD_SHIFT, ExpertPool, PooledLayer, Use
from tandem.kernels.runtime.launch import Kernel, Launcher

_ASSIGN = Kernel(
    "expert_pool.cu", f"assign_slots<16, {MAX_ROUTER_ROWS}, {COLD}, {LEAD_SHIFT}>", 16, MAX_ROUTER_ROWS // 4 + 16 * 16
)
_COPY = Kernel("expert_pool.cu", "copy_experts<512, 4>", 16)
# On an H100's PCIe 5, 4 blocks read 38 GB/s, and 16 or more read 50. These leave most SMs to a prefill.
_COPY_BLOCKS = 16


class CudaExpertPool(ExpertPool):
    def __init__(self, slots: int, slot_bytes: int, layers: int, launch: Launcher, extra: int = 0) -> None:
        super().__init__(slots, slot_bytes, layers, launch.device, extra)
        self._launch = launch
        self.missed = self._slots.new_zeros(MAX_ROUTER_ROWS)  # `assign` marks the needed experts that had no slot.

    def assign(self, layer: PooledLayer, expert_ids: Tensor | None, use: Use, kept: PooledLayer | None = None) -> None:
        local = layer.local
        self._launch(
            _ASSIGN,
            (1, 1, 1),
            *(expert_ids, self._slots, self._owners, self._stamps, self._expert_stamps, self._recent_until),
            *(self._counters, self._report, self._copies, self.missed),
            *(len(local) if expert_ids is None else expert_ids.numel(), local.start, len(local)),
            *(
                layer.index,
                kept.index if kept else -1,
                len(self.offsets),
                get_args(Use).index(use),
                int(self._is_last(layer)),
                self._lead,
                self._recent,
            ),
        )

    def copy(self, layer: PooledLayer) -> None:
        sizes = [each.shape[1] // 16 for each in layer.stored]
        self._launch(_COPY, (_COPY_BLOCKS, 1, 1), self._copies, *layer.stored, self.data, self.offsets, *sizes)
