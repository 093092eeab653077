"""A model as its header describes it, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS, HyperConnectionWeights
from tandem.kernels.ops.matmul.check import check_matmul
from tandem.kernels.ops.norm.check import check_norm
from tandem.kernels.ops.norm.interface import PostNormWeights
from tandem.kernels.ops.sampling.check import check_sampling, check_top_k
from tandem.placement.schema.footprint import CacheFootprint, ShardAxis, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.weights.header import Header, TableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_VOCABULARY_UNIT = 64

Forward = Callable[[Tensor, Batch], Tensor]


class Loaded(NamedTuple):
    """A branch as a model runs it. Most branches load as a bare `Forward`: one term of one norm, simply added."""

    norms: Tensor  # one, or a stack; each term is given the residual under all of them
    terms: tuple[Forward | None, ...]
    closing: PostNormWeights | None = None
    mixing: HyperConnectionWeights | None = (
        None  # where the residual is several streams; its terms are then simply added up
    )


@dataclass(frozen=True)
class HyperConnection:
    """The parameters of a `HyperConnectionWeights`."""

    projection: TableSpec
    scales: WeightSpec
    biases: WeightSpec
    rounds: int
    floor: float
    epsilon: float

    @classmethod
    def read(cls, header: Header, stem: str, writes: bool = True) -> "HyperConnection":
        if (count := header.count("hyper_connection.count")) != NUM_STREAMS:
            header.refuse(f"hyper_connection.count is {count}, and only {NUM_STREAMS} is supported")
        weights = NUM_STREAMS * (2 + NUM_STREAMS) if writes else NUM_STREAMS
        return cls(
            projection=header.table(f"{stem}_fn.weight", weights, NUM_STREAMS * header.count("embedding_length")),
            scales=header.parameter(f"{stem}_scale.weight", 3 if writes else 1),
            biases=header.parameter(f"{stem}_base.weight", weights),
            rounds=header.count("hyper_connection.sinkhorn_iterations"),
            floor=header.number("hyper_connection.epsilon"),
            epsilon=header.number("attention.layer_norm_rms_epsilon"),
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return self.projection, self.scales, self.biases

    def load(self, loader: WeightLoader) -> HyperConnectionWeights:
        tensors = loader.table(self.projection), loader.vector(self.scales), loader.vector(self.biases)
        return HyperConnectionWeights(*tensors, self.rounds, self.floor, self.epsilon)


class Sublayer(Protocol):
    """What a layer adds to the residual, given the residual's norm. Each rank computes one term of the sum."""

    @property
    def norm(self) -> WeightSpec: ...

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        """All of them, with their split rules."""

    def checks(self, limits: EngineConfig) -> tuple[Check, ...]:
        """Of the kernels that it uses beside products."""

    def scratch_bytes(self, scratch: Scratch) -> int:
        """At most, and if it were not split."""

    def caches(self, limits: EngineConfig) -> tuple[CacheFootprint, ...]:
        """What it remembers of sequences, in pages or by slot. A batch's slots and positions are all it is told:
        a run from position 0 begins a sequence, and one from an earlier position than the last drops rejected rows."""

    def load(self, loader: WeightLoader) -> Forward | Loaded | None:
        """None where this rank's share is empty."""


@dataclass(frozen=True)
class Architecture:
    checkpoint: Checkpoint
    embedding: WeightSpec
    layers: tuple[tuple[Sublayer, ...], ...]
    final_norm: WeightSpec
    head: WeightSpec  # the embedding again, where they are tied
    epsilon: float
    max_positions: int
    suppressed: tuple[int, ...] = ()  # tokens that are never drawn
    extras: tuple[WeightSpec, ...] = ()  # other weights that are held with the head
    read_block: Callable[[Header, int], tuple[Sublayer, ...]] | None = None  # where the family may have an MTP block
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    final_connection: HyperConnection | None = None  # where the residual is several streams; it is among the extras

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    def checks(self, limits: EngineConfig) -> list[Check]:
        """Of every kernel and weight type that it uses."""
        branches = [branch for layer in self.layers for branch in layer]
        weights = [
            self.embedding,
            self.head,
            *self.extras,
            *(each for branch in branches for each in branch.weights),
        ]
        matrices = (each for each in weights if len(each.shape) == 2 and not isinstance(each, TableSpec))
        checks = [Check(check_matmul, (each.format.name,)) for each in matrices]
        checks += [each for branch in branches for each in branch.checks(limits)]
        checks += Check(check_norm, (self.hidden_size,)), Check(check_sampling), Check(check_top_k)
        return list(dict.fromkeys(checks))

    @property
    def keeps_state(self) -> bool:
        """Whether it keeps anything by slot rather than in pages. That cannot be rolled far back, or shared."""
        limits = EngineConfig(parallel=1, prefill_chunk=1)
        return any(cache.state_bytes for layer in self.layers for branch in layer for cache in branch.caches(limits))


def decoder(header: Header, layer: Callable[[int], tuple[Sublayer, ...]], layers: int | None = None) -> Architecture:
    """An embedding, pre-norm layers and a head. The two ends are split by vocabulary."""
    width, vocabulary = header.count("embedding_length"), header.shape("token_embd.weight")[0]
    cut = ShardSpec(ShardAxis("vocabulary", -(-vocabulary // _VOCABULARY_UNIT)), "rows", _VOCABULARY_UNIT)
    embedding = header.parameter("token_embd.weight", vocabulary, width, shard=cut)
    return Architecture(
        checkpoint=header.checkpoint,
        embedding=embedding,
        layers=tuple(layer(index) for index in range(layers or header.count("block_count"))),
        final_norm=header.parameter("output_norm.weight", width),
        head=header.optional("output.weight", vocabulary, width, shard=cut) or embedding,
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
