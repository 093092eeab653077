"""Calls `csrc/sampling.h`. `top_k` runs the reference."""

import torch
from torch import Tensor, float32, int32

from tandem.kernels.ops.sampling.interface import SamplerState
from tandem.kernels.ops.sampling.reference import ReferenceSampling
from tandem.kernels.runtime.cpu_library import CpuLibrary, address_of


class CpuSampling(ReferenceSampling, CpuLibrary):
    signatures = "sample ppiipppppiip>b, apply_penalties piipppppiii>b"

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        logits, out = logits.contiguous(), torch.empty(len(logits), dtype=int32)
        if not self._library.sample(self._pool, *_sampled_rows(logits, slots, positions, state), out.data_ptr()):
            raise IndexError("A row has no logits, or its slot is outside the sampler's state.")
        return out

    def apply_penalties(
        self, logits: Tensor, first: int, slots: Tensor, positions: Tensor, state: SamplerState
    ) -> Tensor:
        out = logits.clone(memory_format=torch.contiguous_format)
        if not self._library.apply_penalties(*_sampled_rows(out, slots, positions, state), first):
            raise IndexError("A row's slot is outside the sampler's state.")
        return out


def _sampled_rows(logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> tuple[int | None, ...]:
    (rows, size), (slot_count, history_length) = logits.shape, state.history.shape
    return (
        *(address_of(logits, float32, rows, size), rows, size),
        *(address_of(each, int32, rows) for each in (slots, positions)),
        address_of(state.float_params, float32, slot_count, 6),
        address_of(state.int_params, int32, slot_count, 7),
        *(address_of(state.history, int32, slot_count, history_length), slot_count, history_length),
    )
