"""Launches `csrc/sample.cu` and `csrc/top_k.cu`."""

import torch
from torch import Tensor

from tandem.kernels.ops.sampling.interface import SamplerState
from tandem.kernels.ops.sampling.reference import ReferenceSampling
from tandem.kernels.runtime.launch import Kernel, Launcher

_SAMPLE = Kernel("sample.cu", "sample", warps=32, shared_bytes=81 << 10)
_PENALISE = Kernel("sample.cu", "apply_penalties", warps=32)
_TOP_K = Kernel("top_k.cu", "top_k", warps=32, shared_bytes=81 << 10)
_MAX_TOP_K = 256  # A larger count goes to torch, as in the reference.


class CudaSampling(ReferenceSampling):
    _launch: Launcher

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        out = torch.empty_like(slots)
        self._launch(
            _SAMPLE,
            (len(logits), 1, 1),
            *(
                logits,
                torch.empty_like(logits),
                out,
                slots,
                positions,
                state.float_params,
                state.int_params,
                state.history,
            ),
            *(logits.shape[1], state.history.shape[1]),
        )
        return out

    def apply_penalties(
        self, logits: Tensor, first: int, slots: Tensor, positions: Tensor, state: SamplerState
    ) -> Tensor:
        out = logits.clone()
        self._launch(
            _PENALISE,
            (len(logits), 1, 1),
            *(logits, out, slots, positions, state.float_params, state.int_params, state.history),
            *(logits.shape[1], state.history.shape[1], first),
        )
        return out

    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if count > _MAX_TOP_K:
            return super().top_k(logits, count)
        values = logits.new_empty(len(logits), count)
        tokens = torch.empty_like(values, dtype=torch.int32)
        self._launch(_TOP_K, (len(logits), 1, 1), logits, values, tokens, logits.shape[1], count)
        return values, tokens
