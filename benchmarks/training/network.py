"""The base class and functions that the drafters share in training. Weights have their GGUF names."""

import torch
from torch import Tensor
from torch.nn import functional as F


class Network:
    """Drafts from many starts in a sequence at once. A start is the position of a draft's last accepted token.

    It computes in the embedding's dtype, whatever the dtype of the weights.
    """

    def __init__(
        self, weights: dict[str, Tensor], embedding: Tensor, head: Tensor, *, drafts: int, window: int, epsilon: float
    ) -> None:
        self.weights, self.drafts, self.window = weights, drafts, window
        self._embedding, self._head, self._epsilon = embedding, centred(head), epsilon

    def hidden(self, tokens: Tensor, aux_states: Tensor, starts: Tensor, windows: Tensor) -> Tensor:
        """Return the states that predict the tokens after each start, as [sequences, starts, drafts, hidden_size]."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self._head)

    def select(self, hidden: Tensor, logits: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Return each position's candidates, and their scores after the token `previous`."""
        scores, candidates = logits.detach().max(-1, keepdim=True)
        return candidates, scores

    def _mlp(self, prefix: str, x: Tensor) -> Tensor:
        return self._linear(
            f"{prefix}_down", F.silu(self._linear(f"{prefix}_gate", x)) * self._linear(f"{prefix}_up", x)
        )

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"].to(x.dtype))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight = self.weights[f"{name}.weight"].to(self._embedding.dtype)
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, self._epsilon)


def random_matrix(rows: int, columns: int, gain: float = 0.6) -> Tensor:
    return torch.randn(rows, columns) * gain * columns**-0.5


def centred(head: Tensor) -> Tensor:
    """Subtract the mean row. This changes no choice of token, and keeps logits where half precision is finest."""
    return head - head.mean(0)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rope_angles(positions: Tensor, head_dim: int, theta: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines with which `apply_rope` rotates [sequences, heads, positions, head_dim]."""
    inv_freq = theta ** -(torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angles = positions[:, None, :, None] * inv_freq.repeat(2)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def top_k(logits: Tensor, k: int, run: int = 32) -> tuple[Tensor, Tensor]:
    """Do `topk` in one pass over the logits. The best k lie in the k runs that have the largest maxima."""
    runs = logits.unflatten(-1, (-1, run)).amax(-1).topk(k).indices
    among = (runs[..., None] * run + torch.arange(run, device=logits.device)).flatten(-2)
    values, places = logits.gather(-1, among).topk(k)
    return values, among.gather(-1, places)
