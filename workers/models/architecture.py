"""A model as its header describes it, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass

from tandem.kernels.ops.check import Check
from tandem.kernels.ops.matmul.check import check_int8_matmul, check_matmul
from tandem.kernels.ops.norm.check import check_norm
from tandem.kernels.ops.sampling.check import check_sampling, check_top_k
from tandem.placement.schema.footprint import ShardAxis, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.layers.base import Sublayer
from tandem.workers.layers.gated_residual import GatedConnection, GatedResidual
from tandem.workers.layers.hyper_connection import HyperConnection
from tandem.workers.layers.per_layer_embedding import PerLayerEmbedding
from tandem.workers.layers.residual import HyperConnectionResidual, Residual
from tandem.workers.models.known_keys import Keys
from tandem.workers.weights.header import Header, TableSpec, WeightSpec

_VOCAB_SHARD_UNIT = 64

Layer = tuple[Sublayer, ...]


@dataclass(frozen=True)
class Architecture:
    checkpoint: Checkpoint
    embedding: WeightSpec
    layers: tuple[Layer, ...]
    final_norm: WeightSpec
    head: WeightSpec  # The LM head is the embedding itself if the two are tied.
    epsilon: float
    max_positions: int
    suppressed: tuple[int, ...] = ()  # These tokens are never sampled.
    extras: tuple[WeightSpec, ...] = ()  # These further weights are placed with the LM head.
    read_mtp_layer: Callable[[Header, int], Layer] | None = None  # It is set if the family may have an MTP block.
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # With soft-capping, the logits become cap * tanh(logits / cap).
    # It merges the residual streams. Its weights are in `extras`.
    final_connection: HyperConnection | GatedConnection | None = None
    routes_by_token: bool = False  # Some layer reads the token ids, to choose its experts or a table's rows.
    per_layer_embedding: PerLayerEmbedding | None = None
    shared_kv_layers: int = 0  # This many layers at the end only read earlier layers' KV caches.

    @property
    def input_weights(self) -> tuple[WeightSpec, ...]:
        """The weights that the first tier holds beside its layers."""
        return self.embedding, *(self.per_layer_embedding.weights if self.per_layer_embedding else ())

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @property
    def sublayers(self) -> list[Sublayer]:
        return [sublayer for layer in self.layers for sublayer in layer]

    @property
    def residual(self) -> type[Residual]:
        if isinstance(self.final_connection, GatedConnection):
            return GatedResidual
        return HyperConnectionResidual if self.final_connection else Residual

    @property
    def keeps_state(self) -> bool:
        """Whether any layer has per-slot state. Unlike pages, such state cannot be shared or rolled far back."""
        config = EngineConfig(parallel=1, prefill_chunk=1)
        return any(cache.state_bytes for sublayer in self.sublayers for cache in sublayer.caches(config))

    def checks(self, config: EngineConfig) -> list[Check]:
        """Return the start-up checks of every kernel and weight type that the model uses."""
        weights = [*self.input_weights, self.head, *self.extras, *(w for each in self.sublayers for w in each.weights)]
        matrices = (each for each in weights if len(each.shape) == 2 and not isinstance(each, TableSpec))
        matmul_checks = (check_matmul, check_int8_matmul) if config.int8_prefill else (check_matmul,)
        checks = [Check(check, (each.format.name,)) for each in matrices for check in matmul_checks]
        checks += [each for sublayer in self.sublayers for each in sublayer.checks(config)]
        checks += self.per_layer_embedding.checks if self.per_layer_embedding else ()
        checks += Check(check_norm, (self.hidden_size,)), Check(check_sampling), Check(check_top_k)
        return list(dict.fromkeys(checks))


@dataclass(frozen=True)
class Family:
    """All that is needed to recognise and read a model family, under GGUF's keys and tensor names."""

    name: str  # It is the value of GGUF's `general.architecture`.
    build: Callable[[Header], Architecture]
    keys: Keys


def decoder(header: Header, read_layer: Callable[[int], Layer], num_layers: int | None = None) -> Architecture:
    """Return a decoder-only transformer. Its embedding and its LM head are sharded by vocabulary."""
    hidden_size, vocab_size = header.hidden_size, header.shape("token_embd.weight")[0]
    shard = ShardSpec(ShardAxis("vocabulary", -(-vocab_size // _VOCAB_SHARD_UNIT)), "rows", _VOCAB_SHARD_UNIT)
    embedding = header.weight("token_embd.weight", vocab_size, hidden_size, shard=shard)
    return Architecture(
        checkpoint=header.checkpoint,
        embedding=embedding,
        layers=tuple(map(read_layer, range(num_layers or header.count("block_count")))),
        final_norm=header.weight("output_norm.weight", hidden_size),
        head=header.optional("output.weight", vocab_size, hidden_size, shard=shard) or embedding,
        epsilon=header.epsilon,
        max_positions=header.count("context_length"),
        suppressed=_suppressed(header, vocab_size),
    )


def read_logit_cap(header: Header) -> float | None:
    return header.number("final_logit_softcapping") if header.setting("final_logit_softcapping", 0) else None


def read_windows(header: Header, default: list[bool] | None = None) -> list[int]:
    """Return each layer's sliding window, or 0 for a global layer. `default` says which layers have one."""
    num_layers, pattern = header.count("block_count"), header.setting("attention.sliding_window_pattern", default)
    if not isinstance(pattern, list) or len(pattern) != num_layers:
        header.refuse(f"attention.sliding_window_pattern must list all {num_layers} layers, not {pattern!r:.40}")
    return [header.count("attention.sliding_window") if sliding else 0 for sliding in pattern]


def _suppressed(header: Header, vocab_size: int) -> tuple[int, ...]:
    """As in llama.cpp, ids outside the vocabulary are ignored."""
    listed = header.checkpoint.metadata.get("tokenizer.ggml.suppress_tokens", [])
    if not isinstance(listed, list) or not all(isinstance(token, int) for token in listed):
        header.refuse(f"tokenizer.ggml.suppress_tokens must list token ids, not {listed!r:.40}")
    tokens = tuple({token for token in listed if 0 <= token < vocab_size})
    if len(tokens) == vocab_size:
        header.refuse("tokenizer.ggml.suppress_tokens lists every token")
    return tokens
