"""Compares the operations of `drafting.py` with it, as `check.py` does the others."""

from typing import Any

import torch

from tandem.kernels import drafting
from tandem.kernels.check import KernelError, _close
from tandem.kernels.interface import Kernels


def check_best_logits(kernels: Kernels[Any], count: int = 16, size: int = 3001) -> None:
    logits = torch.randperm(2 * size).view(2, size) / 64 - 9
    ours = kernels.best_logits(logits.to(kernels.device), count)
    if not all(each.cpu().equal(right) for each, right in zip(ours, drafting.best_logits(logits, count), strict=True)):
        raise KernelError("the highest logits differ from the reference's")


def check_convolution(kernels: Kernels[Any], taps: int = 2) -> None:
    base, both = torch.randn(taps, 304), torch.randn(10, 2, taps, 19)
    for dtype in (kernels.activation_dtype, torch.float32):
        x = torch.randn(10, 304).to(dtype)
        ours = kernels.convolve_blocks(x.to(kernels.device), base.to(kernels.device), both.to(kernels.device)[:, 1], 5)
        _close("a convolution along a block", ours, drafting.convolve_blocks(x.float(), base, both[:, 1], 5))
