"""Compares a backend's matmuls and embeddings with the reference."""

from typing import Any

import torch
from torch import Tensor

from tandem.kernels.ops.activation.interface import Activation
from tandem.kernels.ops.check import require_close, require_invariant
from tandem.kernels.ops.matmul.interface import MatmulOps
from tandem.kernels.ops.matmul.reference import ReferenceMatmul
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import FLOATS, QuantTensor

_INT8_TOLERANCE = 3e-2  # Rounding both operands gives 1e-2, and a gate raises that by half.
_REFERENCE = ReferenceMatmul()


def check_matmul(kernels: MatmulOps[Any], name: str) -> None:
    columns = {256: 2304, 128: 1152, 64: 1088}.get(FORMATS[name].block, 1120)
    gate, up = random_weight(name, 24, columns), random_weight(name, 24, columns)
    x = (torch.randn(65, columns) / gate.dequantise().norm(dim=1).mean()).to(kernels.activation_dtype)
    on_device, weight, both = x.to(kernels.device), kernels.matrix([gate]), kernels.gated_matrix(gate, up)
    expected = _REFERENCE.linear(x.float(), (gate,), False)
    few = kernels.linear(on_device[:7], weight, True)
    require_close(f"a {name} matmul", few, expected[:7])
    require_invariant(f"a {name} matmul", kernels.linear(on_device[5:6], weight, True), few[5:6])
    require_close(f"a {name} matmul in prefill", kernels.linear(on_device, weight, False), expected)
    expected = _REFERENCE.gated_linear(x.float(), (gate, up), False)
    require_close(f"a gated {name} matmul", kernels.gated_linear(on_device[:11], both, True), expected[:11])
    require_close(f"a gated {name} matmul in prefill", kernels.gated_linear(on_device, both, False), expected)
    tokens = torch.tensor([3, 100, 109, 123, 124], dtype=torch.int32)
    embedded = kernels.embed(weight, tokens.to(kernels.device), 100)
    require_close(f"a {name} embedding", embedded, _REFERENCE.embed((gate,), tokens, 100))


def check_embed_runs(kernels: MatmulOps[Any], name: str) -> None:
    table, tokens = random_weight(name, 4 * 21, 256), torch.tensor([99, 100, 103, 101, 104], dtype=torch.int32)
    ours = kernels.embed_runs(kernels.matrix([table]), tokens.to(kernels.device), 100, 21)
    expected = torch.nn.functional.pad(table.dequantise().view(4, -1), (0, 0, 1, 1))[tokens - 99]
    require_close(f"a {name} embedding in runs", ours, expected)


def check_int8_matmul(kernels: MatmulOps[Any], name: str) -> None:
    """Use sizes just above those that keep 16-bit operands."""
    gate, up = random_weight(name, 520, 512), random_weight(name, 520, 512)
    x = (torch.randn(257, 512) / gate.dequantise().norm(dim=1).mean()).to(kernels.activation_dtype)
    ours = kernels.linear(x.to(kernels.device), kernels.matrix([gate, up]), False)
    require_close(f"an int8 {name} matmul", ours, _REFERENCE.linear(x.float(), (gate, up), False), _INT8_TOLERANCE)
    ours = kernels.gated_linear(x.to(kernels.device), kernels.gated_matrix(gate, up), False)
    expected = _REFERENCE.gated_linear(x.float(), (gate, up), False)
    require_close(f"a gated int8 {name} matmul", ours, expected, _INT8_TOLERANCE)


def check_gated_matmul(kernels: MatmulOps[Any], types: tuple[str, str], activation: Activation) -> None:
    """`types` names the formats of gate and up."""
    gate, up = (random_weight(name, 24, 512) for name in types)
    x = (torch.randn(65, 512) / gate.dequantise().norm(dim=1).mean()).to(kernels.activation_dtype)
    both, what = kernels.gated_matrix(gate, up, activation), f"the activation of a {'/'.join(types)} matmul"
    expected = _REFERENCE.gated_linear(x.float(), _REFERENCE.gated_matrix(gate, up, activation), False)
    require_close(what, kernels.gated_linear(x[:11].to(kernels.device), both, True), expected[:11])
    require_close(f"{what} in prefill", kernels.gated_linear(x.to(kernels.device), both, False), expected)


def check_grouped_matmul(kernels: MatmulOps[Any], name: str, columns: int = 2304) -> None:
    groups = 3
    blocks = random_weight(name, groups * 64, columns)
    x = (torch.randn(groups, 65, columns) / blocks.dequantise().norm(dim=1).mean()).to(kernels.activation_dtype)
    weight, what = kernels.grouped_matrix(blocks, groups), f"a grouped {name} matmul"
    expected = _REFERENCE.grouped_linear(x.float(), _REFERENCE.grouped_matrix(blocks, groups), False)

    def ours(part: slice, invariant: bool) -> Tensor:
        return kernels.grouped_linear(x[:, part].contiguous().to(kernels.device), weight, invariant)

    few = ours(slice(11), True)
    require_close(what, few, expected[:11])
    require_invariant(what, ours(slice(9, 10), True), few[9:10])
    require_close(f"{what} in prefill", ours(slice(65), False), expected)


def random_weight(name: str, rows: int, columns: int) -> QuantTensor:
    form = FORMATS[name]
    scale = float(torch.rand(())) + 0.1 if form.scaled else 1.0
    if name in FLOATS:
        return QuantTensor(form, torch.randn(rows, columns).to(FLOATS[name]).view(torch.uint8), scale)
    # Random blocks whose scales are moderate are kept. So this need not know where each format stores its scales.
    draws = QuantTensor(form, torch.randint(256, (4096, form.block_bytes), dtype=torch.uint8))
    peaks = draws.dequantise().abs().amax(1)
    moderate = draws.data[(peaks > 0.5) & (peaks < 8)]
    picks = torch.randint(len(moderate), (rows * columns // form.block,))
    return QuantTensor(form, moderate[picks].view(rows, -1), scale)
