"""DeepSeek-V4's attention over a sliding window and over compressed KV entries, sharded by groups of heads.

Every rank keeps the whole KV cache, since all heads share its entries.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.attention.kv_cache import CACHE_TYPES
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.latent.check import LatentSizes, check_latent
from tandem.kernels.ops.latent.interface import Compressor, LatentParams, LatentState
from tandem.kernels.ops.matmul.check import check_grouped_matmul
from tandem.placement.schema.footprint import CacheFootprint, ShardAxis, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Module, RowParallelLinear, Sublayer
from tandem.workers.layers.rope import default_inv_freq, read_rotary_dim, yarn_inv_freq
from tandem.workers.protocol.step import rollback_tokens
from tandem.workers.weights.header import Header, TableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_INDEXED_RATIO = 4  # Layers with this compression ratio have an indexer, and compress overlapping spans.
COMPRESS_RATIOS = 0, _INDEXED_RATIO, 128


@dataclass(frozen=True)
class _CompressorSpec:
    kv_proj: WeightSpec
    gate_proj: WeightSpec
    position_bias: TableSpec
    norm: WeightSpec

    @classmethod
    def read(cls, header: Header, stem: str, ratio: int, size: int) -> "_CompressorSpec":
        rows = size * (2 if ratio == _INDEXED_RATIO else 1)
        return cls(
            kv_proj=header.weight(f"{stem}_compressor_kv.weight", rows, header.hidden_size),
            gate_proj=header.weight(f"{stem}_compressor_gate.weight", rows, header.hidden_size),
            position_bias=header.table(f"{stem}_compressor_ape.weight", ratio, rows),
            norm=header.weight(f"{stem}_compressor_norm.weight", size),
        )


@dataclass(frozen=True)
class LatentAttention(Sublayer):
    norm: WeightSpec
    in_proj: tuple[WeightSpec, ...]  # Stacked, they give the row that `LatentParams` describes.
    q_norm: WeightSpec
    kv_norm: WeightSpec
    q_b_proj: tuple[WeightSpec, ...]  # The second, if there is one, is the indexer's.
    sinks: WeightSpec
    compressors: tuple[_CompressorSpec, ...]  # The second, if there is one, is the indexer's.
    o_a_proj: WeightSpec
    o_b_proj: WeightSpec
    axis: ShardAxis
    inv_freq: Tensor
    window: int
    ratio: int
    index_heads: int
    index_topk: int
    max_positions: int
    epsilon: float
    causal: bool = True

    @classmethod
    def read(cls, header: Header, layer: int, ratio: int) -> "LatentAttention":
        at, hidden = f"blk.{layer}.", header.hidden_size
        heads, groups = header.count("attention.head_count"), header.count("attention.output_group_count")
        if heads % groups or header.count("attention.head_count_kv", 1) != 1:
            header.refuse(f"{heads} heads must form {groups} equal groups, and all share one KV head")
        head_dim, q_rank = _size(header, "key_length", 64, 512), _size(header, "q_lora_rank", 8)
        o_rank, group_heads = _size(header, "output_lora_rank", 32), heads // groups
        # To the planner, all units are one group, so that every rank gets the whole cache.
        axis = ShardAxis(f"{header.prefix}{at}head_groups", groups, groups)
        by_head = ShardSpec(axis, "rows", group_heads * head_dim)
        by_rows, by_columns = ShardSpec(axis, "rows", o_rank), ShardSpec(axis, "columns", o_rank)
        q_b_proj = [header.weight(f"{at}attn_q_b.weight", heads * head_dim, q_rank, shard=by_head)]
        compressors = [_CompressorSpec.read(header, f"{at}attn", ratio, head_dim)] if ratio else []
        index_heads, index_topk, index_proj, min_dim = 0, 0, [], head_dim
        if ratio == _INDEXED_RATIO:
            index_heads = _size(header, "indexer.head_count", 8, 64)
            index_dim = _size(header, "indexer.key_length", 32, 128)
            index_topk, min_dim = header.count("attention.indexer.top_k"), min(head_dim, index_dim)
            compressors.append(_CompressorSpec.read(header, f"{at}indexer", ratio, index_dim))
            q_b_proj.append(header.weight(f"{at}indexer.attn_q_b.weight", index_heads * index_dim, q_rank))
            index_proj.append(header.weight(f"{at}indexer.proj.weight", index_heads, hidden))
        return cls(
            norm=header.weight(f"{at}attn_norm.weight", hidden),
            in_proj=(
                header.weight(f"{at}attn_q_a.weight", q_rank, hidden),
                header.weight(f"{at}attn_kv.weight", head_dim, hidden),
                *(matrix for each in compressors for matrix in (each.kv_proj, each.gate_proj)),
                *index_proj,
            ),
            q_norm=header.weight(f"{at}attn_q_a_norm.weight", q_rank),
            kv_norm=header.weight(f"{at}attn_kv_a_norm.weight", head_dim),
            q_b_proj=tuple(q_b_proj),
            sinks=header.weight(f"{at}attn_sinks.weight", heads, shard=ShardSpec(axis, "columns", group_heads)),
            compressors=tuple(compressors),
            o_a_proj=header.weight(f"{at}attn_output_a.weight", groups * o_rank, by_head.size, shard=by_rows),
            o_b_proj=header.weight(f"{at}attn_output_b.weight", hidden, groups * o_rank, shard=by_columns),
            axis=axis,
            inv_freq=_inv_freq(header, bool(ratio), min_dim),
            window=header.count("attention.sliding_window"),
            ratio=ratio,
            index_heads=index_heads,
            index_topk=index_topk,
            max_positions=header.count("context_length"),
            epsilon=header.epsilon,
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        compressors = (weight for each in self.compressors for weight in (each.position_bias, each.norm))
        norms = self.norm, self.q_norm, self.kv_norm
        return *norms, *self.in_proj, *self.q_b_proj, self.sinks, *compressors, self.o_a_proj, self.o_b_proj

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        (q_rank,), (head_dim,) = self.q_norm.shape, self.kv_norm.shape
        index_dim = self.compressors[1].norm.shape[0] if self.index_topk else 0
        sizes = LatentSizes(q_rank, head_dim, self.ratio, self.index_heads, index_dim, self.causal)
        grouped = self.o_a_proj.format.name, self.o_a_proj.shape[1]
        return Check(check_latent, (sizes,)), Check(check_grouped_matmul, grouped)

    def scratch_bytes(self, scratch: Scratch) -> int:
        """Every matmul's result lives until the sublayer is done, and one weight at a time is dequantised."""
        stacks = self.in_proj, self.q_b_proj, (self.o_a_proj,), (self.o_b_proj,)
        shapes = [(sum(each.shape[0] for each in stack), stack[0].shape[1]) for stack in stacks]
        matmuls = 4 * scratch.tokens * sum(rows for rows, _ in shapes) + scratch.matmul(1, max(map(math.prod, shapes)))
        (heads,), (head_dim,) = self.sinks.shape, self.kv_norm.shape
        return matmuls + scratch.latent(heads, head_dim, self.index_topk, self.max_positions // _INDEXED_RATIO)

    def caches(self, config: EngineConfig) -> tuple[CacheFootprint, ...]:
        cache_type = CACHE_TYPES[config.cache_type]
        if cache_type.quantised:
            raise CheckpointError(f"the {config.cache_type} cache is not supported for DeepSeek-V4. Use -ctk f16.")
        (window, inputs), itemsize = map(math.prod, self.state_shapes(config)), cache_type.dtype.itemsize
        page_bytes = sum(map(math.prod, self.page_shapes)) * itemsize
        return (CacheFootprint(self.axis, page_bytes // PAGE_TOKENS, window * itemsize + 4 * inputs),)

    def state_shapes(self, config: EngineConfig) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shapes of two ring buffers: the window's entries, and the compressors' inputs.

        Both have extra room, because a snapshot may be two drafts behind the last position written.
        """
        drafted, span = rollback_tokens(config), self.ratio * (2 if self.ratio == _INDEXED_RATIO else 1)
        slots, inputs = config.parallel, sum(2 * each.kv_proj.shape[0] for each in self.compressors)
        return (slots, self.window + drafted, *self.kv_norm.shape), (slots, span + drafted, inputs)

    @property
    def page_shapes(self) -> list[tuple[int, ...]]:
        """The shape of one page of each compressor's entries."""
        return [(-(-PAGE_TOKENS // self.ratio), *each.norm.shape) for each in self.compressors]

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        module = LoadedLatentAttention(self, loader, kv_cache) if loader.columns(self.sinks) else None
        return LoadedSublayer(loader.vector(self.norm), (module,))


class LoadedLatentAttention(Module):
    def __init__(self, spec: LatentAttention, loader: WeightLoader, kv_cache: KVCache) -> None:
        self.kernels = loader.kernels
        self.params = LatentParams(
            query_norm=loader.vector(spec.q_norm),
            norm=loader.vector(spec.kv_norm),
            sinks=loader.vector(spec.sinks),
            inv_freq=spec.inv_freq.to(loader.kernels.device),
            groups=len(loader.columns(spec.sinks)) * spec.axis.units // spec.sinks.shape[0],
            window=spec.window,
            epsilon=spec.epsilon,
            compressors=tuple(
                Compressor(loader.table(each.position_bias), loader.vector(each.norm)) for each in spec.compressors
            ),
            index_heads=spec.index_heads,
            index_topk=spec.index_topk,
            causal=spec.causal,
        )
        self.in_proj, self.q_b_proj = loader.matrix(*spec.in_proj), loader.matrix(*spec.q_b_proj)
        window, inputs = spec.state_shapes(kv_cache.config)
        self.state = LatentState(
            window=kv_cache.add_state(window, kv_cache.cache_type.dtype),
            inputs=kv_cache.add_state(inputs),
            pooled=tuple(map(kv_cache.add_paged, spec.page_shapes)),
        )
        self.o_a_proj = loader.grouped_matrix(spec.o_a_proj, self.params.groups)
        self.o_b_proj = RowParallelLinear(spec.o_b_proj, loader)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, params, state = self.kernels, self.params, self.state
        projected = kernels.linear(x, self.in_proj, batch.invariant)
        q_latent, entries = kernels.store_latent(projected, params, state, batch)
        queries = kernels.linear(q_latent, self.q_b_proj, batch.invariant)
        selected = kernels.index_top_k(queries, projected, params, state, batch) if params.index_topk else None
        attended = kernels.latent_attention(queries, entries, selected, params, state, batch)
        return self.o_b_proj(kernels.grouped_linear(attended, self.o_a_proj, batch.invariant), batch.invariant)

    def store_kv(self, x: Tensor, batch: Batch) -> None:
        kernels, state = self.kernels, self.state
        _, entries = kernels.store_latent(kernels.linear(x, self.in_proj, batch.invariant), self.params, state, batch)
        kernels.store_window(entries, state, batch)


def _size(header: Header, key: str, multiple: int, limit: int = 0) -> int:
    size = header.count(f"attention.{key}")
    if size % multiple or 0 < limit < size:
        header.refuse(f"attention.{key} must be a multiple of {multiple}{f' up to {limit}' * bool(limit)}, not {size}")
    return size


def _inv_freq(header: Header, compresses: bool, head_dim: int) -> Tensor:
    """Layers that compress have their own RoPE base. Only they use YaRN, and without its attention factor."""
    base = header.number("attention.compress_rope_freq_base") if compresses else header.number("rope.freq_base", 1e4)
    inv_freq = default_inv_freq(read_rotary_dim(header, "rope.dimension_count", head_dim), base)
    if (scaling := header.setting("rope.scaling.type", "yarn")) not in ("yarn", "none"):
        header.refuse(f"RoPE scaling of type {scaling!r} is not supported")
    if not compresses or scaling == "none" or not header.setting("rope.scaling.factor", 0):
        return inv_freq
    return yarn_inv_freq(header, inv_freq, base, header.number("rope.scaling.factor"))
