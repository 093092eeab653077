"""EAGLE-3 for training. Each draft is made from the drafter's own states and keys, as it is in the server."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from training.network import Network, apply_rope, random_matrix, rope_angles


@dataclass(frozen=True)
class Sizes:
    """With the defaults, SmolLM2-135M's drafter and its vocabulary fit a file of 16 MiB."""

    hidden: int
    aux_layers: tuple[int, ...]
    window: int
    intermediate: int = 3072
    heads: int = 9
    kv_heads: int = 9
    head_dim: int = 64
    drafts: int = 3
    theta: float = 1e4
    epsilon: float = 1e-5


def initial_weights(sizes: Sizes, embedding: Tensor) -> dict[str, Tensor]:
    hidden, queries, keys = sizes.hidden, sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    weights = {
        "fc": random_matrix(hidden, len(sizes.aux_layers) * hidden),
        "blk.0.attn_q": random_matrix(queries, 2 * hidden),
        "blk.0.attn_k": random_matrix(keys, 2 * hidden),
        "blk.0.attn_v": random_matrix(keys, 2 * hidden),
        "blk.0.attn_output": random_matrix(hidden, queries),
        "blk.0.ffn_gate": random_matrix(sizes.intermediate, hidden),
        "blk.0.ffn_up": random_matrix(sizes.intermediate, hidden),
        "blk.0.ffn_down": random_matrix(hidden, sizes.intermediate, 0.2),
    }
    for name in ("blk.0.attn_norm", "blk.0.attn_norm_2", "blk.0.ffn_norm", "output_norm"):
        weights[name] = torch.ones(hidden)
    # The newest token reaches the residual only through attention, so each token first attends mostly to itself.
    weights["blk.0.attn_k"] = 0.5 * weights["blk.0.attn_k"] + weights["blk.0.attn_q"][:keys]
    return {f"{name}.weight": weight.to(embedding.device).requires_grad_() for name, weight in weights.items()}


class Eagle3(Network):
    """Position p takes token p and the state of position p - 1. So position 0 is never seen."""

    def __init__(self, sizes: Sizes, weights: dict[str, Tensor], embedding: Tensor, head: Tensor) -> None:
        super().__init__(weights, embedding, head, drafts=sizes.drafts, window=sizes.window, epsilon=sizes.epsilon)
        self.sizes = sizes

    def hidden(self, tokens: Tensor, aux_states: Tensor, starts: Tensor, windows: Tensor) -> Tensor:
        sizes, (count, length), device = self.sizes, tokens.shape, tokens.device
        before, states = torch.arange(length, device=device), self._linear("fc", aux_states).roll(1, 1)
        context = self._join(tokens, states)
        keys = apply_rope(
            self._heads("k", context), *rope_angles(before[None], sizes.head_dim, sizes.theta, aux_states.dtype)
        )
        values = self._heads("v", context)
        in_context = (before > 0) & (before < starts[..., None])
        own = torch.eye(starts.shape[1], dtype=torch.bool, device=device).expand(count, -1, -1)

        residual, rows = states.gather(1, starts[..., None].expand(-1, -1, sizes.hidden)).float(), []
        for made in range(sizes.drafts):
            positions = starts + made
            x = self._join(tokens.gather(1, positions), residual)
            rope = rope_angles(positions, sizes.head_dim, sizes.theta, x.dtype)
            keys = torch.cat([keys, apply_rope(self._heads("k", x), *rope)], 2)
            values = torch.cat([values, self._heads("v", x)], 2)
            near = positions[..., None] - before < windows[:, None, None]
            visible = torch.cat([in_context & near, *[own] * (made + 1)], -1)[:, None]
            residual = residual + self._attend(apply_rope(self._heads("q", x), *rope), keys, values, visible)
            residual = residual + self._mlp("blk.0.ffn", self._norm("blk.0.ffn_norm", residual))
            rows.append(residual)
        return self._norm("output_norm", torch.stack(rows, 2))

    def _join(self, tokens: Tensor, states: Tensor) -> Tensor:
        embedded = self._norm("blk.0.attn_norm", self._embedding[tokens])
        return torch.cat([embedded, self._norm("blk.0.attn_norm_2", states)], -1)

    def _heads(self, name: str, x: Tensor) -> Tensor:
        return self._linear(f"blk.0.attn_{name}", x).unflatten(-1, (-1, self.sizes.head_dim)).transpose(1, 2)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        if (share := self.sizes.heads // self.sizes.kv_heads) > 1:
            keys, values = keys.repeat_interleave(share, 1), values.repeat_interleave(share, 1)
        mixed = F.scaled_dot_product_attention(queries.contiguous(), keys.contiguous(), values.contiguous(), visible)
        return self._linear("blk.0.attn_output", mixed.transpose(1, 2).flatten(2))
