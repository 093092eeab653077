"""Compares a backend's RoPE and paged attention with the reference."""

from dataclasses import replace

import torch
from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS, Batch, to_device
from tandem.kernels.ops.attention import kv_cache
from tandem.kernels.ops.attention.interface import CAUSAL, AttentionMask, AttentionOps, AttentionParams, ValueMode
from tandem.kernels.ops.attention.kv_cache import CACHE_TYPES
from tandem.kernels.ops.attention.reference import ReferenceAttention
from tandem.kernels.ops.check import make_batch, require_close, require_invariant

_REFERENCE = ReferenceAttention()


def check_attention(
    kernels: AttentionOps,
    size: int = 128,
    interleaved: bool = False,
    cache_type: str = "f16",
    mask: AttentionMask = CAUSAL,
    values: ValueMode = "plain",
    group: int = 3,
    start: int = 2110,
) -> None:
    """Run an old and a new sequence through prefill, and then through verification with padding."""
    keys, pages = 2, start // PAGE_TOKENS + 2
    bias, norms = torch.randn((group + 2) * keys * size), torch.randn(2, size)
    inv_freq = 0.7 ** torch.arange(size * 3 // 8)
    heads = AttentionParams(group * keys, keys, size, inv_freq, interleaved, 1.1, bias, *norms)
    heads = replace(heads, value_mode=values)
    heads = replace(heads, bias=bias[: heads.width])
    page_table = torch.randperm(2 * pages, dtype=torch.int32).view(2, pages)
    cache = kv_cache.CACHE_TYPES[cache_type].zeros(2 * pages, keys, size, _REFERENCE.device)
    places = torch.arange(2 * pages * PAGE_TOKENS)
    kv_cache.write(cache, places // PAGE_TOKENS, places % PAGE_TOKENS, torch.randn(len(places), 2, keys, size))
    our_cache, our_heads = cache.to(kernels.device, copy=True), to_device(heads, kernels.device)

    def ours(qkv: Tensor, batch: Batch) -> Tensor:
        batch = to_device(batch, kernels.device)
        queries = kernels.rope_and_cache(qkv.to(kernels.device), our_heads, our_cache, batch)
        return kernels.paged_attention(queries, our_cache, batch, size**-0.5, mask)

    for invariant, counts in ((False, (3, 30)), (True, (7, 2))):
        batch = make_batch([(1, start, counts[0]), (0, mask.first, counts[1])], page_table, invariant)
        qkv, real = torch.randn(len(batch.slots), heads.width), slice(sum(counts))
        queries = _REFERENCE.rope_and_cache(qkv, heads, cache, batch)
        attended = ours(qkv, batch)
        require_close("the KV cache", kv_cache.read(our_cache.cpu()), kv_cache.read(cache))
        cache.copy_(our_cache)  # A value halfway between two codes may have been rounded either way.
        expected = _REFERENCE.paged_attention(queries, cache, batch, size**-0.5, mask)
        require_close("attention", attended[real], expected[real])
    for row in (1, 6) if mask.causal else ():
        alone = ours(qkv[[row, row]], make_batch([(1, start + row, 1)], page_table, True))
        require_invariant("attention", alone[0], attended[row])


def check_query_rope(kernels: AttentionOps, size: int, cache_type: str, values: ValueMode) -> None:
    inv_freq = 0.7 ** torch.arange(size // 2)
    heads = AttentionParams(3, 0, size, inv_freq, False, query_norm=torch.randn(size), value_mode=values)
    batch, projected = make_batch([(0, 41, 2)], torch.zeros(1, 1, dtype=torch.int32), True), torch.randn(3, heads.width)
    cache, device = CACHE_TYPES[cache_type].zeros(1, 0, size, kernels.device), kernels.device
    ours = kernels.rope_and_cache(projected.to(device), to_device(heads, device), cache, to_device(batch, device))
    require_close("RoPE without keys", ours[:2], _REFERENCE.rope_and_cache(projected, heads, cache, batch)[:2])
