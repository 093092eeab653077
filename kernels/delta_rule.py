"""Gated DeltaNet in plain torch, a row at a time: the meaning of `Kernels.delta_rule`."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from tandem.kernels.interface import Batch, DeltaHeads, DeltaState


def delta_rule(projected: Tensor, heads: DeltaHeads, state: DeltaState, batch: Batch) -> Tensor:
    out = torch.zeros(len(projected), heads.values * heads.size)
    for first, count in batch.spans.tolist():
        if count:
            slot = DeltaState(*(each[int(batch.slots[first])] for each in vars(state).values()))
            rows, certain = slice(first, first + count), 1 if batch.invariant else count
            out[rows] = _run(projected[rows], heads, slot, int(batch.positions[first]), certain)
    return out


def _run(rows: Tensor, heads: DeltaHeads, slot: DeltaState, start: int, certain: int) -> Tensor:
    matrices, outputs = slot.matrices if start else torch.zeros_like(slot.matrices), []
    for position in range(int(slot.settled[0]), start):
        at = position % len(slot.keys)
        matrices = _updated(matrices, slot.decays[at], slot.updates[at], slot.keys[at])

    for position, row in enumerate(rows, start):
        inputs, gates, betas, alphas = row.split([heads.channels, heads.values * heads.size, *[heads.values] * 2])
        queries, keys, values = _convolved(inputs, heads, slot.inputs, position)
        decays = (heads.rates * softplus(alphas + heads.biases)).exp()
        updates = betas.sigmoid()[:, None] * (values - decays[:, None] * _read(matrices, keys))
        matrices = _updated(matrices, decays, updates, keys)
        read = _read(matrices, queries)
        normed = read / (read.square().mean(1, keepdim=True) + heads.epsilon).sqrt() * heads.norm
        outputs.append(normed.flatten() * silu(gates))
        if position == start + certain - 1:
            slot.matrices[:], slot.settled[:] = matrices, position + 1
        elif position >= start + certain:
            at = position % len(slot.keys)
            slot.decays[at], slot.updates[at], slot.keys[at] = decays, updates, keys
    return torch.stack(outputs)


def _convolved(inputs: Tensor, heads: DeltaHeads, ring: Tensor, position: int) -> tuple[Tensor, Tensor, Tensor]:
    """A row's queries, keys and values. Its inputs join the ring."""
    total = inputs * heads.convolution[-1]
    for back in range(1, min(len(heads.convolution), position + 1)):
        total += ring[(position - back) % len(ring)] * heads.convolution[-1 - back]
    ring[position % len(ring)] = inputs
    queries, keys, values = silu(total).view(-1, heads.size).split([heads.keys, heads.keys, heads.values])
    queries, keys = (each / (each.square().sum(1, keepdim=True) + 1e-6).sqrt() for each in (queries, keys))
    return queries * heads.size**-0.5, keys, values


def _read(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors.repeat(len(matrices) // len(vectors), 1)[:, None]).sum(2)


def _updated(matrices: Tensor, decays: Tensor, updates: Tensor, keys: Tensor) -> Tensor:
    return decays[:, None, None] * matrices + updates[:, :, None] * keys.repeat(len(matrices) // len(keys), 1)[:, None]
