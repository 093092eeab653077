"""A model as its header describes it, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tandem.kernels.interface import Batch
from tandem.kernels.scratch import Scratch
from tandem.placement.footprint import Axis, Cache, Cut
from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.models.header import Header, Parameter
from tandem.workers.models.loader import Loader

_VOCABULARY_UNIT = 64

Forward = Callable[[Tensor, Batch], Tensor]


class Branch(Protocol):
    """What a layer adds to the residual, given the residual's norm. Each rank computes one term of the sum."""

    @property
    def norm(self) -> Parameter: ...

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """All of them, with their split rules."""

    def scratch_bytes(self, scratch: Scratch) -> int:
        """At most, and if it were not split."""

    def caches(self, bytes_per_value: int) -> tuple[Cache, ...]: ...

    def load(self, loader: Loader) -> Forward | None:
        """None where this rank's share is empty."""


@dataclass(frozen=True)
class Architecture:
    checkpoint: Checkpoint
    embedding: Parameter
    layers: tuple[tuple[Branch, ...], ...]
    final_norm: Parameter
    head: Parameter  # the embedding again, where they are tied
    epsilon: float
    max_positions: int

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def width(self) -> int:
        return self.embedding.shape[1]


def decoder(header: Header, layer: Callable[[int], tuple[Branch, ...]]) -> Architecture:
    """An embedding, pre-norm layers and a head. The two ends are split by vocabulary."""
    width, vocabulary = header.count("embedding_length"), header.shape("token_embd.weight")[0]
    cut = Cut(Axis("vocabulary", -(-vocabulary // _VOCABULARY_UNIT)), "rows", _VOCABULARY_UNIT)
    embedding = header.parameter("token_embd.weight", vocabulary, width, cut=cut)
    return Architecture(
        checkpoint=header.checkpoint,
        embedding=embedding,
        layers=tuple(layer(index) for index in range(header.count("block_count"))),
        final_norm=header.parameter("output_norm.weight", width),
        head=header.optional("output.weight", vocabulary, width, cut=cut) or embedding,
        epsilon=header.number("attention.layer_norm_rms_epsilon"),
        max_positions=header.count("context_length"),
    )
