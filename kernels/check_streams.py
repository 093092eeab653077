"""Compares a device's operations around DeepSeek-V4's attention with the reference, as `check.py` does the others."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.check import _REFERENCE, KernelError, _batch, _close, _random_blocks, _same
from tandem.kernels.interface import SILU, STREAMS, Kernels, Mixing, Scoring, moved


def check_streams(kernels: Kernels[Any], width: int = 1120) -> None:
    """Two branches and the head, as a model runs them; and then what ends a tier."""
    rows = 11
    start, terms, norm = torch.randn(rows, STREAMS * width), torch.randn(2, rows, width), torch.rand(width) + 0.5

    def mixing(weights: int, scales: int) -> Mixing:
        projection = torch.randn(weights, STREAMS * width) * width**-0.5
        return Mixing(projection, torch.rand(scales) + 0.5, torch.randn(weights), rounds=3, floor=0.01, epsilon=0.1)

    mixings = mixing(24, 3), mixing(24, 3), mixing(4, 1)

    def run(on: Kernels[Any], part: slice) -> list[Tensor]:
        streams, added, results = start[part].to(on.device, copy=True), [each[part].to(on.device) for each in terms], []
        shares = None
        for count, each in enumerate(mixings):
            x, shares = on.read_streams(streams, added[:count], shares, moved(each, on.device), norm.to(on.device))
            results += [x, shares] if count < 2 else [x]
        on.write_streams(streams, added[:1], results[1])
        return [*results, streams]

    for ours, alone, expected in zip(
        run(kernels, slice(rows)), run(kernels, slice(9, 10)), run(_REFERENCE, slice(rows)), strict=True
    ):
        _close("a hyper-connection", ours, expected)
        _same("a hyper-connection", alone, ours[9:10])


def check_scoring(kernels: Kernels[Any], experts: int = 70, chosen: int = 6) -> None:
    """A row of ties, rows far from zero, and padding that holds no numbers. Then a limited activation."""
    logits, biases = 2 * torch.randn(5, experts), (torch.randn(experts) * 2).round() / 4
    logits[1], logits[2], logits[3], logits[4] = 0, logits[2] + 100, logits[3] - 10, torch.nan
    batch = _batch([(0, 3, 4)], torch.zeros(1, 1, dtype=torch.int32), True)
    batch = replace(batch, tokens=torch.tensor([8, 0, 3, 8, 0], dtype=torch.int32))
    table = torch.rand(9, experts).argsort()[:, :chosen].int()
    for scoring in Scoring(chosen, 1.5, biases=biases), Scoring(chosen, 1.5, table=table):
        device = kernels.device
        ours = kernels.route_by_scores(logits.to(device), moved(scoring, device), moved(batch, device))
        expected = _REFERENCE.route_by_scores(logits, scoring, batch)
        if not ours.choices.cpu().equal(expected.choices):
            raise KernelError("routing by scores chooses other experts than the reference")
        _close("the experts' weights", ours.weights, expected.weights)
    both, limited = 2 * torch.randn(3, 2 * 288), SILU._replace(limit=1.5)
    _close("a limited gate", kernels.activate(both.to(kernels.device), limited), _REFERENCE.activate(both, limited))


def check_grouped_products(kernels: Kernels[Any], name: str, columns: int = 2304) -> None:
    groups = 3
    blocks = _random_blocks(name, groups * 64, columns)
    x = (torch.randn(groups, 65, columns) / blocks.dequantise().norm(dim=1).mean()).to(kernels.activation_dtype)
    weight, what = kernels.grouped_matrix(blocks, groups), f"a grouped {name} product"
    expected = _REFERENCE.grouped_linear(x.float(), _REFERENCE.grouped_matrix(blocks, groups), False)

    def ours(part: slice, invariant: bool) -> Tensor:
        return kernels.grouped_linear(x[:, part].contiguous().to(kernels.device), weight, invariant)

    few = ours(slice(11), True)
    _close(what, few, expected[:11])
    _same(what, ours(slice(9, 10), True), few[9:10])
    _close(f"{what} in prefill", ours(slice(65), False), expected)
