"""Reads bit fields from uint8 tensors of [blocks, bytes]."""

import torch
from torch import Tensor


def fields(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """Unpack bit fields. Each `run` bytes hold `run` values in their lowest `bits`, the next `run` above, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)


def single(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 4].clone(memory_format=torch.contiguous_format).view(torch.float32)


def half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()
