"""Prefill attention on a GPU, at real models' shapes, against torch's own attention in float32."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support.kernels.cuda_kernels import launcher
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.attention import kv_cache
from tandem.kernels.ops.attention.interface import AttentionMask

pytestmark = pytest.mark.gpu

SHAPES = {  # query heads, KV heads, head size
    "qwen3.8-27b": (24, 4, 256),
    "gemma4-global": (16, 2, 512),
    "qwen3-8b": (32, 8, 128),
    "smollm2": (9, 3, 64),
}
RUNS = {"long": [(4001, 700), (0, 333)], "short turn": [(9000, 21)], "first tokens": [(0, 3)]}  # start, count


def worst_error(shape, runs, cache_type="f16", mask=AttentionMask()):  # noqa: B008
    (heads, key_heads, size), pages = SHAPES[shape], max(map(sum, runs)) // PAGE_TOKENS + 1
    torch.manual_seed(0)
    table = torch.randperm(len(runs) * pages, dtype=torch.int32).view(len(runs), pages)
    cache = kv_cache.CACHE_TYPES[cache_type].zeros(table.numel(), key_heads, size, torch.device("cpu"))
    cache.view(torch.uint8).fill_(255)  # Whatever is not written is NaN.
    for own, length in zip(table.long(), map(sum, runs), strict=True):
        places = torch.arange(length)
        entries = torch.randn(length, 2, key_heads, size)
        entries[:, 0] *= torch.linspace(0.5, 3, length)[:, None, None]  # The best score keeps rising.
        kv_cache.write(cache, own[places // PAGE_TOKENS], places % PAGE_TOKENS, entries)
    counts = [count for _, count in runs]
    positions = torch.cat([torch.arange(start, start + count) for start, count in runs])
    slots = torch.arange(len(runs)).repeat_interleave(torch.tensor(counts))
    spans = torch.tensor([(sum(counts[:i]), count) for i, count in enumerate(counts)])
    batch = Batch(*(each.int().cuda() for each in (positions, slots, spans, table)), max(counts), False)
    queries = (2 * torch.randn(len(positions), heads, size)).half().cuda()
    ours = (
        CudaKernels(launcher("gpu"))
        .paged_attention(queries.flatten(1), cache.cuda(), batch, size**-0.5, mask)
        .view_as(queries)
    )

    errors = []
    for own, (start, count), query, out in zip(table, runs, queries.split(counts), ours.split(counts), strict=True):
        keys, values = kv_cache.read(cache[own]).cuda().permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : start + count]
        ahead = torch.arange(start + count) - torch.arange(start, start + count)[:, None]
        seen = ((ahead <= 0) | (not mask.causal)) & (-ahead < (mask.window or 1 << 30))
        query = query.float().transpose(0, 1)
        expected = scaled_dot_product_attention(query, keys, values, seen.cuda(), enable_gqa=True).transpose(0, 1)
        errors.append(((out - expected).norm(dim=2) / expected.norm(dim=2)).max())
    return float(torch.stack(errors).max())


@pytest.mark.parametrize("runs", RUNS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_token_and_head_matches_torch(shape, runs):
    assert worst_error(shape, RUNS[runs]) < 3e-3


@pytest.mark.parametrize("cache_type", ["q8_0", "q4_0"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_quantised_cache_is_read_in_place(shape, cache_type):
    assert worst_error(shape, RUNS["long"], cache_type) < 1e-2


@pytest.mark.parametrize("mask", [AttentionMask(window=1024), AttentionMask(window=100, causal=False)], ids=str)
@pytest.mark.parametrize("runs", RUNS)
@pytest.mark.parametrize("shape", ["qwen3.8-27b", "qwen3-8b"])
def test_a_sliding_window_is_applied(shape, runs, mask):
    assert worst_error(shape, RUNS[runs], mask=mask) < 3e-3
