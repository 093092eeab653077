"""Every operation in plain float32 torch: slow, and what the tuned kernels are checked against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels import delta_rule, mixture, paged_cache, sampling
from tandem.kernels.blocks import Blocks
from tandem.kernels.interface import (
    PAGE_TOKENS,
    SILU,
    WHOLE_PAST,
    Activation,
    Batch,
    Closing,
    DeltaHeads,
    DeltaState,
    Experts,
    Heads,
    Reach,
    Routes,
    SamplerState,
)
from tandem.kernels.mixture import Parts
from tandem.kernels.plain import PlainKernels


class _Gated(tuple[Blocks, ...]):
    activation: Activation


class ReferenceKernels(PlainKernels[Parts]):
    device = torch.device("cpu")
    activation_dtype = torch.float32

    def matrix(self, parts: Sequence[Blocks]) -> Parts:
        return tuple(part.in_memory() for part in parts)

    def gated_matrix(self, gate: Blocks, up: Blocks, activation: Activation = SILU) -> Parts:
        both = _Gated(self.matrix((gate, up)))
        both.activation = activation
        return both

    def packed(self, matrix: Parts) -> Tensor:
        (part,) = matrix
        return part.data

    def matrix_over(self, packed: Tensor, like: Blocks) -> Parts:
        return (Blocks(like.format, packed, like.scale),)

    def embed(self, table: Parts, tokens: Tensor, first: int) -> Tensor:
        (part,) = table
        rows = tokens.long() - first
        held = (rows >= 0) & (rows < part.rows)
        return Blocks(part.format, part.data[rows * held], part.scale).dequantise() * held[:, None]

    def linear(self, x: Tensor, weight: Parts, invariant: bool) -> Tensor:
        dense = torch.cat([part.dequantise() for part in weight])
        if invariant:  # BLAS picks its order of sums by shape and alignment.
            return torch.stack([dense @ row.clone() for row in x])
        return x @ dense.T

    def gated_linear(self, x: Tensor, weight: Parts, invariant: bool) -> Tensor:
        activation = weight.activation if isinstance(weight, _Gated) else SILU
        rows = (row.chunk(2) for row in self.linear(x, weight, invariant))
        return torch.stack([mixture.activate(gate, up, activation) for gate, up in rows])

    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        if delta is not None:
            residual += delta
        return _rms_norm(residual, weight, epsilon)

    def close_and_norm(
        self, residual: Tensor, terms: Sequence[Tensor], closing: Closing, weights: Tensor, epsilon: float
    ) -> Tensor:
        if closing.term_norms is None:
            (delta,) = terms
        else:
            delta = _rms_norm(torch.stack(list(terms)), closing.term_norms[:, None], epsilon).sum(0)
        residual += _rms_norm(delta, closing.norm, epsilon)
        if closing.scale is not None:
            residual *= closing.scale
        return _rms_norm(residual, weights[..., None, :], epsilon)

    def rotate_and_store(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        if heads.bias is not None:
            qkv = qkv + heads.bias
        projected = qkv.view(len(qkv), heads.width // heads.size, heads.size)
        queries, keys = projected[:, : heads.queries], projected[:, heads.queries : heads.queries + heads.keys]
        queries = _turn(queries, heads.query_norm, heads, batch.positions)
        if not heads.keys:
            return queries.flatten(1)
        values = projected[:, -heads.keys :]
        if heads.values != "plain":
            values = _rms_norm(values, torch.ones(heads.size), heads.epsilon)
        keys = _turn(keys, heads.key_norm, heads, batch.positions)
        real = batch.positions >= 0
        positions = batch.positions[real].long()
        pages = batch.page_table[batch.slots[real].long(), positions // PAGE_TOKENS].long()
        paged_cache.write(cache, pages, positions % PAGE_TOKENS, torch.stack([keys, values], 1)[real])
        return queries.flatten(1)

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, scale: float, reach: Reach = WHOLE_PAST) -> Tensor:
        out = torch.zeros_like(queries)
        for first, count in batch.spans.tolist():
            together = 1 if batch.invariant else max(count, 1)
            for row in range(first, first + count, together):
                rows = slice(row, row + together)
                pages, own = batch.page_table[int(batch.slots[row])], batch.positions[rows]
                lowest = ((own + 1 - reach.window) * bool(reach.window)).clamp(min=reach.first)
                highest = own if reach.causal else batch.positions[first + count - 1].expand_as(own)
                out[rows] = _attend(queries[rows], cache, pages, lowest, highest, scale)
        return out

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * torch.stack([row.sigmoid() for row in gates])

    def delta_rule(self, projected: Tensor, heads: DeltaHeads, state: DeltaState, batch: Batch) -> Tensor:
        return delta_rule.delta_rule(projected, heads, state, batch)

    def route(self, logits: Tensor, chosen: int, positions: Tensor) -> Routes:
        return mixture.route(logits, chosen, positions)

    def mix_experts(self, x: Tensor, routes: Routes, experts: Experts[Parts], invariant: bool) -> Tensor:
        return mixture.mix_experts(x, routes, experts, lambda inputs, weight: self.linear(inputs, weight, invariant))

    def add_gated(self, total: Tensor, term: Tensor, x: Tensor, gate: Tensor) -> None:
        total += term * torch.stack([(row * gate).sum().sigmoid() for row in x])[:, None]

    def penalise(self, logits: Tensor, first: int, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        rows = zip(logits, slots.tolist(), positions.tolist(), strict=True)
        return torch.stack([sampling.penalise(row, first, slot, position, state) for row, slot, position in rows])

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        return sampling.sample(logits, slots, positions, state)


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight


def _turn(x: Tensor, norm: Tensor | None, heads: Heads, positions: Tensor) -> Tensor:
    x = x.clone() if norm is None else _rms_norm(x, norm, heads.epsilon)
    pairs = len(heads.frequencies)
    angles = (positions[:, None, None] * heads.frequencies).double()
    cos, sin = (angles.cos() * heads.magnitude).float(), (angles.sin() * heads.magnitude).float()
    if heads.adjacent_pairs:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    a, b = x[..., first], x[..., second]
    x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


def _attend(queries: Tensor, cache: Tensor, pages: Tensor, lowest: Tensor, highest: Tensor, scale: float) -> Tensor:
    length = int(highest[-1]) + 1
    held = paged_cache.read(cache[pages[: -(-length // PAGE_TOKENS)].long()])
    keys, values = held.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :length].contiguous()
    grouped = queries.clone().view(len(queries), len(keys), -1, held.shape[-1])
    scores = torch.einsum("rkgd,knd->kgrn", grouped, keys) * scale
    positions = torch.arange(length)
    scores.masked_fill_((positions < lowest[:, None]) | (positions > highest[:, None]), -torch.inf)
    return torch.einsum("kgrn,knd->rkgd", scores.softmax(-1), values).flatten(1)
