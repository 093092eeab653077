"""One rank's part of a model, loaded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.interface import Batch
from tandem.workers.collectives import Collectives
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.attention import Storing
from tandem.workers.models.header import Parameter
from tandem.workers.models.loader import Loader

# Taps are kept in the activation type, times this: a residual's largest values overflow half precision.
TAP_SCALE = 1 / 16


class Model:
    def __init__(self, architecture: Architecture, layers: range, loader: Loader, collectives: Collectives) -> None:
        self.kernels, self.collectives = loader.kernels, collectives
        self.width, self.epsilon = architecture.width, architecture.epsilon
        self.vocabulary_size = architecture.vocabulary_size
        self.embeds = layers.start == 0
        self.predicts = layers.stop == len(architecture.layers)
        earlier_states = len(loader.slot_states)
        if self.embeds:
            self._embedded = loader.rows(architecture.embedding)
            self._embedding = loader.matrix(architecture.embedding) if self._embedded else None
            self._embedding_is_split = len(_shares(collectives, architecture.embedding)) > 1
        # The first branch of each layer carries the layer's index.
        self._branches = [
            (None if place else layer, loader.vector(branch.norm), branch.load(loader))
            for layer in layers
            for place, branch in enumerate(architecture.layers[layer])
        ]
        self.slot_states = loader.slot_states[earlier_states:]
        self._layer_count = len(architecture.layers)
        if self.predicts:
            self._final_norm = loader.vector(architecture.final_norm)
            self.own_tokens = loader.rows(architecture.head)
            self._head = loader.matrix(architecture.head) if self.own_tokens else None
            self._head_widths = _shares(collectives, architecture.head)
        self.splits_head = self.predicts and len(self._head_widths) > 1

    def embed(self, tokens: Tensor) -> Tensor:
        if self._embedding is None:
            term = self._zeros(len(tokens), self.width)
        else:
            term = self.kernels.embed(self._embedding, tokens, self._embedded.start)
        # All terms but one are zero, so their order does not matter.
        return self.collectives.sum(term, invariant=False) if self._embedding_is_split else term

    def run_layers(
        self, residual: Tensor, batch: Batch, taps: Sequence[tuple[int, Tensor]] = (), x: Tensor | None = None
    ) -> Tensor:
        """Returns what the next tier takes; in the last tier, what `logits` takes. `residual` is added to in place.

        A tap is a layer, and where to put the residual that enters it. `x` replaces the first branch's input.
        """
        delta = None
        for layer, norm, forward in self._branches:
            if x is None or delta is not None:
                x = self.kernels.add_norm(residual, delta, norm, self.epsilon)
            _tap(residual, layer, taps)
            term = forward(x, batch) if forward else self._zeros(len(x), self.width)
            delta = self.collectives.sum(term, batch.invariant)
        assert delta is not None
        if not self.predicts:
            return residual.add_(delta)
        hidden = self.kernels.add_norm(residual, delta, self._final_norm, self.epsilon)
        _tap(residual, self._layer_count, taps)
        return hidden

    def store(self, x: Tensor, batch: Batch) -> None:
        """Cache the keys and values that every attention branch makes of this one input."""
        for _, _, forward in self._branches:
            if isinstance(forward, Storing):
                forward.store(x, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.join_logits(self.own_logits(hidden))

    def own_logits(self, hidden: Tensor) -> Tensor:
        """Of `own_tokens`."""
        return self._zeros(len(hidden), 0) if self._head is None else self.kernels.linear(hidden, self._head, True)

    def join_logits(self, own: Tensor) -> Tensor:
        return self.collectives.join_columns(own, self._head_widths) if self.splits_head else own

    def _zeros(self, rows: int, columns: int) -> Tensor:
        return torch.zeros(rows, columns, device=self.kernels.device)


def _shares(collectives: Collectives, table: Parameter) -> list[int]:
    """How many rows each rank of the tier holds; nothing, where each holds them all."""
    sizes = collectives.share_sizes(table.name)
    return sizes if sum(sizes) == table.shape[0] else []


def _tap(residual: Tensor, layer: int | None, taps: Sequence[tuple[int, Tensor]]) -> None:
    for tapped, into in taps:
        if tapped == layer:
            torch.mul(residual, TAP_SCALE, out=into)
