"""What the drafters have in common in training. Weights go by their GGUF names."""

import torch
from torch import Tensor
from torch.nn import functional as F


class Network:
    """Drafts after many anchors of a sequence at once, in the type of the embedding whatever that of the weights."""

    def __init__(
        self, weights: dict[str, Tensor], embedding: Tensor, head: Tensor, *, drafts: int, window: int, epsilon: float
    ) -> None:
        self.weights, self.drafts, self.window = weights, drafts, window
        self._embedding, self._head, self._epsilon = embedding, centred(head), epsilon

    def hidden(self, tokens: Tensor, features: Tensor, anchors: Tensor, windows: Tensor) -> Tensor:
        """[sequences, anchors, drafts, width]: the rows that predict the tokens after each anchor."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self._head)

    def select(self, hidden: Tensor, logits: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's candidates, and their scores after the token `previous`."""
        scores, candidates = logits.detach().max(-1, keepdim=True)
        return candidates, scores

    def _feed_forward(self, at: str, x: Tensor) -> Tensor:
        return self._linear(f"{at}_down", F.silu(self._linear(f"{at}_gate", x)) * self._linear(f"{at}_up", x))

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"].to(x.dtype))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight = self.weights[f"{name}.weight"].to(self._embedding.dtype)
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, self._epsilon)


def random_matrix(rows: int, columns: int, gain: float = 0.6) -> Tensor:
    return torch.randn(rows, columns) * gain * columns**-0.5


def centred(head: Tensor) -> Tensor:
    """This changes no choice, and keeps logits where half precision is finest."""
    return head - head.mean(0)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def turns(positions: Tensor, head: int, theta: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What `rotate` takes, for [sequences, heads, positions, head]."""
    speeds = theta ** -(torch.arange(0, head, 2, device=positions.device) / head)
    angles = positions[:, None, :, None] * speeds.repeat(2)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def top_k(logits: Tensor, k: int, run: int = 32) -> tuple[Tensor, Tensor]:
    """In one pass over the logits, where `topk` takes several: the best k lie in the k runs with the best maxima."""
    runs = logits.unflatten(-1, (-1, run)).amax(-1).topk(k).indices
    among = (runs[..., None] * run + torch.arange(run, device=logits.device)).flatten(-2)
    values, places = logits.gather(-1, among).topk(k)
    return values, among.gather(-1, places)
