"""Matrices with `input_columns`, compared with the same weights moved back to the input's order."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu

from support.kernels.cuda_kernels import emulated, error, inputs, launcher, weights
from support.kernels.experts import INNER, TYPES
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.kernels.ops.moe.interface import LocalExperts, Routes
from tandem.kernels.quant.streaming import LazyQuantTensor

COLUMNS = 256
MAKERS = {
    "reference": ReferenceKernels,
    "cpu": lambda: CpuKernels(1),
    "emulated": emulated,
    "gpu": lambda: CudaKernels(launcher("gpu")),
}


@pytest.fixture(params=["reference", "cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request):
    return MAKERS[request.param]()


def order(seed):
    return torch.randperm(COLUMNS, generator=torch.Generator().manual_seed(seed)).int()


def reordered(rows, columns, seed=0, name="INT4_G128"):
    """Return a lazy matrix with these input columns, and its weights in the input's order."""
    blocks, stored = weights(name, rows, COLUMNS, seed)
    lazy = LazyQuantTensor.of(blocks.format, rows, COLUMNS, blocks.copy_rows, input_columns=columns)
    places = columns.view(-1, COLUMNS).long()
    return lazy, torch.empty_like(stored).scatter_(1, places.repeat_interleave(rows // len(places), 0), stored)


def on(kernels, x):
    return x.to(kernels.device, kernels.activation_dtype)


def test_each_part_of_a_stack_takes_the_input_in_its_own_order(kernels):
    stack = [reordered(16, order(0)), reordered(8, order(0), 1), weights("INT4_G128", 8, COLUMNS, 2)]
    parts, dense = zip(*stack, reordered(24, order(1), 3), strict=True)
    x = inputs(5, COLUMNS)
    assert error(kernels.linear(on(kernels, x), kernels.matrix(parts), True), x.float() @ torch.cat(dense).T) < 0.01


def test_a_gated_matrix_takes_the_input_in_its_order(kernels):
    (gate, gates), (up, ups), x = reordered(24, order(0)), reordered(24, order(0), 1), inputs(5, COLUMNS)
    ours = kernels.gated_linear(on(kernels, x), kernels.gated_matrix(gate, up), True)
    assert error(ours, silu(x.float() @ gates.T) * (x.float() @ ups.T)) < 0.02


def test_a_borrowed_matrix_keeps_its_order(kernels):
    (blocks, dense), x = reordered(16, order(0)), inputs(5, COLUMNS)
    borrowed = kernels.matrix_from_packed(kernels.packed(kernels.matrix([blocks])), blocks)
    assert error(kernels.linear(on(kernels, x), borrowed, True), x.float() @ dense.T) < 0.01


def test_each_expert_takes_the_input_in_its_own_order(kernels):
    orders, x = torch.stack([order(seed) for seed in range(3)]), inputs(4, COLUMNS)
    stacks = [reordered(3 * INNER, orders, seed, TYPES[seed]) for seed in (0, 1)] + [
        weights(TYPES[2], 3 * COLUMNS, INNER)
    ]
    experts = kernels.register_experts(LocalExperts(range(1, 4), *(kernels.matrix([each]) for each, _ in stacks)), 2)
    ids, shares = torch.tensor([[1, 3], [0, 2], [3, 4], [-1, -1]], dtype=torch.int32), torch.full((4, 2), 0.5)
    ours = kernels.fused_moe(on(kernels, x), Routes(ids.to(kernels.device), shares.to(kernels.device)), experts, True)
    gate, up, down = (dense.unflatten(0, (3, -1)).mT for _, dense in stacks)
    chosen = (ids[None] == torch.arange(1, 4)[:, None, None]).sum(2, keepdim=True) / 2
    assert error(ours, (chosen * (silu(x.float() @ gate) * (x.float() @ up) @ down)).sum(0)) < 0.03


def test_orders_that_cannot_be_applied_are_refused():
    kernels, first, second = ReferenceKernels(), reordered(32, order(0))[0], reordered(32, order(1))[0]
    with pytest.raises(ValueError, match="same activation order"):
        kernels.gated_matrix(first, second)
    with pytest.raises(ValueError, match="grouped matrix cannot"):
        kernels.grouped_matrix(first, 1)
    with pytest.raises(ValueError, match="embedding cannot"):
        kernels.embed(kernels.matrix([first]), torch.zeros(1).int(), 0)
    with pytest.raises(ValueError, match="must be folded"):
        kernels.register_experts(LocalExperts(range(1), *[kernels.matrix([first])] * 3), 1)
    for columns in (order(0) + 1, order(0) - 1, order(0)[1:]):
        with pytest.raises(ValueError, match="a column of the input for each of its 256 columns"):
            replace(first, input_columns=columns)
