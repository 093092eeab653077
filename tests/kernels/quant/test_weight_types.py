"""The weight formats' special cases: per-matrix scales, and numbers at the edge of a format's range."""

import functools

import numpy as np
import pytest
import torch

from support.kernels.emulator import EmulatedKernels
from support.models.tiny import dequantised, random_blocks
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor
from tandem.kernels.runtime.launch import Launcher

MAKERS = {
    "reference": ReferenceKernels,
    "cpu": lambda: CpuKernels(1),
    "emulated": EmulatedKernels,
    "gpu": lambda: CudaKernels(Launcher(torch.device("cuda", 0))),
}
CUDA = ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)]
on_cuda, anywhere = pytest.mark.parametrize("kind", CUDA), pytest.mark.parametrize("kind", ["reference", "cpu", *CUDA])
each_scaled_type = pytest.mark.parametrize("name", ["NVFP4", "F8_E4M3"])


@functools.cache
def kernels_of(kind):
    return MAKERS[kind]()


def both(name, data, scale=1.0):
    return QuantTensor(FORMATS[name], torch.from_numpy(data), scale), torch.from_numpy(dequantised(name, data)) * scale


def scaled(name, rows, scale):
    """Return a matrix as converters make it. The blocks use their format's whole range, and the scale is tiny."""
    return both(name, random_blocks(name, rows, 512, rows, spread=600 if name == "NVFP4" else 100), scale)


def values(kind, blocks):
    kernels = kernels_of(kind)
    if kind in ("emulated", "gpu"):
        return kernels.matrix([blocks]).dequantise().cpu().float()
    return kernels.embed(kernels.matrix([blocks]), torch.arange(blocks.rows, dtype=torch.int32), 0)


def with_each_scale_byte(name, scale_bytes):
    data = random_blocks(name, len(scale_bytes), FORMATS[name].block)
    data[:, : 4 if name == "NVFP4" else 1] = np.array(scale_bytes)[:, None]
    return data


def assert_close(ours, expected, kind):
    """Compare each output separately, so that a part with a small scale counts as much as any."""
    errors = (ours.cpu().float() - expected).norm(dim=0) / expected.norm(dim=0)
    assert errors.max() < (0.05 if kind == "cpu" else 0.004)  # The CPU rounds activations to 8 bits.


@pytest.mark.parametrize("name", FORMATS)
def test_the_reference_reads_the_gguf_packages_values(name):
    blocks, expected = both(name, random_blocks(name, 64, 1024))
    assert blocks.dequantise().equal(expected)


@anywhere
@each_scaled_type
def test_stacked_interleaved_and_embedded_parts_keep_their_own_scales(kind, name):
    kernels = kernels_of(kind)
    x = torch.randn(70, 512, generator=torch.Generator().manual_seed(0)).half().float()
    ours = x.to(kernels.device, kernels.activation_dtype)
    # The first two share a tile.
    parts, dense = zip(scaled(name, 5, 3e-5), scaled(name, 24, 2e-6), scaled(name, 24, -1e-4), strict=True)
    stack, gated = kernels.matrix(parts), kernels.gated_matrix(*parts[1:])
    for tokens in (8, 70):
        assert_close(kernels.linear(ours[:tokens], stack, False), x[:tokens] @ torch.cat(dense).T, kind)
    expected = torch.nn.functional.silu(x @ dense[1].T) * (x @ dense[2].T)
    for tokens in (16, 70):
        assert_close(kernels.gated_linear(ours[:tokens], gated, False), expected[:tokens], kind)
    tokens = torch.arange(5, dtype=torch.int32, device=kernels.device)
    assert_close(kernels.embed(kernels.matrix(parts[:1]), tokens, 0).T, dense[0].T, kind)


def test_only_types_that_can_keep_a_scale_take_one():
    with pytest.raises(ValueError, match="Q4_0 matrix cannot have a scale"):
        both("Q4_0", random_blocks("Q4_0", 1, 32), 0.5)


@anywhere
def test_every_nvfp4_scale_byte_is_read_exactly(kind):
    blocks, expected = both("NVFP4", with_each_scale_byte("NVFP4", range(256)))
    assert values(kind, blocks).equal(expected)


@anywhere
def test_every_fp8_number_is_read_exactly(kind):
    data = np.arange(256, dtype=np.uint8).reshape(4, 64)
    if kind in ("emulated", "gpu"):
        data[data & 127 == 127] = 0
    blocks, expected = both("F8_E4M3", data)
    torch.testing.assert_close(values(kind, blocks), expected, rtol=0, atol=0, equal_nan=True)


@anywhere
def test_mxfp4_exponents_are_exact_as_far_as_the_devices_numbers_reach(kind):
    narrow = kind in ("emulated", "gpu")
    blocks, expected = both("MXFP4", with_each_scale_byte("MXFP4", range(135 if narrow else 252)))
    torch.testing.assert_close(values(kind, blocks), expected, rtol=0, atol=6 * 2**-25 if narrow else 0)


@on_cuda
@pytest.mark.parametrize(
    ("name", "byte", "scale"),
    [("MXFP4", 135, 1), ("NVFP4", 126, 25), ("F8_E4M3", 126, 150), ("F8_E4M3", 1, 300), ("F8_E4M3", 255, 1)],
)
def test_numbers_that_half_precision_cannot_hold_are_refused(kind, name, byte, scale):
    blocks, _ = both(name, np.tile(with_each_scale_byte(name, [byte]), 8), scale)
    with pytest.raises(ValueError, match=f"{name} weight is not a number, or too large"):
        kernels_of(kind).matrix([blocks])
