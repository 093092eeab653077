"""Qwen3.8-Flash-Next's n-gram embedding, which adds rows of a very large table to the residual streams.

One rank of the tier holds the whole sublayer, so that host memory has the table only once.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch, to_device
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.kernels.ops.ngram_embedding.check import check_ngram_embedding
from tandem.kernels.ops.ngram_embedding.interface import TABLE_TYPES, NgramGate, NgramHash, NgramState
from tandem.placement.schema.footprint import CacheFootprint, ShardAxis, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Module, Sublayer
from tandem.workers.protocol.step import rollback_tokens
from tandem.workers.weights.header import Header, HostTableSpec, TableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_TABLE = "per_layer_token_embd.weight"
_MAX_NGRAM, _MAX_TAPS, _MAX_ROW = 8, 16, 2048


@dataclass(frozen=True)
class NgramEmbedding(Sublayer):
    norm: WeightSpec  # It norms the streams, which are the gate's queries.
    table: HostTableSpec
    kv_proj: tuple[WeightSpec, WeightSpec]
    key_norm: WeightSpec
    conv_norm: WeightSpec
    conv: TableSpec
    axis: ShardAxis
    multipliers: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    eos: int
    epsilon: float

    @classmethod
    def read(cls, header: Header, layer: int) -> "NgramEmbedding":
        at, hidden_size, axis = f"blk.{layer}.ple_", header.hidden_size, ShardAxis(f"blk.{layer}.ngrams", 1)
        longest, taps = header.count("ple.ngram_size"), header.count("ple.conv_kernel")
        size, vocab_size = header.count("embedding_length_per_layer_input"), header.shape("token_embd.weight")[0]
        if not 2 <= longest <= _MAX_NGRAM or taps > _MAX_TAPS or size % 8 or size > _MAX_ROW:
            header.refuse(
                f"n-grams of 2 to {_MAX_NGRAM} tokens, up to {_MAX_TAPS} taps, and rows of a multiple of 8 up to "
                f"{_MAX_ROW} are supported, and this model has {longest}, {taps} and {size}"
            )
        if (kind := header.format(_TABLE).name) not in TABLE_TYPES:
            header.refuse(f"{_TABLE} has type {kind}, and it must have one of {', '.join(TABLE_TYPES)}")
        heads, rows = (longest - 1) * header.count("ple.heads_per_ngram"), header.shape(_TABLE)[0]
        offsets = _integers(header, "ple.head_offsets", heads, range(rows))
        sizes = _integers(header, "ple.head_vocab_sizes", heads, range(1, rows + 1))
        if (needed := max(map(sum, zip(offsets, sizes, strict=True)))) > rows:
            header.refuse(f"{_TABLE} has {rows:,} rows, but its heads read {needed:,}")
        if not isinstance(eos := header.setting("ple.eos_token_id"), int) or eos not in range(vocab_size):
            header.refuse(f"ple.eos_token_id must be one of the {vocab_size} tokens, not {eos!r:.40}")

        def whole(name: str, *shape: int) -> WeightSpec:
            shard = ShardSpec(axis, "rows" if len(shape) == 2 else "columns", shape[0])
            return header.weight(f"{at}{name}.weight", *shape, shard=shard)

        width = NUM_STREAMS * hidden_size
        return cls(
            norm=header.weight(f"{at}norm_query.weight", width),
            table=header.host_table(_TABLE, rows, size, shard=ShardSpec(axis, "rows", rows)),
            kv_proj=(whole("key", width, heads * size), whole("value", hidden_size, heads * size)),
            key_norm=whole("norm_key", width),
            conv_norm=whole("norm_conv", width),
            conv=TableSpec(**vars(whole("conv1d", width, taps))),
            axis=axis,
            multipliers=_integers(header, "ple.layer_multipliers", longest, range(2**63 // vocab_size + 1)),
            offsets=offsets,
            sizes=sizes,
            eos=eos,
            epsilon=header.epsilon,
        )

    @property
    def hidden_size(self) -> int:
        return self.norm.shape[0] // NUM_STREAMS

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        sizes = self.table.shape[1], self.hidden_size, len(self.multipliers), self.conv.shape[1]
        return (Check(check_ngram_embedding, (self.table.format.name, *sizes)),)

    def scratch_bytes(self, scratch: Scratch) -> int:
        """Count the streams, the output and two more copies of it for a sum over ranks, the rows and the matmul."""
        width, inputs = self.kv_proj[0].shape
        return 4 * scratch.tokens * (4 * width + 3 * inputs) + scratch.matmul(width + self.hidden_size, inputs)

    def caches(self, config: EngineConfig) -> tuple[CacheFootprint, ...]:
        return (CacheFootprint(self.axis, 0, 4 * sum(map(math.prod, self.state_shapes(config)))),)

    def state_shapes(self, config: EngineConfig) -> list[tuple[int, ...]]:
        """The convolution's dilation is the length of the longest n-gram."""
        longest = len(self.multipliers)
        reach = max((self.conv.shape[1] - 1) * longest, longest - 1)
        return NgramState.shapes(config.parallel, reach + rollback_tokens(config), self.hidden_size)

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        norm = loader.vector(self.norm)
        module = LoadedNgramEmbedding(self, norm, loader, kv_cache) if loader.rows(self.table) else None
        return LoadedSublayer(norm, (module,))


class LoadedNgramEmbedding(Module):
    """Its input is the streams, and its output is as wide as they are."""

    def __init__(self, spec: NgramEmbedding, norm: Tensor, loader: WeightLoader, kv_cache: KVCache) -> None:
        self.kernels, self.table = loader.kernels, loader.host_table(spec.table)
        self.kv_proj = loader.matrix(*spec.kv_proj)
        multipliers, offsets, sizes = map(torch.tensor, (spec.multipliers, spec.offsets, spec.sizes))
        self.ngrams = to_device(NgramHash(multipliers, offsets, sizes, spec.eos), norm.device)
        self.gate = NgramGate(
            key_norm=loader.vector(spec.key_norm),
            query_norm=norm,
            conv_norm=loader.vector(spec.conv_norm),
            conv_weight=loader.table(spec.conv).T.contiguous(),
            dilation=len(spec.multipliers),
            epsilon=spec.epsilon,
        )
        tokens, *rings = map(kv_cache.add_state, spec.state_shapes(kv_cache.config))
        self.state = NgramState(tokens.view(torch.int32), *rings)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        rows = self.kernels.ngram_lookup(self.table, self.ngrams, self.state, batch)
        projected = self.kernels.linear(rows, self.kv_proj, batch.invariant)
        return self.kernels.ngram_gate(x, projected, self.gate, self.state, batch)


def _integers(header: Header, key: str, count: int, allowed: range) -> tuple[int, ...]:
    listed = header.setting(key)
    if (
        not isinstance(listed, list)
        or len(listed) != count
        or any(type(i) is not int or i not in allowed for i in listed)
    ):
        span = f"{allowed.start:,} to {allowed.stop - 1:,}"
        header.refuse(f"{key} must list {count} whole numbers from {span}, not {listed!r:.60}")
    return tuple(listed)
