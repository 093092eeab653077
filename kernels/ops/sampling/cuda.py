"""Launches `csrc/sample.cu` and `csrc/top_k.cu`."""

import torch
from torch import Tensor

from tandem.kernels.ops.sampling.interface import SamplerState
from tandem.kernels.ops.sampling.reference import ReferenceSampling
from tandem.kernels.runtime.launch import Kernel, Launcher

_SAMPLE = Kernel("sample.cu", "sample", warps=32, shared_bytes=81 << 10)
_APPLY_PENALTIES = Kernel("sample.cu", "apply_penalties", warps=32)
_TOP_K = Kernel("top_k.cu", "top_k", warps=32, shared_bytes=81 << 10)
_MAX_TOP_K = 256  # A larger count goes to torch, as in the reference.


class CudaSampling(ReferenceSampling):
    launch: Launcher

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        out, copies = torch.empty_like(slots), torch.empty_like(logits)
        self.launch(_SAMPLE, (len(logits), 1, 1), logits, copies, out, *_arguments(logits, slots, positions, state))
        return out

    def apply_penalties(
        self, logits: Tensor, first: int, slots: Tensor, positions: Tensor, state: SamplerState
    ) -> Tensor:
        out, arguments = logits.clone(), _arguments(logits, slots, positions, state)
        self.launch(_APPLY_PENALTIES, (len(logits), 1, 1), logits, out, *arguments, first)
        return out

    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if count > _MAX_TOP_K:
            return super().top_k(logits, count)
        values = logits.new_empty(len(logits), count)
        tokens = torch.empty_like(values, dtype=torch.int32)
        self.launch(_TOP_K, (len(logits), 1, 1), logits, values, tokens, logits.shape[1], count)
        return values, tokens


def _arguments(logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> tuple[Tensor | int, ...]:
    history = state.history
    return slots, positions, state.float_params, state.int_params, history, logits.shape[1], history.shape[1]
