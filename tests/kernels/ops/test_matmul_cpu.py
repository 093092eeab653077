"""The CPU's matmuls and embeddings, compared with the gguf package's dequantisation."""

import numpy as np
import pytest
import torch

from support.kernels.cpu_kernels import each_target
from support.models.tiny import dequantised, random_blocks
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor

each_type = pytest.mark.parametrize("name", FORMATS)


def weights(name, rows, columns, seed=0):
    """Return a random quantised matrix, and the gguf package's dequantisation of it."""
    data = random_blocks(name, rows, columns, seed, spread=columns**-0.5)
    dense = dequantised(name, data)
    return QuantTensor(FORMATS[name], torch.from_numpy(data)), torch.from_numpy(dense.astype(np.float64))


def odd_width(name):
    return {1: 203, 32: 224, 64: 192, 128: 384, 256: 768}[FORMATS[name].block]


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def whole_codes(rows, columns):
    """Return activations that rounding to 8 bits does not change, so that only the weights are tested."""
    rng = np.random.default_rng(2)
    codes = rng.integers(-127, 128, (rows, -(-columns // 32), 32))
    codes[..., 5] = 127
    x = codes * 2.0 ** rng.integers(-8, -4, (*codes.shape[:2], 1))
    return torch.tensor(x.reshape(rows, -1)[:, :columns], dtype=torch.float32).contiguous()


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


@each_target
@each_type
def test_embedding_is_the_gguf_packages_dequantisation(target, name):
    kernels, (blocks, dense) = CpuKernels(2, target), weights(name, 37, odd_width(name))
    rows = kernels.embed(kernels.matrix([blocks]), torch.arange(98, 139, dtype=torch.int32), 100)
    assert torch.equal(rows[2:-2].double(), dense)
    assert not rows[:2].any() and not rows[-2:].any()


@each_target
@each_type
@pytest.mark.parametrize(("outputs", "rows"), [(1, 1), (16, 2), (53, 15), (35, 131)])
def test_matmuls_match_the_gguf_packages_dequantisation(target, name, outputs, rows):
    kernels, (blocks, dense) = CpuKernels(2, target), weights(name, outputs, odd_width(name))
    x = whole_codes(rows, blocks.columns)
    assert_close(kernels.linear(x, kernels.matrix([blocks]), False), x.double() @ dense.T)


@each_target
@each_type
def test_only_quantised_types_round_activations(target, name):
    kernels, (blocks, dense) = CpuKernels(1, target), weights(name, 64, 1024)
    x = normal(8, 1024)
    x[0, :64] = 0
    expected = x.double() @ dense.T
    error = (kernels.linear(x, kernels.matrix([blocks]), True) - expected).norm() / expected.norm()
    assert error < (3e-7 if blocks.format.block == 1 or name.startswith("FP8") else 7e-3)


@each_target
def test_extreme_codes_do_not_saturate(target):
    data = np.zeros((2, 34), np.int8)
    data[:, :2].view(np.float16)[:] = 1
    data[:, 2:] = [[-128], [127]]
    kernels = CpuKernels(1, target)
    matrix = kernels.matrix([QuantTensor(FORMATS["Q8_0"], torch.from_numpy(data.view(np.uint8)))])
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 32)
    assert kernels.linear(x, matrix, True).tolist() == [[-520192, 516128], [520192, -516128]]


@each_target
def test_every_half_precision_value_is_read_exactly(target):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(256, 256)
    kernels = CpuKernels(1, target)
    read = kernels.embed(kernels.matrix([QuantTensor(FORMATS["F16"], halves.view(torch.uint8))]), torch.arange(256), 0)
    torch.testing.assert_close(read, halves.float(), atol=0, rtol=0, equal_nan=True)


@each_target
def test_parts_of_different_types_stack_in_the_files_bytes(target):
    parts, dense = zip(*(weights(name, 5 + 7 * i, 256, i) for i, name in enumerate(FORMATS)), strict=True)
    kernels, x = CpuKernels(3, target), whole_codes(7, 256)
    matrix = kernels.matrix(parts)
    assert_close(kernels.linear(x, matrix, True), x.double() @ torch.cat(dense).T)
    assert sum(data.nbytes for data in matrix.data) == sum(part.data.nbytes for part in parts)


@each_target
@pytest.mark.parametrize("names", [("Q4_K", "Q6_K"), ("F32", "Q8_0"), ("BF16", "F16")])
def test_gated_matmul(target, names):
    (gate, dense_gate), (up, dense_up) = (weights(name, 45, 512, i) for i, name in enumerate(names))
    kernels, x = CpuKernels(2, target), whole_codes(140, 512)
    x[0] *= 64  # This makes e^x overflow.
    expected = torch.nn.functional.silu(x.double() @ dense_gate.T) * (x.double() @ dense_up.T)
    assert_close(kernels.gated_linear(x, kernels.gated_matrix(gate, up), False), expected, 2e-4)


@each_target
@each_type
def test_a_token_has_the_same_bits_in_any_batch_and_on_any_threads(target, name):
    parts = [weights(name, 150, odd_width(name), seed)[0] for seed in (0, 1)]
    alone, shared, x = CpuKernels(1, target), CpuKernels(3, target), normal(135, odd_width(name))
    matrix = shared.gated_matrix(*parts)
    for matmul in (CpuKernels.linear, CpuKernels.gated_linear):
        expected = torch.cat([matmul(alone, row[None], matrix, True) for row in x])
        for rows in (1, 2, 3, 7, 13, 135):
            assert torch.equal(matmul(shared, x[-rows:], matrix, True), expected[-rows:])


def test_a_nan_affects_only_its_own_token():
    kernels, x = CpuKernels(1), normal(3, 64)
    x[1, 40] = torch.nan
    out = kernels.linear(x, kernels.matrix([weights("Q4_0", 20, 64)[0]]), True)
    assert out[1].isnan().all() and out[::2].isfinite().all()


@pytest.mark.parametrize(("outputs", "columns", "rows"), [(0, 64, 2), (20, 0, 2), (20, 64, 0)])
def test_an_empty_slice_gives_zeros(outputs, columns, rows):
    kernels = CpuKernels(2)
    blocks = QuantTensor(FORMATS["Q8_0"], torch.zeros(outputs, columns // 32 * 34, dtype=torch.uint8))
    x, zeros = torch.ones(rows, columns), torch.zeros(rows, outputs)
    assert torch.equal(kernels.linear(x, kernels.matrix([blocks]), True), zeros)
    assert torch.equal(kernels.gated_linear(x, kernels.gated_matrix(blocks, blocks), True), zeros)


@pytest.mark.parametrize("x", [torch.ones(2, 32), torch.ones(2, 64).half(), torch.ones(64, 2).T])
def test_unsuitable_activations_are_refused(x):
    kernels = CpuKernels(1)
    with pytest.raises(ValueError, match=r"contiguous CPU tensor of torch.float32 \[2, 64\]"):
        kernels.linear(x, kernels.matrix([weights("Q8_0", 4, 64)[0]]), True)
