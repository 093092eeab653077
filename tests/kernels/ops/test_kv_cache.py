"""The quantised KV cache types, on every backend."""

import gguf
import numpy as np
import pytest
import torch

from support.kernels.emulator import EmulatedKernels
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.ops.attention import kv_cache
from tandem.kernels.ops.attention.check import check_attention
from tandem.kernels.ops.attention.interface import CAUSAL
from tandem.kernels.ops.check import Check
from tandem.kernels.runtime.launch import Launcher, compile_for

MAKERS = {
    "cpu": lambda: CpuKernels(2),
    "emulated": EmulatedKernels,
    "gpu": lambda: CudaKernels(Launcher(torch.device("cuda", 0))),
}


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_entries_are_rounded_as_the_gguf_package_rounds_them_and_take_as_many_bytes(name):
    entries = torch.randn(3, 2, 5, 96, generator=torch.Generator().manual_seed(0))
    entries[0, 0, 0, :32] = 0
    cache = kv_cache.CACHE_TYPES[name].zeros(4, 5, 96, torch.device("cpu"))
    pages, places = torch.tensor([3, 0, 3]), torch.tensor([63, 0, 7])
    kv_cache.write(cache, pages, places, entries)
    kind = gguf.GGMLQuantizationType[name.upper()]
    blocks = gguf.quantize(entries.numpy(), kind)
    np.testing.assert_array_equal(kv_cache.read(cache)[pages, :, :, places], gguf.dequantize(blocks, kind))
    assert cache.shape[-1] == blocks.shape[-1]


@pytest.mark.parametrize("device", ["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "size"), [("q8_0", 96), ("q4_0", 256)])
def test_attention_reads_and_writes_a_quantised_cache_as_the_reference_does(device, name, size):
    kernels = MAKERS[device]()
    Check(check_attention, (size, False, name, CAUSAL, "plain", 2, 2110 if device == "gpu" else 125)).run(kernels)
    if device == "emulated":
        assert all(compile_for(source, (8, 6)) for source in kernels.launch.sources.values())
