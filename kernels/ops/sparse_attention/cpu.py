"""Calls `csrc/sparse_attention.h`. The indexer is cheap, and runs the reference."""

import torch
from torch import Tensor, float32, int32

from tandem.kernels.batch import Batch
from tandem.kernels.ops.attention import kv_cache
from tandem.kernels.ops.attention.cpu import c_cache
from tandem.kernels.ops.sparse_attention.reference import ReferenceSparseAttention
from tandem.kernels.runtime.cpu_library import CpuLibrary, address_of, c_batch


class CpuSparseAttention(ReferenceSparseAttention, CpuLibrary):
    signatures = "sparse_attention ppipppifp>b"

    def sparse_attention(self, q: Tensor, cache: Tensor, selected: Tensor, batch: Batch, scale: float) -> Tensor:
        tokens, top_k, kv_heads, size = len(q), selected.shape[1], cache.shape[2], kv_cache.head_size(cache)
        if size % 64:
            raise ValueError(f"Sparse attention needs a head size that is a multiple of 64, not {size}.")
        heads, out = q.shape[1] // size // kv_heads * kv_heads, torch.zeros_like(q)
        inputs = address_of(q, float32, tokens, heads * size), heads, c_cache(cache, kv_heads, size)
        blocks = c_batch(batch, tokens), address_of(selected, int32, tokens, top_k), top_k
        if not self._library.sparse_attention(self._pool, *inputs, *blocks, scale, out.data_ptr()):
            raise IndexError("A token or a selected block is outside the cache.")
        return out
