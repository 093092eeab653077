"""The layout of the paged KV cache.

A cache is [pages, 2 (keys, values), KV heads, PAGE_TOKENS, items per token], and its dtype identifies its type. The
quantised types round as GGUF's do, with a float16 scale for each 32 values. They store each head's part of a page as
all its codes and then all its scales, so that both can be read with wide, aligned loads.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS

CACHE_BLOCK = 32
# These are the bit offsets of eight 4-bit codes in a word. One mask then extracts two neighbours as a float16 pair.
_NIBBLE_SHIFTS = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32)


@dataclass(frozen=True)
class CacheType:
    dtype: torch.dtype
    bits: int

    @property
    def quantised(self) -> bool:
        return self.bits < 16

    def entry_bytes(self, size: int) -> int:
        return size * self.bits // 8 + self.quantised * 2 * size // CACHE_BLOCK

    def zeros(self, pages: int, heads: int, size: int, device: torch.device) -> Tensor:
        items = self.entry_bytes(size) // self.dtype.itemsize
        return torch.zeros(pages, 2, heads, PAGE_TOKENS, items, dtype=self.dtype, device=device)


CACHE_TYPES = {
    "f32": CacheType(torch.float32, 32),
    "f16": CacheType(torch.float16, 16),
    "q8_0": CacheType(torch.int8, 8),
    "q4_0": CacheType(torch.uint8, 4),
}
_BY_DTYPE = {each.dtype: each for each in CACHE_TYPES.values()}


def type_of(cache: Tensor) -> CacheType:
    return _BY_DTYPE[cache.dtype]


def head_size(cache: Tensor) -> int:
    return cache.shape[-1] * cache.itemsize * CACHE_BLOCK // type_of(cache).entry_bytes(CACHE_BLOCK)


def write(cache: Tensor, pages: Tensor, places: Tensor, entries: Tensor) -> None:
    """Store float32 `entries` [tokens, 2, heads, head_dim], each token at its offset `places` in its page."""
    kind = type_of(cache)
    if not kind.quantised:
        cache[pages, :, :, places] = entries.to(cache.dtype)
        return
    groups = entries.unflatten(-1, (-1, CACHE_BLOCK))
    peaks = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    scales = peaks.abs() / 127 if kind.bits == 8 else peaks / -8
    scaled = (groups * torch.where(scales == 0, 0, 1 / scales)).flatten(-2)
    if kind.bits == 8:
        codes = (scaled + 0.5 * scaled.sign()).to(torch.int8)
    else:
        nibbles = (scaled + 8.5).int().clamp(max=15).unflatten(-1, (-1, 8))
        codes = (nibbles << _NIBBLE_SHIFTS).sum(-1, dtype=torch.int32).view(torch.uint8)
    for plane, values in zip(_planes(cache), (codes, scales[..., 0].half()), strict=True):
        plane[pages, :, :, places] = values


def read(pages: Tensor) -> Tensor:
    """Return the pages as float32 [pages, 2, heads, PAGE_TOKENS, head_dim]."""
    kind = type_of(pages)
    if not kind.quantised:
        return pages.float()
    codes, scales = _planes(pages)
    if kind.bits == 4:
        codes = (codes.contiguous().view(torch.int32)[..., None] >> _NIBBLE_SHIFTS & 15).flatten(-2) - 8
    return (codes.unflatten(-1, (-1, CACHE_BLOCK)) * scales.float()[..., None]).flatten(-2)


def _planes(cache: Tensor) -> tuple[Tensor, Tensor]:
    whole, code_bytes = cache.flatten(-2), PAGE_TOKENS * head_size(cache) * type_of(cache).bits // 8
    codes, scales = whole[..., :code_bytes], whole[..., code_bytes:].view(torch.float16)
    return codes.unflatten(-1, (PAGE_TOKENS, -1)), scales.unflatten(-1, (PAGE_TOKENS, -1))
