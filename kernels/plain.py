"""The operations that a CPU runs in plain torch, so that their meaning is their implementation too."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tandem.kernels import latent as latent_attention
from tandem.kernels import mixture
from tandem.kernels import streams as hyper_connections
from tandem.kernels.blocks import Blocks
from tandem.kernels.interface import Activation, Batch, Kernels, Latent, LatentState, Matrix, Mixing, Routes, Scoring


class PlainKernels(Kernels[Matrix]):
    def route_by_scores(self, logits: Tensor, scoring: Scoring, batch: Batch) -> Routes:
        return mixture.route_by_scores(logits, scoring, batch)

    def activate(self, both: Tensor, activation: Activation) -> Tensor:
        return torch.stack([mixture.activate(gate, up, activation) for gate, up in both.unflatten(1, (2, -1))])

    def grouped_matrix(self, blocks: Blocks, groups: int) -> Any:
        blocks = blocks.in_memory()
        return [self.matrix([replace(blocks, data=rows)]) for rows in blocks.data.chunk(groups)]

    def grouped_linear(self, x: Tensor, weight: Any, invariant: bool) -> Tensor:
        return torch.cat([self.linear(own, each, invariant) for own, each in zip(x, weight, strict=True)], 1)

    def write_streams(self, streams: Tensor, terms: Sequence[Tensor], shares: Tensor) -> None:
        hyper_connections.write(streams, terms, shares)

    def read_streams(
        self, streams: Tensor, terms: Sequence[Tensor], shares: Tensor | None, mixing: Mixing, norm: Tensor
    ) -> tuple[Tensor, Tensor]:
        if shares is not None:
            hyper_connections.write(streams, terms, shares)
        return hyper_connections.read(streams, mixing, norm)

    def store_latent(
        self, projected: Tensor, latent: Latent, state: LatentState, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        return latent_attention.store(projected, latent, state, batch)

    def select_entries(
        self, queries: Tensor, projected: Tensor, latent: Latent, state: LatentState, batch: Batch
    ) -> Tensor:
        return latent_attention.select(queries, projected, latent, state, batch)

    def attend_latent(
        self,
        queries: Tensor,
        entries: Tensor,
        selected: Tensor | None,
        latent: Latent,
        state: LatentState,
        batch: Batch,
    ) -> Tensor:
        return latent_attention.attend(queries, entries, selected, latent, state, batch)

    def keep_entries(self, entries: Tensor, state: LatentState, batch: Batch) -> None:
        latent_attention.keep(entries, state.window, batch)
