"""A layer of random experts, and its expected output."""

import torch
from torch.nn.functional import silu

from support.models.tiny import dequantised, random_blocks
from tandem.kernels.ops.activation.interface import SILU
from tandem.kernels.ops.moe.interface import LocalExperts, Routes
from tandem.kernels.quant.formats import FORMATS
from tandem.kernels.quant.tensor import QuantTensor

# Each variant costs a run of the compiler, so most tests share this one. Gate and up have pieces of unequal widths, and
# the last piece of a row of down is partly padding.
TYPES, WIDTH, INNER = ("Q4_K", "Q8_0", "Q5_0"), 256, 96


class Layer:
    """Random experts, with the gguf package's dequantisation of them. All but expert 0 are local."""

    def __init__(self, kernels, activation=SILU, types=TYPES, width=WIDTH, inner=INNER, count=4):
        self.kernels, self.count, self.width, held = kernels, count, width, count - 1
        self.random = torch.Generator().manual_seed(0)
        scales, matrices, self.dense = 0.5 + torch.rand(3, held, generator=self.random), [], []
        for seed, (name, (rows, columns)) in enumerate(
            zip(types, [(inner, width)] * 2 + [(width, inner)], strict=True)
        ):
            data = random_blocks(name, held * rows, columns, seed, spread=columns**-0.5)
            matrices.append(kernels.matrix([QuantTensor(FORMATS[name], torch.from_numpy(data))]))
            values = torch.from_numpy(dequantised(name, data)).view(held, rows, columns)
            self.dense.append(values * scales[seed, :, None, None])
        self.experts = LocalExperts(range(1, count), *matrices, activation, *scales.to(kernels.device))

    def inputs(self, rows, chosen=2):
        x = torch.randn(rows, self.width, generator=self.random).to(self.kernels.activation_dtype)
        weights, choices = torch.rand(rows, self.count, generator=self.random).topk(chosen)
        return x, choices.int(), weights

    def ours(self, x, choices, weights, invariant=True):
        x, *routes = (each.to(self.kernels.device) for each in (x, choices, weights))
        return self.kernels.fused_moe(x, Routes(*routes), self.experts, invariant).cpu()

    def expected(self, x, choices, weights, activate=lambda gate, up: silu(gate) * up):
        shares = torch.zeros(len(x), self.count).scatter(1, choices.long(), weights)[:, 1:]
        gate, up, down = (each.mT for each in self.dense)
        return torch.einsum("re,erc->rc", shares, activate(x.float() @ gate, x.float() @ up) @ down)


def error(ours, expected):
    """Return the relative error of the worst token."""
    return float((ours - expected).norm(dim=1).max() / expected.norm(dim=1).mean())
