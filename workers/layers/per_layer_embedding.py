"""The per-layer embeddings of Gemma 4 E2B and E4B, which give each layer a small input of its own for every token.

The first tier computes all layers' inputs at once, and they travel from tier to tier beside the residual stream.
The table is over a third of the model and a token reads one row of it, so it stays in host memory.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.activation.check import check_gelu_gate
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.matmul.check import check_embed_runs
from tandem.kernels.ops.norm.check import check_norm, check_post_norm, check_unnormed_input
from tandem.kernels.ops.norm.interface import PostNormWeights
from tandem.kernels.quant.streaming import ROW_MULTIPLE
from tandem.placement.schema.footprint import ShardAxis, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Module, Sublayer
from tandem.workers.weights.header import Header, HostTableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_SHARD_UNIT, _WIDTH_MULTIPLE = 64, 8
_RUN_COLUMNS = 256  # Every weight type's block divides this.
_STREAM_SCALE = 1 / 16  # The gate reads the stream without a norm, whose largest values could overflow float16.


@dataclass(frozen=True)
class PerLayerEmbedding:
    """A layer's input is the sum of its columns of a second embedding and of a normed projection of the first."""

    table: HostTableSpec
    projection: WeightSpec
    norm: WeightSpec
    epsilon: float

    @classmethod
    def read(cls, header: Header) -> "PerLayerEmbedding":
        size, vocab_size = header.count("embedding_length_per_layer_input"), header.shape("token_embd.weight")[0]
        if size % _WIDTH_MULTIPLE:
            header.refuse(f"embedding_length_per_layer_input must be a multiple of {_WIDTH_MULTIPLE}, not {size}")
        if vocab_size % ROW_MULTIPLE:
            header.refuse(f"per-layer embeddings need a vocabulary in multiples of {ROW_MULTIPLE}, not {vocab_size}")
        width = size * header.count("block_count")
        shard = ShardSpec(ShardAxis("per_layer_vocabulary", -(-vocab_size // _SHARD_UNIT)), "rows", _SHARD_UNIT)
        return cls(
            table=header.host_table("per_layer_token_embd.weight", vocab_size, width, shard=shard),
            projection=header.weight("per_layer_model_proj.weight", width, header.hidden_size),
            norm=header.weight("per_layer_proj_norm.weight", size),
            epsilon=header.epsilon,
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return self.table, self.projection, self.norm

    @property
    def width(self) -> int:
        """The number of values that a token has for all layers."""
        return self.table.shape[1]

    @property
    def checks(self) -> tuple[Check, ...]:
        norms = Check(check_post_norm, self.norm.shape), Check(check_norm, self.projection.shape[1:])
        return Check(check_embed_runs, (self.table.format.name,)), *norms

    def scratch_bytes(self, scratch: Scratch) -> int:
        """Count the projection, the inputs, which live through all layers, and their copy on its way between tiers."""
        width, hidden_size = self.projection.shape
        return scratch.matmul(width, hidden_size) + 4 * scratch.tokens * (2 * width + hidden_size)


class LoadedPerLayerEmbedding:
    def __init__(
        self, spec: PerLayerEmbedding, loader: WeightLoader, all_reduce: Callable[[Tensor, bool], Tensor] | None
    ) -> None:
        """`all_reduce` is given if the table is sharded."""
        self._kernels, self._epsilon, self._all_reduce = loader.kernels, spec.epsilon, all_reduce
        self._rows, self._projection = loader.rows(spec.table), loader.matrix(spec.projection)
        self._run = 1 if spec.width % _RUN_COLUMNS else spec.width // _RUN_COLUMNS
        self._table = loader.host_embedding(spec.table, self._run) if self._rows else None
        # The model computes (sqrt(size) * row + norm(projection)) / sqrt(2), which is a post-norm's sum.
        norm = loader.vector(spec.norm)
        self._post_norm = PostNormWeights(norm * len(norm) ** -0.5, scale=norm.new_full((1,), (len(norm) / 2) ** 0.5))

    def __call__(self, embeddings: Tensor, tokens: Tensor, invariant: bool) -> Tensor:
        """Return float32 [tokens, width], given the stream that enters the first layer."""
        kernels, norm = self._kernels, self._post_norm.norm
        x = torch.empty_like(embeddings, dtype=kernels.activation_dtype)
        kernels.copy_scaled(embeddings, embeddings.shape[1] ** -0.5, x)
        projected = kernels.linear(x, self._projection, invariant)
        if self._table is None:
            inputs = torch.zeros_like(projected)
        else:
            inputs = kernels.embed_runs(self._table, tokens, self._rows.start, self._run)
        if self._all_reduce:  # All ranks but one give zeros, so the order of the sum does not matter.
            inputs = self._all_reduce(inputs, False)
        by_layer = inputs.view(-1, len(norm)), [projected.view(-1, len(norm))]
        kernels.post_norm_add(*by_layer, self._post_norm, norm, self._epsilon)
        return inputs


@dataclass(frozen=True)
class PerLayerInput(Sublayer):
    """Gates a layer's own input by the stream, and projects it to the stream. It is too small to shard.

    It must follow a sublayer with a post-norm, and has one itself.
    """

    norm: WeightSpec  # This is the post-norm, since the input has no norm.
    gate_proj: WeightSpec
    out_proj: WeightSpec
    scale: WeightSpec | None  # This scalar multiplies the whole stream after the add.
    layer: int

    @classmethod
    def read(cls, header: Header, layer: int, scale: WeightSpec | None) -> "PerLayerInput":
        at, hidden_size, size = f"blk.{layer}.", header.hidden_size, header.count("embedding_length_per_layer_input")
        return cls(
            norm=header.weight(f"{at}post_norm.weight", hidden_size),
            gate_proj=header.weight(f"{at}inp_gate.weight", size, hidden_size),
            out_proj=header.weight(f"{at}proj.weight", hidden_size, size),
            scale=scale,
            layer=layer,
        )

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        return Check(check_gelu_gate), Check(check_unnormed_input, self.norm.shape)

    def scratch_bytes(self, scratch: Scratch) -> int:
        return scratch.matmul(*self.gate_proj.shape) + scratch.matmul(*self.out_proj.shape)

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        norm = loader.vector(self.norm)
        post_norm = PostNormWeights(norm, scale=loader.vector(self.scale) if self.scale else None)
        return LoadedSublayer(norm, (_LoadedPerLayerInput(self, loader),), post_norm, input_scale=_STREAM_SCALE)


class _LoadedPerLayerInput(Module):
    def __init__(self, spec: PerLayerInput, loader: WeightLoader) -> None:
        self.kernels, size = loader.kernels, spec.gate_proj.shape[0]
        self.gate_proj, self.out_proj = loader.matrix(spec.gate_proj), loader.matrix(spec.out_proj)
        self._columns = slice(spec.layer * size, (spec.layer + 1) * size)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.layer_inputs is not None
        gates = self.kernels.linear(x, self.gate_proj, batch.invariant)
        gated = self.kernels.gelu_gate(batch.layer_inputs[:, self._columns], gates, 1 / _STREAM_SCALE)
        return self.kernels.linear(gated, self.out_proj, batch.invariant)
