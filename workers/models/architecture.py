"""A model as its header describes it, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from tandem.kernels.check import Check, check_norm, check_products, check_sampling
from tandem.kernels.check_drafting import check_best_logits
from tandem.kernels.interface import STREAMS, Batch, Closing, Mixing
from tandem.kernels.scratch import Scratch
from tandem.placement.footprint import Axis, Cache, Cut
from tandem.placement.plan import Limits
from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.models.header import Header, Parameter, Table
from tandem.workers.models.loader import Loader

_VOCABULARY_UNIT = 64

Forward = Callable[[Tensor, Batch], Tensor]


class Loaded(NamedTuple):
    """A branch as a model runs it. Most branches load as a bare `Forward`: one term of one norm, simply added."""

    norms: Tensor  # one, or a stack; each term is given the residual under all of them
    terms: tuple[Forward | None, ...]
    closing: Closing | None = None
    mixing: Mixing | None = None  # where the residual is several streams; its terms are then simply added up


@dataclass(frozen=True)
class HyperConnection:
    """The parameters of a `Mixing`."""

    projection: Table
    scales: Parameter
    biases: Parameter
    rounds: int
    floor: float
    epsilon: float

    @classmethod
    def read(cls, header: Header, stem: str, writes: bool = True) -> "HyperConnection":
        if (count := header.count("hyper_connection.count")) != STREAMS:
            header.refuse(f"hyper_connection.count is {count}, and only {STREAMS} is supported")
        weights = STREAMS * (2 + STREAMS) if writes else STREAMS
        return cls(
            projection=header.table(f"{stem}_fn.weight", weights, STREAMS * header.count("embedding_length")),
            scales=header.parameter(f"{stem}_scale.weight", 3 if writes else 1),
            biases=header.parameter(f"{stem}_base.weight", weights),
            rounds=header.count("hyper_connection.sinkhorn_iterations"),
            floor=header.number("hyper_connection.epsilon"),
            epsilon=header.number("attention.layer_norm_rms_epsilon"),
        )

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.projection, self.scales, self.biases

    def load(self, loader: Loader) -> Mixing:
        tensors = loader.table(self.projection), loader.vector(self.scales), loader.vector(self.biases)
        return Mixing(*tensors, self.rounds, self.floor, self.epsilon)


class Branch(Protocol):
    """What a layer adds to the residual, given the residual's norm. Each rank computes one term of the sum."""

    @property
    def norm(self) -> Parameter: ...

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """All of them, with their split rules."""

    def checks(self, limits: Limits) -> tuple[Check, ...]:
        """Of the kernels that it uses beside products."""

    def scratch_bytes(self, scratch: Scratch) -> int:
        """At most, and if it were not split."""

    def caches(self, limits: Limits) -> tuple[Cache, ...]:
        """What it remembers of sequences, in pages or by slot. A batch's slots and positions are all it is told:
        a run from position 0 begins a sequence, and one from an earlier position than the last drops rejected rows."""

    def load(self, loader: Loader) -> Forward | Loaded | None:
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
    suppressed: tuple[int, ...] = ()  # tokens that are never drawn
    extras: tuple[Parameter, ...] = ()  # other weights that are held with the head
    read_block: Callable[[Header, int], tuple[Branch, ...]] | None = None  # where the family may have an MTP block
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    final_connection: HyperConnection | None = None  # where the residual is several streams; it is among the extras

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def width(self) -> int:
        return self.embedding.shape[1]

    def checks(self, limits: Limits) -> list[Check]:
        """Of every kernel and weight type that it uses."""
        branches = [branch for layer in self.layers for branch in layer]
        parameters = [
            self.embedding,
            self.head,
            *self.extras,
            *(each for branch in branches for each in branch.parameters),
        ]
        matrices = (each for each in parameters if len(each.shape) == 2 and not isinstance(each, Table))
        checks = [Check(check_products, (each.format.name,)) for each in matrices]
        checks += [each for branch in branches for each in branch.checks(limits)]
        checks += Check(check_norm, (self.width,)), Check(check_sampling), Check(check_best_logits)
        return list(dict.fromkeys(checks))

    @property
    def keeps_state(self) -> bool:
        """Whether it keeps anything by slot rather than in pages. That cannot be rolled far back, or shared."""
        limits = Limits(parallel=1, prefill_chunk=1)
        return any(cache.state_bytes for layer in self.layers for branch in layer for cache in branch.caches(limits))


def decoder(header: Header, layer: Callable[[int], tuple[Branch, ...]], layers: int | None = None) -> Architecture:
    """An embedding, pre-norm layers and a head. The two ends are split by vocabulary."""
    width, vocabulary = header.count("embedding_length"), header.shape("token_embd.weight")[0]
    cut = Cut(Axis("vocabulary", -(-vocabulary // _VOCABULARY_UNIT)), "rows", _VOCABULARY_UNIT)
    embedding = header.parameter("token_embd.weight", vocabulary, width, cut=cut)
    return Architecture(
        checkpoint=header.checkpoint,
        embedding=embedding,
        layers=tuple(layer(index) for index in range(layers or header.count("block_count"))),
        final_norm=header.parameter("output_norm.weight", width),
        head=header.optional("output.weight", vocabulary, width, cut=cut) or embedding,
        epsilon=header.number("attention.layer_norm_rms_epsilon"),
        max_positions=header.count("context_length"),
        suppressed=_suppressed(header, vocabulary),
    )


def read_logit_cap(header: Header) -> float | None:
    return header.number("final_logit_softcapping") if header.setting("final_logit_softcapping", 0) else None


def _suppressed(header: Header, vocabulary: int) -> tuple[int, ...]:
    """As in llama.cpp, ids outside the vocabulary are passed over."""
    listed = header.checkpoint.metadata.get("tokenizer.ggml.suppress_tokens", [])
    if not isinstance(listed, list) or not all(isinstance(token, int) for token in listed):
        header.refuse(f"tokenizer.ggml.suppress_tokens must list token ids, not {listed!r:.40}")
    tokens = tuple({token for token in listed if 0 <= token < vocabulary})
    if len(tokens) == vocabulary:
        header.refuse("tokenizer.ggml.suppress_tokens lists every token")
    return tokens
