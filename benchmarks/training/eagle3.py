"""EAGLE-3 for training. Each draft is made from the drafter's own states and keys, as it is in the server."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from training.network import Network, random_matrix, rotate, turns


@dataclass(frozen=True)
class Sizes:
    """With the defaults, SmolLM2-135M's drafter and its vocabulary fit a file of 16 MiB."""

    hidden: int
    taps: tuple[int, ...]
    window: int
    inner: int = 3072
    heads: int = 9
    kv_heads: int = 9
    head: int = 64
    drafts: int = 3
    theta: float = 1e4
    epsilon: float = 1e-5


def initial_weights(sizes: Sizes, embedding: Tensor) -> dict[str, Tensor]:
    hidden, queries, keys = sizes.hidden, sizes.heads * sizes.head, sizes.kv_heads * sizes.head
    weights = {
        "fc": random_matrix(hidden, len(sizes.taps) * hidden),
        "blk.0.attn_q": random_matrix(queries, 2 * hidden),
        "blk.0.attn_k": random_matrix(keys, 2 * hidden),
        "blk.0.attn_v": random_matrix(keys, 2 * hidden),
        "blk.0.attn_output": random_matrix(hidden, queries),
        "blk.0.ffn_gate": random_matrix(sizes.inner, hidden),
        "blk.0.ffn_up": random_matrix(sizes.inner, hidden),
        "blk.0.ffn_down": random_matrix(hidden, sizes.inner, 0.2),
    }
    for name in ("blk.0.attn_norm", "blk.0.attn_norm_2", "blk.0.ffn_norm", "output_norm"):
        weights[name] = torch.ones(hidden)
    # The newest token reaches the residual only through attention, so each row starts by looking mostly at itself.
    weights["blk.0.attn_k"] = 0.5 * weights["blk.0.attn_k"] + weights["blk.0.attn_q"][:keys]
    return {f"{name}.weight": weight.to(embedding.device).requires_grad_() for name, weight in weights.items()}


class Eagle3(Network):
    """Position p takes token p and the state of position p - 1. So position 0 is never seen."""

    def __init__(self, sizes: Sizes, weights: dict[str, Tensor], embedding: Tensor, head: Tensor) -> None:
        super().__init__(weights, embedding, head, drafts=sizes.drafts, window=sizes.window, epsilon=sizes.epsilon)
        self.sizes = sizes

    def hidden(self, tokens: Tensor, features: Tensor, anchors: Tensor, windows: Tensor) -> Tensor:
        sizes, (count, length), device = self.sizes, tokens.shape, tokens.device
        before, states = torch.arange(length, device=device), self._linear("fc", features).roll(1, 1)
        context = self._join(tokens, states)
        keys = rotate(self._heads("k", context), *turns(before[None], sizes.head, sizes.theta, features.dtype))
        values = self._heads("v", context)
        in_context = (before > 0) & (before < anchors[..., None])
        own = torch.eye(anchors.shape[1], dtype=torch.bool, device=device).expand(count, -1, -1)

        residual, rows = states.gather(1, anchors[..., None].expand(-1, -1, sizes.hidden)).float(), []
        for made in range(sizes.drafts):
            positions = anchors + made
            x = self._join(tokens.gather(1, positions), residual)
            turn = turns(positions, sizes.head, sizes.theta, x.dtype)
            keys = torch.cat([keys, rotate(self._heads("k", x), *turn)], 2)
            values = torch.cat([values, self._heads("v", x)], 2)
            near = positions[..., None] - before < windows[:, None, None]
            visible = torch.cat([in_context & near, *[own] * (made + 1)], -1)[:, None]
            residual = residual + self._attend(rotate(self._heads("q", x), *turn), keys, values, visible)
            residual = residual + self._feed_forward("blk.0.ffn", self._norm("blk.0.ffn_norm", residual))
            rows.append(residual)
        return self._norm("output_norm", torch.stack(rows, 2))

    def _join(self, tokens: Tensor, states: Tensor) -> Tensor:
        embedded = self._norm("blk.0.attn_norm", self._embedding[tokens])
        return torch.cat([embedded, self._norm("blk.0.attn_norm_2", states)], -1)

    def _heads(self, name: str, x: Tensor) -> Tensor:
        return self._linear(f"blk.0.attn_{name}", x).unflatten(-1, (-1, self.sizes.head)).transpose(1, 2)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        if (share := self.sizes.heads // self.sizes.kv_heads) > 1:
            keys, values = keys.repeat_interleave(share, 1), values.repeat_interleave(share, 1)
        mixed = F.scaled_dot_product_attention(queries.contiguous(), keys.contiguous(), values.contiguous(), visible)
        return self._linear("blk.0.attn_output", mixed.transpose(1, 2).flatten(2))
