"""The gated delta rule in plain torch, one token at a time."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from tandem.kernels.batch import Batch
from tandem.kernels.ops.delta_rule.interface import DeltaRuleOps, DeltaRuleParams, DeltaRuleState
from tandem.kernels.ops.norm.reference import rms_norm


class ReferenceDeltaRule(DeltaRuleOps):
    def delta_rule(
        self, projected: Tensor, heads: DeltaRuleParams, state: DeltaRuleState, batch: Batch, accepted: bool = False
    ) -> Tensor:
        out = torch.zeros(len(projected), heads.num_v_heads * heads.head_dim)
        for first, count in batch.spans.tolist():
            if count:
                slot = DeltaRuleState(*(each[int(batch.slots[first])] for each in vars(state).values()))
                rows, certain = slice(first, first + count), 1 if batch.invariant and not accepted else count
                out[rows] = _run_span(projected[rows], heads, slot, int(batch.positions[first]), certain)
        return out


def _run_span(rows: Tensor, heads: DeltaRuleParams, slot: DeltaRuleState, start: int, accepted: int) -> Tensor:
    matrices, outputs = slot.matrices if start else torch.zeros_like(slot.matrices), []
    for position in range(int(slot.committed[0]), start):
        at = position % len(slot.keys)
        matrices = _updated(matrices, slot.decays[at], slot.updates[at], slot.keys[at])

    sections = [heads.channels, heads.num_v_heads * heads.head_dim, heads.num_v_heads, heads.num_v_heads]
    for position, row in enumerate(rows, start):
        if position - start == max(accepted, slot.longest):  # The rest is forgotten, so it writes a copy.
            slot = DeltaRuleState(*(each.clone() for each in vars(slot).values()))
        inputs, gates, betas, alphas = row.split(sections)
        queries, keys, values = _convolved(inputs, heads, slot.inputs, position)
        decays = (heads.decay_rates * softplus(alphas + heads.dt_bias)).exp()
        updates = betas.sigmoid()[:, None] * (values - decays[:, None] * _read(matrices, keys))
        matrices = _updated(matrices, decays, updates, keys)
        read = _read(matrices, queries)
        normed = rms_norm(read, heads.epsilon) * heads.norm
        gates = gates.sigmoid() if heads.sigmoid_gate else silu(gates)
        gated = (normed * gates.view_as(normed)).view(-1, heads.num_k_heads, heads.head_dim)
        outputs.append((gated.transpose(0, 1) if heads.grouped_output else gated).flatten())
        if position == start + accepted - 1:
            slot.matrices[:], slot.committed[:] = matrices, position + 1
        elif position >= start + accepted:
            at = position % len(slot.keys)
            slot.decays[at], slot.updates[at], slot.keys[at] = decays, updates, keys
    return torch.stack(outputs)


def _convolved(inputs: Tensor, heads: DeltaRuleParams, ring: Tensor, position: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a token's queries, keys and values, and add its inputs to the ring."""
    total = inputs * heads.conv_weight[-1]
    for back in range(1, min(len(heads.conv_weight), position + 1)):
        total += ring[(position - back) % len(ring)] * heads.conv_weight[-1 - back]
    ring[position % len(ring)] = inputs
    convolved = silu(total).view(-1, heads.head_dim)
    queries, keys, values = convolved.split([heads.num_k_heads] * 2 + [heads.num_v_heads])
    queries, keys = (each / (each.square().sum(1, keepdim=True) + 1e-6).sqrt() for each in (queries, keys))
    return queries * heads.head_dim**-0.5, keys, values


def _read(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors.repeat(len(matrices) // len(vectors), 1)[:, None]).sum(2)


def _updated(matrices: Tensor, decays: Tensor, updates: Tensor, keys: Tensor) -> Tensor:
    return decays[:, None, None] * matrices + updates[:, :, None] * keys.repeat(len(matrices) // len(keys), 1)[:, None]
