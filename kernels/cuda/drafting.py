"""Launches `src/best.cu` and `src/convolve.cu`."""

import torch
from torch import Tensor

from tandem.kernels import drafting
from tandem.kernels.cuda.launch import Kernel, Launcher

_BEST = Kernel("best.cu", "best", warps=32, shared_bytes=81 << 10)
_MOST_BEST = 256


def best_logits(launch: Launcher, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if count > _MOST_BEST:
        return drafting.best_logits(logits, count)
    values = logits.new_empty(len(logits), count)
    tokens = torch.empty_like(values, dtype=torch.int32)
    launch(_BEST, (len(logits), 1, 1), logits, values, tokens, logits.shape[1], count)
    return values, tokens


def convolve_blocks(launch: Launcher, x: Tensor, base: Tensor, added: Tensor, block: int) -> Tensor:
    (rows, width), (taps, groups), out = x.shape, added.shape[1:], torch.empty_like(x)
    kernel = Kernel("convolve.cu", f"convolve<256, {taps}, {int(x.dtype == torch.float16)}>", 8)
    launch(kernel, (rows, -(-width // 256), 1), x, base, added, out, width, width // groups, added.stride(0), block)
    return out
