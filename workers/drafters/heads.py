"""How each kind of block drafter turns a block's logits into tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tandem.kernels.ops.sampling.reference import gumbel_noise
from tandem.workers.protocol.messages import SamplingParams
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader

Draw = Callable[[Tensor, Tensor, Tensor], Tensor]  # from logits, slots and positions


class Block(NamedTuple):
    """All but the anchors are [sequences, drafted tokens, ...]."""

    anchors: Tensor
    slots: Tensor
    positions: Tensor  # those that the target would draw each token after; below 0 for padding
    hidden: Tensor
    logits: Tensor


class DraftHead:
    """As it stands, DFlash's: each token is drawn alone."""

    weights: tuple[WeightSpec, ...] = ()

    def load(self, loader: WeightLoader) -> "DraftHead":
        return self

    def score(self, block: Block, draw: Draw) -> tuple[Tensor, ...]:
        """On the device. Each result is [sequences, drafted tokens, ...]."""
        return (
            draw(block.logits.flatten(0, 1), block.slots.flatten(), block.positions.flatten()).view_as(block.slots),
        )

    def choose(self, anchor_position: int, sampling: SamplingParams, *scored: Tensor) -> list[int]:
        """On the host, from one sequence's part of those results."""
        return scored[0].tolist()


class DraftHeadSpec(Protocol):
    @property
    def weights(self) -> tuple[WeightSpec, ...]: ...

    def load(self, loader: WeightLoader) -> DraftHead: ...


@dataclass(frozen=True)
class MarkovHeadSpec:
    """DSpark's: the token before adds a low-rank term to the logits."""

    weights: tuple[WeightSpec, ...]  # from a token to its vector, and from that to the term

    def load(self, loader: WeightLoader) -> DraftHead:
        return _MarkovChooser(loader, self)


class _MarkovChooser(DraftHead):
    def __init__(self, loader: WeightLoader, parts: MarkovHeadSpec) -> None:
        self._kernels = loader.kernels
        self._vectors, self._terms = map(loader.matrix, parts.weights)

    def score(self, block: Block, draw: Draw) -> tuple[Tensor, ...]:
        kernels, tokens = self._kernels, [block.anchors]
        by_row = zip(block.logits.unbind(1), block.slots.T.contiguous(), block.positions.T.contiguous(), strict=True)
        for logits, slots, positions in by_row:
            vectors = kernels.embed(self._vectors, tokens[-1], 0).to(kernels.activation_dtype)
            tokens.append(draw(kernels.linear(vectors, self._terms, True).add_(logits), slots, positions))
        return (torch.stack(tokens[1:], 1),)


@dataclass(frozen=True)
class SelectorHeadSpec:
    """DFlash2's: among each row's few best tokens, a term for how well each follows the token before."""

    weights: tuple[WeightSpec, ...]  # the predecessors' and successors' codebooks, and the row's projection
    candidates: int

    def load(self, loader: WeightLoader) -> DraftHead:
        return _SelectorChooser(loader, self)


class _SelectorChooser(DraftHead):
    """The device scores every pair of neighbouring candidates at once, and the host walks through them."""

    def __init__(self, loader: WeightLoader, parts: SelectorHeadSpec) -> None:
        self._kernels, self._parts = loader.kernels, parts
        self._predecessors, self._successors, self._projection = map(loader.matrix, parts.weights)

    def score(self, block: Block, draw: Draw) -> tuple[Tensor, ...]:
        kernels, parts = self._kernels, self._parts
        best = kernels.top_k(block.logits.flatten(0, 1), parts.candidates)
        logits, candidates = (each.unflatten(0, block.slots.shape) for each in best)
        earlier = torch.cat([block.anchors[:, None, None].expand(-1, 1, parts.candidates), candidates[:, :-1]], 1)
        predecessors, successors = (
            kernels.embed(table, tokens.flatten(), 0).unflatten(0, (-1, parts.candidates))
            for table, tokens in ((self._predecessors, earlier), (self._successors, candidates))
        )
        gates = kernels.linear(block.hidden.flatten(0, 1), self._projection, True)
        scores = torch.baddbmm(logits.flatten(0, 1)[:, None], predecessors * gates[:, None], successors.mT)
        return candidates, scores.unflatten(0, candidates.shape[:2])

    def choose(self, anchor_position: int, sampling: SamplingParams, *scored: Tensor) -> list[int]:
        candidates, scores = scored  # [row, candidate] and [row, candidate of the row before, candidate]
        if sampling.temperature:
            positions = torch.arange(anchor_position, anchor_position + len(candidates))[:, None]
            scores = scores + sampling.temperature * gumbel_noise(sampling.seed, positions, candidates.long())[:, None]
        tokens, chosen = [], 0
        for own, best_after in zip(candidates.tolist(), scores.argmax(2).tolist(), strict=True):
            chosen = best_after[chosen]
            tokens.append(own[chosen])
        return tokens
