"""DFlash2 for training: many blocks a sequence at once. Weights go by their GGUF names."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from training.corpus import rotate


@dataclass(frozen=True)
class Sizes:
    """With the defaults, SmolLM2-135M's drafter and its vocabulary fit a file of 16 MiB."""

    hidden: int
    taps: tuple[int, ...]
    window: int
    mask_token: int
    layers: int = 3
    inner: int = 896
    heads: int = 8
    kv_heads: int = 4
    head: int = 64
    block: int = 8
    kernel: int = 2
    group: int = 16
    rank: int = 32
    top_k: int = 16
    theta: float = 1e4
    epsilon: float = 1e-5


def initial_weights(sizes: Sizes, embedding: Tensor) -> dict[str, Tensor]:
    """The convolutions and the selector start with no effect; its codebooks as the embedding's main directions."""
    hidden, queries, keys = sizes.hidden, sizes.heads * sizes.head, sizes.kv_heads * sizes.head

    def matrix(rows: int, columns: int, gain: float = 0.6) -> Tensor:
        return torch.randn(rows, columns) * gain * columns**-0.5

    codebook = torch.pca_lowrank(embedding.float().cpu(), q=sizes.rank)[0].contiguous() * len(embedding) ** 0.5 / 2
    weights = {
        "fc.weight": matrix(hidden, len(sizes.taps) * hidden),
        "enc.output_norm.weight": torch.ones(hidden),
        "output_norm.weight": torch.ones(hidden),
        "selector_hidden.weight": torch.zeros(sizes.rank, hidden),
        "selector_predecessor.weight": codebook + 0.5,
        "selector_successor.weight": codebook,
    }
    for layer in range(sizes.layers):
        own = {
            "attn_q": matrix(queries, hidden),
            "attn_k": matrix(keys, hidden),
            "attn_v": matrix(keys, hidden),
            "attn_output": matrix(hidden, queries, 0.2),
            "attn_q_norm": torch.full((sizes.head,), 1.4),
            "attn_k_norm": torch.full((sizes.head,), 1.4),
            "ffn_gate": matrix(sizes.inner, hidden),
            "ffn_up": matrix(sizes.inner, hidden),
            "ffn_down": matrix(hidden, sizes.inner, 0.2),
        }
        for part in ("attn", "ffn"):
            own[f"{part}_norm"] = torch.ones(hidden)
            own[f"{part}_conv_proj"] = torch.zeros(2 * sizes.kernel * hidden // sizes.group, hidden)
            weights[f"blk.{layer}.{part}_conv_base"] = torch.eye(sizes.kernel)[0, :, None].repeat(2, 1, hidden)
        weights |= {f"blk.{layer}.{name}.weight": weight for name, weight in own.items()}
    return {name: weight.to(embedding.device).requires_grad_() for name, weight in weights.items()}


class DFlash2:
    """Computes in the type of the embedding, whatever that of the weights."""

    def __init__(self, sizes: Sizes, weights: dict[str, Tensor], embedding: Tensor, head: Tensor) -> None:
        self.sizes, self.weights, self._embedding = sizes, weights, embedding
        self._head = head - head.mean(0)  # This changes no choice, and keeps logits where half precision is finest.

    def hidden(self, tokens: Tensor, features: Tensor, anchors: Tensor) -> Tensor:
        """[sequences, anchors, block - 1, width]: the rows that predict the tokens after each anchor."""
        sizes, (count, length), device = self.sizes, tokens.shape, tokens.device
        drafting = (anchors[..., None] + torch.arange(sizes.block, device=device)).flatten(1)
        before, owners = (
            torch.arange(length, device=device),
            torch.arange(drafting.shape[1], device=device) // sizes.block,
        )
        in_context = (before < anchors[:, owners, None]) & (drafting[..., None] - before < sizes.window)
        visible = torch.cat([in_context, (owners[:, None] == owners).expand(count, -1, -1)], -1)[:, None]
        speeds = sizes.theta ** -(torch.arange(0, sizes.head, 2, device=device) / sizes.head)
        angles = torch.cat([before.expand(count, -1), drafting], 1)[:, None, :, None] * speeds.repeat(2)
        turns = angles.cos().to(features.dtype), angles.sin().to(features.dtype)

        context = self._norm("enc.output_norm", self._linear("fc", features))
        block = F.pad(tokens.gather(1, anchors)[..., None], (0, sizes.block - 1), value=sizes.mask_token)
        residual = self._embedding[block].float()
        for layer in range(sizes.layers):
            for part in ("attn", "ffn"):
                at = f"blk.{layer}.{part}"
                x = self._norm(f"{at}_norm", residual)
                dynamic = self._linear(f"{at}_conv_proj", x).unflatten(-1, (2, sizes.kernel, -1, 1))
                x = self._convolve(at, 0, dynamic, x)
                x = self._attend(at, x, context, turns, visible) if part == "attn" else self._feed_forward(at, x)
                residual = residual + self._convolve(at, 1, dynamic, x)
        return self._norm("output_norm", residual[:, :, 1:])

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self._head)

    def select(self, hidden: Tensor, logits: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's candidates, and their scores after the token `previous`."""
        unary, candidates = _top_k(logits.detach(), self.sizes.top_k)
        query = F.embedding(previous, self.weights["selector_predecessor.weight"]) * self._linear(
            "selector_hidden", hidden
        )
        successors = F.embedding(candidates, self.weights["selector_successor.weight"])
        return candidates, unary + (successors * query[..., None, :]).sum(-1)

    def _attend(self, at: str, x: Tensor, context: Tensor, turns: tuple[Tensor, Tensor], visible: Tensor) -> Tensor:
        def heads(name: str, rows: Tensor) -> Tensor:
            return self._linear(f"{at}_{name}", rows).unflatten(-1, (-1, self.sizes.head)).transpose(1, 2)

        rows, share = x.flatten(1, 2), self.sizes.heads // self.sizes.kv_heads
        both = torch.cat([context, rows], 1)
        queries = rotate(
            self._norm(f"{at}_q_norm", heads("q", rows)), *(each[:, :, -rows.shape[1] :] for each in turns)
        )
        keys = rotate(self._norm(f"{at}_k_norm", heads("k", both)), *turns)
        keys, values = (each.repeat_interleave(share, 1) for each in (keys, heads("v", both)))
        mixed = F.scaled_dot_product_attention(queries.contiguous(), keys, values, visible)
        return self._linear(f"{at}_output", mixed.transpose(1, 2).flatten(2)).view_as(x)

    def _feed_forward(self, at: str, x: Tensor) -> Tensor:
        return self._linear(f"{at}_down", F.silu(self._linear(f"{at}_gate", x)) * self._linear(f"{at}_up", x))

    def _convolve(self, at: str, side: int, dynamic: Tensor, x: Tensor) -> Tensor:
        base, grouped = self.weights[f"{at}_conv_base"][side].to(x.dtype), (-1, self.sizes.group)
        taps = zip(base.unflatten(-1, grouped), dynamic.select(3, side).unbind(3), strict=True)
        terms = [
            (fixed + varying) * F.pad(x, (0, 0, back, -back)).unflatten(-1, grouped)
            for back, (fixed, varying) in enumerate(taps)
        ]
        return sum(terms[1:], terms[0]).flatten(-2)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"].to(x.dtype))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight = self.weights[f"{name}.weight"].to(self._embedding.dtype)
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, self.sizes.epsilon)


def _top_k(logits: Tensor, k: int, run: int = 32) -> tuple[Tensor, Tensor]:
    """In one pass over the logits, where `topk` takes several: the best k lie in the k runs with the best maxima."""
    runs = logits.unflatten(-1, (-1, run)).amax(-1).topk(k).indices
    among = (runs[..., None] * run + torch.arange(run, device=logits.device)).flatten(-2)
    values, places = logits.gather(-1, among).topk(k)
    return values, among.gather(-1, places)
