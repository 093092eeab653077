"""DFlash2 for training. It drafts many blocks of each sequence at once."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from training.network import Network, apply_rope, random_matrix, rope_angles, top_k


@dataclass(frozen=True)
class Sizes:
    """With the defaults, SmolLM2-135M's drafter and its vocabulary fit a file of 16 MiB."""

    hidden: int
    aux_layers: tuple[int, ...]
    window: int
    mask_token: int
    layers: int = 3
    intermediate: int = 896
    heads: int = 8
    kv_heads: int = 4
    head_dim: int = 64
    block: int = 8
    kernel: int = 2
    group: int = 16
    rank: int = 32
    top_k: int = 16
    theta: float = 1e4
    epsilon: float = 1e-5


def initial_weights(sizes: Sizes, embedding: Tensor) -> dict[str, Tensor]:
    """The convolutions and the selector start as no-ops, and the codebooks as the embedding's principal components."""
    hidden, queries, keys = sizes.hidden, sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim

    codebook = torch.pca_lowrank(embedding.float().cpu(), q=sizes.rank)[0].contiguous() * len(embedding) ** 0.5 / 2
    weights = {
        "fc.weight": random_matrix(hidden, len(sizes.aux_layers) * hidden),
        "enc.output_norm.weight": torch.ones(hidden),
        "output_norm.weight": torch.ones(hidden),
        "selector_hidden.weight": torch.zeros(sizes.rank, hidden),
        "selector_predecessor.weight": codebook + 0.5,
        "selector_successor.weight": codebook,
    }
    for layer in range(sizes.layers):
        own = {
            "attn_q": random_matrix(queries, hidden),
            "attn_k": random_matrix(keys, hidden),
            "attn_v": random_matrix(keys, hidden),
            "attn_output": random_matrix(hidden, queries, 0.2),
            "attn_q_norm": torch.full((sizes.head_dim,), 1.4),
            "attn_k_norm": torch.full((sizes.head_dim,), 1.4),
            "ffn_gate": random_matrix(sizes.intermediate, hidden),
            "ffn_up": random_matrix(sizes.intermediate, hidden),
            "ffn_down": random_matrix(hidden, sizes.intermediate, 0.2),
        }
        for part in ("attn", "ffn"):
            own[f"{part}_norm"] = torch.ones(hidden)
            own[f"{part}_conv_proj"] = torch.zeros(2 * sizes.kernel * hidden // sizes.group, hidden)
            weights[f"blk.{layer}.{part}_conv_base"] = torch.eye(sizes.kernel)[0, :, None].repeat(2, 1, hidden)
        weights |= {f"blk.{layer}.{name}.weight": weight for name, weight in own.items()}
    return {name: weight.to(embedding.device).requires_grad_() for name, weight in weights.items()}


class DFlash2(Network):
    def __init__(self, sizes: Sizes, weights: dict[str, Tensor], embedding: Tensor, head: Tensor) -> None:
        super().__init__(weights, embedding, head, drafts=sizes.block - 1, window=sizes.window, epsilon=sizes.epsilon)
        self.sizes = sizes

    def hidden(self, tokens: Tensor, aux_states: Tensor, starts: Tensor, windows: Tensor) -> Tensor:
        sizes, (count, length), device = self.sizes, tokens.shape, tokens.device
        drafting = (starts[..., None] + torch.arange(sizes.block, device=device)).flatten(1)
        before, owners = (
            torch.arange(length, device=device),
            torch.arange(drafting.shape[1], device=device) // sizes.block,
        )
        in_context = (before < starts[:, owners, None]) & (drafting[..., None] - before < windows[:, None, None])
        visible = torch.cat([in_context, (owners[:, None] == owners).expand(count, -1, -1)], -1)[:, None]
        rope = rope_angles(
            torch.cat([before.expand(count, -1), drafting], 1), sizes.head_dim, sizes.theta, aux_states.dtype
        )

        context = self._norm("enc.output_norm", self._linear("fc", aux_states))
        block = F.pad(tokens.gather(1, starts)[..., None], (0, sizes.block - 1), value=sizes.mask_token)
        residual = self._embedding[block].float()
        for layer in range(sizes.layers):
            for part in ("attn", "ffn"):
                prefix = f"blk.{layer}.{part}"
                x = self._norm(f"{prefix}_norm", residual)
                dynamic = self._linear(f"{prefix}_conv_proj", x).unflatten(-1, (2, sizes.kernel, -1, 1))
                x = self._convolve(prefix, 0, dynamic, x)
                x = self._attend(prefix, x, context, rope, visible) if part == "attn" else self._mlp(prefix, x)
                residual = residual + self._convolve(prefix, 1, dynamic, x)
        return self._norm("output_norm", residual[:, :, 1:])

    def select(self, hidden: Tensor, logits: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        unary, candidates = top_k(logits.detach(), self.sizes.top_k)
        query = F.embedding(previous, self.weights["selector_predecessor.weight"]) * self._linear(
            "selector_hidden", hidden
        )
        successors = F.embedding(candidates, self.weights["selector_successor.weight"])
        return candidates, unary + (successors * query[..., None, :]).sum(-1)

    def _attend(self, prefix: str, x: Tensor, context: Tensor, rope: tuple[Tensor, Tensor], visible: Tensor) -> Tensor:
        def heads(name: str, rows: Tensor) -> Tensor:
            return self._linear(f"{prefix}_{name}", rows).unflatten(-1, (-1, self.sizes.head_dim)).transpose(1, 2)

        rows, share = x.flatten(1, 2), self.sizes.heads // self.sizes.kv_heads
        both = torch.cat([context, rows], 1)
        queries = apply_rope(
            self._norm(f"{prefix}_q_norm", heads("q", rows)), *(each[:, :, -rows.shape[1] :] for each in rope)
        )
        keys = apply_rope(self._norm(f"{prefix}_k_norm", heads("k", both)), *rope)
        keys, values = (each.repeat_interleave(share, 1) for each in (keys, heads("v", both)))
        mixed = F.scaled_dot_product_attention(queries.contiguous(), keys, values, visible)
        return self._linear(f"{prefix}_output", mixed.transpose(1, 2).flatten(2)).view_as(x)

    def _convolve(self, prefix: str, side: int, dynamic: Tensor, x: Tensor) -> Tensor:
        base, grouped = self.weights[f"{prefix}_conv_base"][side].to(x.dtype), (-1, self.sizes.group)
        kernel = zip(base.unflatten(-1, grouped), dynamic.select(3, side).unbind(3), strict=True)
        terms = [
            (fixed + varying) * F.pad(x, (0, 0, back, -back)).unflatten(-1, grouped)
            for back, (fixed, varying) in enumerate(kernel)
        ]
        return sum(terms[1:], terms[0]).flatten(-2)
