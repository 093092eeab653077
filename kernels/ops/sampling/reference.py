"""Sampling in plain torch. The other backends must draw the same tokens."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tandem.kernels.ops.sampling.interface import SamplerState, SamplingOps

_WORD = 0xFFFFFFFF
Words = TypeVar("Words", int, np.ndarray)


class ReferenceSampling(SamplingOps):
    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        rows = zip(logits, slots.tolist(), positions.tolist(), strict=True)
        tokens = [_draw(row, slot, position, state) if position >= 0 else 0 for row, slot, position in rows]
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)

    def apply_penalties(
        self, logits: Tensor, first: int, slots: Tensor, positions: Tensor, state: SamplerState
    ) -> Tensor:
        rows = zip(logits, slots.tolist(), positions.tolist(), strict=True)
        return torch.stack([penalise(row, first, slot, position, state) for row, slot, position in rows])

    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values, tokens = logits.topk(count)
        return values, tokens.int()


def _draw(logits: Tensor, slot: int, position: int, state: SamplerState) -> int:
    temperature, top_p, min_p = state.float_params[slot, :3].tolist()
    top_k, _, seed_low, seed_high, _, _, temperature_last = state.int_params[slot].tolist()
    logits = penalise(logits, 0, slot, position, state)
    if temperature == 0:
        return int(logits.argmax())
    scores = (logits - logits.max()) / temperature
    ranked = logits - logits.max() if temperature_last else scores
    kept = (ranked >= _lowest_kept(ranked, top_k, top_p, min_p)).nonzero()[:, 0]
    if not len(kept):  # Only NaN logits leave no candidate.
        return 0
    seed = seed_low & _WORD | (seed_high & _WORD) << 32
    return int(kept[(scores[kept] + gumbel_noise(seed, torch.tensor(position), kept)).argmax()])


def penalise(logits: Tensor, first: int, slot: int, position: int, state: SamplerState) -> Tensor:
    presence, frequency, repetition = state.float_params[slot, 3:].tolist()
    if not (presence or frequency or repetition != 1):
        return logits
    seen, stop = state.history[slot, : max(position + 1, 0)].long(), first + len(logits)
    _, counted_from, _, _, repeat_window, count_window, _ = state.int_params[slot].tolist()
    repeated = seen[-repeat_window:].bincount(minlength=stop)[first:stop] > 0
    counts = seen[counted_from:][-count_window:].bincount(minlength=stop)[first:stop]
    logits = torch.where(repeated, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - frequency * counts - presence * (counts > 0)


def _lowest_kept(scores: Tensor, top_k: int, top_p: float, min_p: float) -> float:
    lowest = float(torch.tensor(min_p).log())
    if not 0 < top_k < len(scores) and top_p >= 1:
        return lowest
    best = scores.topk(min(top_k or len(scores), len(scores))).values
    if top_p < 1:
        best = best[: int((best.softmax(0).cumsum(0) < top_p).sum()) + 1]
    return max(lowest, float(best[-1]))


def _mix(word: Words) -> Words:
    """Apply MurmurHash3's 32-bit finaliser to an integer, or to uint32 values."""
    word = (word ^ word >> 16) * 0x85EBCA6B & _WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 & _WORD
    return word ^ word >> 16


def gumbel_noise(seed: int, positions: Tensor, tokens: Tensor) -> Tensor:
    """Return the noise that the draw after each position adds to each token's score. Both are int64, and broadcast.

    DFlash2 calls this while the GPU waits for its draft. NumPy hashes its few values much faster than torch does.
    """
    at, ids = (np.atleast_1d(each.numpy()).astype(np.uint32) for each in (positions, tokens))
    bits = _mix(_mix(ids + 0x9E3779B9) ^ _mix(at ^ _mix(_mix(seed & _WORD) ^ seed >> 32)))
    # Small values win, and floats are dense near zero. So unlikely tokens get their true, tiny probability.
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -(-torch.from_numpy(-uniform).log1p()).log()
