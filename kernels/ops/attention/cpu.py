"""Calls `csrc/rope.h` and `csrc/attention.h`."""

from ctypes import byref

import torch
from torch import Tensor, float32, int32

from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.attention import kv_cache
from tandem.kernels.ops.attention.interface import AttentionMask, AttentionOps, AttentionParams
from tandem.kernels.runtime.cpu_library import CpuLibrary, address_of, c_batch, c_struct

CCache = c_struct(p="data", i="pages heads size bits entry_bytes")
CAttentionParams = c_struct(
    p="inv_freq bias query_norm key_norm rope_positions rope_offsets",
    i="queries pairs interleaved norms_values width",
    d="rope_scale epsilon",
)


class CpuAttention(AttentionOps, CpuLibrary):
    signatures = "rope_and_cache pppppp>b, paged_attention ppippfibippp>b"

    def rope_and_cache(self, qkv: Tensor, heads: AttentionParams, cache: Tensor, batch: Batch) -> Tensor:
        tokens, width, size, pairs = qkv.shape[0], heads.width, heads.head_dim, heads.inv_freq.shape[0]
        if 2 * pairs > size:
            raise ValueError(f"A head of {size} has no room for {pairs} RoPE pairs.")
        described = CAttentionParams(
            address_of(heads.inv_freq, float32, pairs),
            address_of(heads.bias, float32, width),
            address_of(heads.query_norm, float32, size),
            address_of(heads.key_norm, float32, size),
            address_of(batch.rope_positions, int32, tokens, 3),
            address_of(batch.rope_offsets, int32, len(batch.page_table)),
            *(heads.num_heads, pairs, heads.interleaved, heads.value_mode != "plain", width),
            *(heads.rope_scale, heads.epsilon),
        )
        out, spans = torch.empty(tokens, heads.num_heads * size, dtype=float32), c_batch(batch, tokens)
        inputs, pages = address_of(qkv, float32, tokens, width), c_cache(cache, heads.num_kv_heads, size)
        if not self._library.rope_and_cache(self._pool, inputs, byref(described), pages, spans, out.data_ptr()):
            raise IndexError("A token's slot, position or page is outside the cache.")
        return out

    def paged_attention(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, mask: AttentionMask, sinks: Tensor | None = None
    ) -> Tensor:
        tokens, width = q.shape
        keys, size = cache.shape[2], kv_cache.head_size(cache)
        heads = width // size // keys * keys if keys else 0
        out, spans = torch.empty_like(q), c_batch(batch, tokens)
        inputs, pages = address_of(q, float32, tokens, heads * size), c_cache(cache, keys, size)
        rest = address_of(mask.last_visible(batch), int32, tokens), address_of(sinks, float32, heads), out.data_ptr()
        if not self._library.paged_attention(self._pool, inputs, heads, pages, spans, scale, *mask, *rest):
            raise IndexError("A span is outside the batch or the cache, or is not one sequence in order.")
        return out


def c_cache(cache: Tensor, keys: int, size: int) -> object:
    pages, kind = cache.shape[0], kv_cache.type_of(cache)
    entry_bytes = kind.entry_bytes(size)
    address = address_of(cache, kind.dtype, pages, 2, keys, PAGE_TOKENS, entry_bytes // kind.dtype.itemsize)
    return byref(CCache(address, pages, keys, size, kind.bits, entry_bytes))
