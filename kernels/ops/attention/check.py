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
    cache = random_cache(cache_type, 2 * pages, keys, size)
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


def check_mrope(kernels: AttentionOps, size: int, cache_type: str) -> None:
    """Rotate by three coordinates in prefill, and by each slot's offset in decode."""
    heads = AttentionParams(3, 1, size, 0.7 ** torch.arange(size // 4), False)
    page_table, device = torch.tensor([[2, 0], [1, 3]], dtype=torch.int32), kernels.device
    prefill, decode = (make_batch([(1, 60, 7), (0, 9, 2)], page_table, invariant) for invariant in (False, True))
    for batch in (
        replace(prefill, rope_positions=torch.randint(60, (10, 3), dtype=torch.int32)),
        replace(decode, rope_offsets=torch.tensor([-4, -37], dtype=torch.int32)),
    ):
        qkv, cache = torch.randn(10, heads.width), CACHE_TYPES[cache_type].zeros(4, 1, size, _REFERENCE.device)
        our_cache = cache.to(device, copy=True)
        ours = kernels.rope_and_cache(qkv.to(device), to_device(heads, device), our_cache, to_device(batch, device))
        require_close("M-RoPE", ours[:9], _REFERENCE.rope_and_cache(qkv, heads, cache, batch)[:9])
        # A value halfway between two codes may be rounded either way, which shows among so few entries.
        require_close("the KV cache under M-RoPE", kv_cache.read(our_cache.cpu()), kv_cache.read(cache), 3e-2)


def check_attention_sinks(kernels: AttentionOps, size: int, cache_type: str, mask: AttentionMask) -> None:
    """Run prefill and decode. Hopper splits the keys of a short prefill, and not those of a long one."""
    sinks = 3 + 2 * torch.randn(8)
    for invariant, count in ((True, 5), (False, 5), (False, 1100 if kernels.device.type == "cuda" else 20)):
        pages = (150 + count) // PAGE_TOKENS + 1
        page_table = torch.randperm(2 * pages, dtype=torch.int32).view(2, pages)
        batch = make_batch([(1, 150, count), (0, mask.first, 2)], page_table, invariant)
        require_close("attention with sinks", *_attend_on_both(kernels, size, cache_type, batch, mask, sinks))


def check_last_visible(kernels: AttentionOps, size: int, cache_type: str, mask: AttentionMask) -> None:
    """Let the tokens of three images see each other. The first image crosses a page and several query tiles."""
    batch = make_batch([(1, 100, 50), (0, 0, 9)], torch.randperm(6, dtype=torch.int32).view(2, 3), False)
    last_visible = batch.positions.clone()
    for first, last in ((3, 40), (44, 49), (51, 55)):
        last_visible[first:last] = batch.positions[last]
    batch = replace(batch, last_visible=last_visible)
    require_close("attention within an image", *_attend_on_both(kernels, size, cache_type, batch, mask, None))


def random_cache(cache_type: str, pages: int, kv_heads: int, size: int) -> Tensor:
    cache = CACHE_TYPES[cache_type].zeros(pages, kv_heads, size, _REFERENCE.device)
    places = torch.arange(pages * PAGE_TOKENS)
    kv_cache.write(cache, places // PAGE_TOKENS, places % PAGE_TOKENS, torch.randn(len(places), 2, kv_heads, size))
    return cache


def _attend_on_both(
    kernels: AttentionOps, size: int, cache_type: str, batch: Batch, mask: AttentionMask, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the backend's and the reference's results for 8 query heads and 2 KV heads, without the padding."""
    cache, device = random_cache(cache_type, batch.page_table.numel(), 2, size), kernels.device
    queries, scale = torch.randn(len(batch.slots), 8 * size).half().float(), size**-0.5
    inputs = queries.to(device, kernels.activation_dtype), cache.to(device), to_device(batch, device)
    ours = kernels.paged_attention(*inputs, scale, mask, None if sinks is None else sinks.to(device))
    return ours[:-1], _REFERENCE.paged_attention(queries, cache, batch, scale, mask, sinks)[:-1]
