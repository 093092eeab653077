"""The CPU's RMS norm, RoPE and attention, compared with the reference."""

import pytest
import torch

from support.kernels.cpu_kernels import MASKS, each_target
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.attention.check import check_attention
from tandem.kernels.ops.attention.interface import CAUSAL, AttentionParams

REFERENCE = ReferenceKernels()
SLOTS, PAGES = 3, 4

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
each_shape = pytest.mark.parametrize(("queries", "keys", "size"), [(9, 3, 64), (2, 2, 128), (7, 1, 22)])


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # On a busy machine, torch's pool makes the reference's small operations crawl.
    yield
    torch.set_num_threads(threads)


def batch_of(*runs, padding=0):
    """Each run is a slot, a first position and a token count."""
    positions, slots, spans = [], [], []
    for slot, first, count in runs:
        spans.append([len(slots), count])
        positions += range(first, first + count)
        slots += [slot] * count
    table = (torch.arange(SLOTS * PAGES) * 5 % (SLOTS * PAGES)).view(SLOTS, PAGES).int()
    lists = positions + [-1] * padding, slots + [0] * padding, [*spans, [0, 0]]
    return Batch(*(torch.tensor(each, dtype=torch.int32) for each in lists), table, max(run[2] for run in runs), True)


def random_cache(keys, size, dtype):
    return torch.randn(SLOTS * PAGES, 2, keys, PAGE_TOKENS, size).to(dtype)


def heads_of(queries, keys, size, plain):
    if plain:
        return AttentionParams(queries, keys, size, 1e4 ** -torch.linspace(0, 1, size // 2), interleaved=True)
    bias, norms = torch.randn((queries + 2 * keys) * size), torch.randn(2, size)
    return AttentionParams(queries, keys, size, torch.rand(size // 4), False, 1.3, bias, *norms, epsilon=0.1)


@each_target
@pytest.mark.parametrize("width", [3, 960, 1001])
@pytest.mark.parametrize("adds", [False, True])
def test_add_rms_norm(target, width, adds):
    start, weight = torch.randn(40, width), torch.randn(width)
    delta = torch.randn(40, width) if adds else None
    ours, theirs = start.clone(), start.clone()
    normed = CpuKernels(3, target).add_rms_norm(ours, delta, weight, 0.01)
    torch.testing.assert_close(normed, REFERENCE.add_rms_norm(theirs, delta, weight, 0.01))
    assert torch.equal(ours, theirs)
    assert torch.equal(CpuKernels(1, target).add_rms_norm(ours[7:8], None, weight, 0.01), normed[7:8])


@each_target
@each_dtype
@each_shape
@pytest.mark.parametrize("plain", [False, True])
def test_rope_and_cache(target, dtype, queries, keys, size, plain):
    heads, batch = heads_of(queries, keys, size, plain), batch_of((2, 50, 30), (0, 255, 1), padding=2)
    qkv, ours = torch.randn(33, (queries + 2 * keys) * size), random_cache(keys, size, dtype)
    theirs, original = ours.clone(), qkv.clone()
    turned = CpuKernels(3, target).rope_and_cache(qkv, heads, ours, batch)
    torch.testing.assert_close(turned[:31], REFERENCE.rope_and_cache(qkv, heads, theirs, batch)[:31])
    torch.testing.assert_close(ours, theirs)
    assert torch.equal(qkv, original)

    before = ours.clone()
    alone = CpuKernels(1, target).rope_and_cache(qkv[20:21], heads, ours, batch_of((2, 70, 1)))
    assert torch.equal(alone, turned[20:21]) and torch.equal(ours, before)


@each_target
def test_cached_values_round_to_the_nearest_half(target):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    values = torch.cat([halves, (halves + halves.roll(1)) / 2, halves * 1.0003, halves * 1.9]).view(64, -1)
    size = values.shape[1]
    cache, qkv = torch.zeros(1, 2, 1, PAGE_TOKENS, size, dtype=torch.float16), values.repeat(1, 3)
    CpuKernels(1, target).rope_and_cache(
        qkv, AttentionParams(1, 1, size, torch.zeros(0), True), cache, batch_of((0, 0, 64))
    )
    torch.testing.assert_close(cache[0, 1, 0], values.half(), atol=0, rtol=0, equal_nan=True)


@each_target
@each_dtype
@each_shape
def test_paged_attention(target, dtype, queries, keys, size):
    batch = batch_of((1, 0, 140), (0, 255, 1), (2, 61, 5), padding=3)
    x, cache = 3 * torch.randn(149, queries * size), random_cache(keys, size, dtype)
    x[140] *= 40  # These scores' exponentials overflow.
    ours = CpuKernels(3, target).paged_attention(x, cache, batch, size**-0.5, CAUSAL)
    torch.testing.assert_close(
        ours[:146], REFERENCE.paged_attention(x, cache, batch, size**-0.5, CAUSAL)[:146], atol=1e-4, rtol=1e-5
    )


@each_target
@each_dtype
@each_shape
def test_a_token_attends_identically_in_any_batch_and_whatever_follows_it(target, dtype, queries, keys, size):
    batch, cache = batch_of((0, 9, 2), (1, 100, 60)), random_cache(keys, size, dtype)
    x, alone, shared = torch.randn(62, queries * size), CpuKernels(1, target), CpuKernels(3, target)
    expected = torch.cat(
        [alone.paged_attention(x[2 + i, None], cache, batch_of((1, 100 + i, 1)), 0.2, CAUSAL) for i in range(60)]
    )
    assert torch.equal(shared.paged_attention(x, cache, batch, 0.2, CAUSAL)[2:], expected)
    cache[batch.page_table[1, 2], :, :, 3:] = torch.nan
    assert torch.equal(shared.paged_attention(x, cache, batch, 0.2, CAUSAL)[2:33], expected[:31])


@pytest.mark.parametrize("run", [(SLOTS, 0, 1), (-1, 0, 1), (0, PAGES * PAGE_TOKENS, 1), (0, 2 * PAGE_TOKENS, 1)])
def test_tokens_outside_the_cache_are_refused(run):
    kernels, cache = CpuKernels(1), random_cache(1, 8, torch.float16)[:10]
    with pytest.raises(IndexError, match="outside"):
        kernels.rope_and_cache(torch.ones(1, 24), heads_of(1, 1, 8, True), cache, batch_of(run))
    with pytest.raises(IndexError, match="outside"):
        kernels.paged_attention(torch.ones(1, 8), cache, batch_of(run), 1.0, CAUSAL)


@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_attention_keeps_within_its_mask(mask):
    check_attention(CpuKernels(2), 64, False, "f16", mask, start=2109)
