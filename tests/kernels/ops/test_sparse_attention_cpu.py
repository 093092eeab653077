"""The compiled sparse attention of CPU workers."""

import pytest
import torch

from support.kernels.cpu_kernels import each_target
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.ops.attention.kv_cache import CACHE_TYPES
from tandem.kernels.ops.check import Check, make_batch
from tandem.kernels.ops.sparse_attention.check import check_sparse_attention


@each_target
@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_it_matches_the_reference(cache_type, target):
    Check(check_sparse_attention, (64, cache_type, 37, 5)).run(CpuKernels(2, target))


@pytest.mark.parametrize(("position", "block"), [(64, 0), (20, 5), (20, -1)])
def test_a_token_or_a_block_outside_the_cache_is_refused(position, block):
    cache = CACHE_TYPES["f16"].zeros(1, 1, 64, torch.device("cpu"))
    batch, selected = make_batch([(0, position, 1)], torch.zeros(1, 1).int(), True), torch.full((2, 1), block).int()
    with pytest.raises(IndexError, match="outside the cache"):
        CpuKernels(1).sparse_attention(torch.zeros(2, 64), cache, selected, batch, 1.0)
