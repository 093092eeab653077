"""Attention sinks, M-RoPE and images whose tokens see each other.

The reference is compared with transformers and torch, and the other backends with the reference.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support.kernels.cuda_kernels import Recorder, emulated, launcher
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.kernels.batch import PAGE_TOKENS
from tandem.kernels.ops.attention.check import check_attention_sinks, check_last_visible, check_mrope, random_cache
from tandem.kernels.ops.attention.interface import CAUSAL, AttentionMask, AttentionParams
from tandem.kernels.ops.check import Check, make_batch
from tandem.kernels.runtime.launch import compile_for

slow = pytest.mark.slow
TABLE = torch.zeros(1, 1, dtype=torch.int32)


@pytest.fixture(scope="module", params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    if request.param == "gpu":
        return CudaKernels(launcher("gpu"))
    return emulated() if request.param == "emulated" else CpuKernels(2)


@pytest.mark.parametrize(
    "check",
    [
        Check(check_attention_sinks, (64, "f16", AttentionMask(128))),
        Check(check_last_visible, (64, "f16", AttentionMask(20))),
        Check(check_mrope, (64, "f16")),
        pytest.param(Check(check_attention_sinks, (64, "q8_0", CAUSAL)), marks=slow),
        pytest.param(Check(check_last_visible, (256, "q4_0", AttentionMask(1024))), marks=slow),
        pytest.param(Check(check_mrope, (256, "q4_0")), marks=slow),
    ],
    ids=lambda check: f"{check.function.__name__}{check.arguments[:2]}",
)
def test_the_backend_matches_the_reference(kernels, check):
    check.run(kernels)


def one_page():
    """Return the queries of 6 heads, a cache of 2 KV heads, and the same as torch's [1, heads, tokens, size]."""
    torch.manual_seed(0)
    queries, cache = torch.randn(PAGE_TOKENS + 1, 6, 32), random_cache("f32", 1, 2, 32)
    return queries.flatten(1), cache, (queries[None, :-1].transpose(1, 2), cache[:, 0], cache[:, 1])


@slow
@pytest.mark.parametrize("invariant", [False, True])
def test_sinks_are_those_of_transformers_gpt_oss(invariant):
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    queries, cache, plain = one_page()
    layer = SimpleNamespace(sinks=3 * torch.randn(6), num_key_value_groups=3, training=False)
    hidden = torch.full((PAGE_TOKENS, PAGE_TOKENS), -torch.inf).triu(1)
    expected, _ = eager_attention_forward(layer, *plain, hidden[None, None], scaling=0.3)
    batch = make_batch([(0, 0, PAGE_TOKENS)], TABLE, invariant)
    ours = ReferenceKernels().paged_attention(queries, cache, batch, 0.3, CAUSAL, layer.sinks)
    torch.testing.assert_close(ours[:-1], expected[0].flatten(1))


@pytest.mark.parametrize("window", [0, 9])
def test_an_images_tokens_see_each_other_only_in_a_sliding_window(window):
    queries, cache, plain = one_page()
    batch, at = make_batch([(0, 0, PAGE_TOKENS)], TABLE, False), torch.arange(PAGE_TOKENS)
    batch = replace(batch, last_visible=batch.positions.index_fill(0, at[10:30], 29))
    seen = at <= at[:, None]
    if window:
        seen[10:30, 10:30] = True
        seen &= at[:, None] - at < window
    expected = scaled_dot_product_attention(*plain, seen, scale=0.3, enable_gqa=True)
    ours = ReferenceKernels().paged_attention(queries, cache, batch, 0.3, AttentionMask(window))
    torch.testing.assert_close(ours[:-1], expected[0].transpose(0, 1).flatten(1))


def test_the_cpu_refuses_a_visible_position_past_the_span():
    queries, cache, _ = one_page()
    batch = make_batch([(0, 0, PAGE_TOKENS)], TABLE, False)
    with pytest.raises(IndexError):
        CpuKernels(1).paged_attention(
            queries, cache, replace(batch, last_visible=batch.positions + 1), 0.3, AttentionMask(9)
        )


@slow
@pytest.mark.parametrize("offset", [None, -30])
def test_mrope_is_that_of_transformers_qwen3_5(offset):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    torch.manual_seed(0)
    rope = qwen.Qwen3_5TextRotaryEmbedding(qwen.Qwen3_5TextConfig())
    batch, queries = make_batch([(0, 40, 5)], TABLE, False), torch.randn(6, 256)
    if offset is None:
        batch = replace(batch, rope_positions=(coordinates := torch.randint(90, (6, 3), dtype=torch.int32)))
    else:
        coordinates = (batch.positions + offset)[:, None].expand(6, 3)
        batch = replace(batch, rope_offsets=torch.tensor([offset], dtype=torch.int32))
    plain = queries[None, None]
    expected, _ = qwen.apply_rotary_pos_emb(plain, plain, *rope(queries, coordinates.T[:, None]))
    ours = ReferenceKernels().rope_and_cache(queries, AttentionParams(1, 0, 256, rope.inv_freq, False), None, batch)
    torch.testing.assert_close(ours[:5], expected[0, 0, :5])


@slow
@pytest.mark.parametrize("gpu", [(8, 6), (8, 9), (9, 0), (12, 0)], ids=str)
def test_the_kernels_compile_for_users_gpus(gpu):
    kernels, cache = CudaKernels(Recorder(gpu)), random_cache("f16", 1, 2, 64)
    heads = AttentionParams(8, 2, 64, torch.ones(16), False)
    for invariant, count in ((True, 5), (False, 5), (False, 1100)):
        batch, queries = make_batch([(0, 0, count)], TABLE, invariant), torch.empty(count + 1, 512).half()
        kernels.paged_attention(queries, cache, batch, 1.0, AttentionMask(128), torch.ones(8))
    kernels.paged_attention(queries, cache, replace(batch, last_visible=batch.positions), 1.0, AttentionMask(128))
    kernels.rope_and_cache(queries, heads, cache, replace(batch, rope_offsets=TABLE[0]))
    kernels.rope_and_cache(queries, heads, cache, replace(batch, rope_positions=TABLE))
    assert all(compile_for(source, gpu).startswith(b"\x7fELF") for source in kernels.launch.sources.values())
