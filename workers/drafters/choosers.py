"""How each kind of block drafter turns a block's logits into tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tandem.kernels.sampling import noise
from tandem.workers.messages import Sampling
from tandem.workers.models.header import Parameter
from tandem.workers.models.loader import Loader

Draw = Callable[[Tensor, Tensor, Tensor], Tensor]  # from logits, slots and positions


class Block(NamedTuple):
    """All but the anchors are [sequences, drafted tokens, ...]."""

    anchors: Tensor
    slots: Tensor
    positions: Tensor  # those that the target would draw each token after; below 0 for padding
    hidden: Tensor
    logits: Tensor


class Chooser:
    """As it stands, DFlash's: each token is drawn alone."""

    parameters: tuple[Parameter, ...] = ()

    def load(self, loader: Loader) -> "Chooser":
        return self

    def score(self, block: Block, draw: Draw) -> tuple[Tensor, ...]:
        """On the device. Each result is [sequences, drafted tokens, ...]."""
        return (
            draw(block.logits.flatten(0, 1), block.slots.flatten(), block.positions.flatten()).view_as(block.slots),
        )

    def choose(self, anchor_position: int, sampling: Sampling, *scored: Tensor) -> list[int]:
        """On the host, from one sequence's part of those results."""
        return scored[0].tolist()


class ChooserParts(Protocol):
    @property
    def parameters(self) -> tuple[Parameter, ...]: ...

    def load(self, loader: Loader) -> Chooser: ...


@dataclass(frozen=True)
class Markov:
    """DSpark's: the token before adds a low-rank term to the logits."""

    parameters: tuple[Parameter, ...]  # from a token to its vector, and from that to the term

    def load(self, loader: Loader) -> Chooser:
        return _MarkovChooser(loader, self)


class _MarkovChooser(Chooser):
    def __init__(self, loader: Loader, parts: Markov) -> None:
        self._kernels = loader.kernels
        self._vectors, self._terms = map(loader.matrix, parts.parameters)

    def score(self, block: Block, draw: Draw) -> tuple[Tensor, ...]:
        kernels, tokens = self._kernels, [block.anchors]
        by_row = zip(block.logits.unbind(1), block.slots.T.contiguous(), block.positions.T.contiguous(), strict=True)
        for logits, slots, positions in by_row:
            vectors = kernels.embed(self._vectors, tokens[-1], 0).to(kernels.activation_dtype)
            tokens.append(draw(kernels.linear(vectors, self._terms, True).add_(logits), slots, positions))
        return (torch.stack(tokens[1:], 1),)


@dataclass(frozen=True)
class Selector:
    """DFlash2's: among each row's few best tokens, a term for how well each follows the token before."""

    parameters: tuple[Parameter, ...]  # the predecessors' and successors' codebooks, and the row's projection
    candidates: int

    def load(self, loader: Loader) -> Chooser:
        return _SelectorChooser(loader, self)


class _SelectorChooser(Chooser):
    """The device scores every pair of neighbouring candidates at once, and the host walks through them."""

    def __init__(self, loader: Loader, parts: Selector) -> None:
        self._kernels, self._parts = loader.kernels, parts
        self._predecessors, self._successors, self._projection = map(loader.matrix, parts.parameters)

    def score(self, block: Block, draw: Draw) -> tuple[Tensor, ...]:
        kernels, parts = self._kernels, self._parts
        best = kernels.best_logits(block.logits.flatten(0, 1), parts.candidates)
        logits, candidates = (each.unflatten(0, block.slots.shape) for each in best)
        earlier = torch.cat([block.anchors[:, None, None].expand(-1, 1, parts.candidates), candidates[:, :-1]], 1)
        predecessors, successors = (
            kernels.embed(table, tokens.flatten(), 0).unflatten(0, (-1, parts.candidates))
            for table, tokens in ((self._predecessors, earlier), (self._successors, candidates))
        )
        gates = kernels.linear(block.hidden.flatten(0, 1), self._projection, True)
        scores = torch.baddbmm(logits.flatten(0, 1)[:, None], predecessors * gates[:, None], successors.mT)
        return candidates, scores.unflatten(0, candidates.shape[:2])

    def choose(self, anchor_position: int, sampling: Sampling, *scored: Tensor) -> list[int]:
        candidates, scores = scored  # [row, candidate] and [row, candidate of the row before, candidate]
        if sampling.temperature:
            positions = torch.arange(anchor_position, anchor_position + len(candidates))[:, None]
            scores = scores + sampling.temperature * noise(sampling.seed, positions, candidates.long())[:, None]
        tokens, chosen = [], 0
        for own, best_after in zip(candidates.tolist(), scores.argmax(2).tolist(), strict=True):
            chosen = best_after[chosen]
            tokens.append(own[chosen])
        return tokens
