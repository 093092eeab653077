"""One rank's part of a model, loaded."""

import torch
from torch import Tensor

from tandem.kernels.interface import Batch
from tandem.workers.collectives import Collectives
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.loader import Loader


class Model:
    def __init__(self, architecture: Architecture, layers: range, loader: Loader, collectives: Collectives) -> None:
        self.kernels = loader.kernels
        self.width = architecture.width
        self.embeds = layers.start == 0
        self.predicts = layers.stop == len(architecture.layers)
        self._collectives = collectives
        self._epsilon = architecture.epsilon
        if self.embeds:
            self._embedded = loader.rows(architecture.embedding)
            self._embedding = loader.matrix(architecture.embedding) if self._embedded else None
        self._branches = [
            (loader.vector(branch.norm), branch.load(loader)) for i in layers for branch in architecture.layers[i]
        ]
        if self.predicts:
            self._final_norm = loader.vector(architecture.final_norm)
            self._head = loader.matrix(architecture.head) if loader.rows(architecture.head) else None
            self._head_widths = collectives.share_sizes(architecture.head.name)

    def embed(self, tokens: Tensor) -> Tensor:
        if self._embedding is None:
            term = self._zeros(len(tokens), self.width)
        else:
            term = self.kernels.embed(self._embedding, tokens, self._embedded.start)
        return self._collectives.sum(term, invariant=False)  # All terms but one are zero.

    def run_layers(self, residual: Tensor, batch: Batch) -> Tensor:
        """Returns what the next tier takes; in the last tier, what `logits` takes. Overwrites `residual`."""
        delta = None
        for norm, forward in self._branches:
            x = self.kernels.add_norm(residual, delta, norm, self._epsilon)
            term = forward(x, batch) if forward else self._zeros(len(x), self.width)
            delta = self._collectives.sum(term, batch.invariant)
        if self.predicts:
            return self.kernels.add_norm(residual, delta, self._final_norm, self._epsilon)
        assert delta is not None
        return residual.add_(delta)

    def logits(self, hidden: Tensor) -> Tensor:
        held = self._zeros(len(hidden), 0) if self._head is None else self.kernels.linear(hidden, self._head, True)
        return self._collectives.join_columns(held, self._head_widths)

    def _zeros(self, rows: int, columns: int) -> Tensor:
        return torch.zeros(rows, columns, device=self.kernels.device)
