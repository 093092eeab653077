"""DeepSeek-V4's attention over a window and over pooled entries, split by groups of heads.

Every rank keeps the whole cache, since all heads share its entries.
"""

import math
from dataclasses import dataclass

import torch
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
from tandem.workers.layers.attention import Storing
from tandem.workers.layers.rope import plain_frequencies, yarn_frequencies
from tandem.workers.models.architecture import Forward
from tandem.workers.weights.header import Header, TableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_INDEXED_RATIO = 4  # Its runs overlap, too.
RATIOS = 0, _INDEXED_RATIO, 128


@dataclass(frozen=True)
class _Compression:
    values: WeightSpec
    logits: WeightSpec
    offsets: TableSpec
    norm: WeightSpec

    @classmethod
    def read(cls, header: Header, stem: str, ratio: int, size: int) -> "_Compression":
        rows, width = size * (2 if ratio == _INDEXED_RATIO else 1), header.count("embedding_length")
        return cls(
            values=header.parameter(f"{stem}_compressor_kv.weight", rows, width),
            logits=header.parameter(f"{stem}_compressor_gate.weight", rows, width),
            offsets=header.table(f"{stem}_compressor_ape.weight", ratio, rows),
            norm=header.parameter(f"{stem}_compressor_norm.weight", size),
        )


@dataclass(frozen=True)
class LatentAttention:
    norm: WeightSpec
    projections: tuple[WeightSpec, ...]  # stacked, they give the row that `LatentParams` describes
    query_norm: WeightSpec
    entry_norm: WeightSpec
    queries: tuple[WeightSpec, ...]  # the attention's, and any index's
    sinks: WeightSpec
    compressions: tuple[_Compression, ...]
    group_outputs: WeightSpec
    output: WeightSpec
    axis: ShardAxis
    frequencies: Tensor
    window: int
    ratio: int
    index_heads: int
    selected: int
    max_positions: int
    epsilon: float
    causal: bool = True

    @classmethod
    def read(cls, header: Header, layer: int, ratio: int) -> "LatentAttention":
        at, width = f"blk.{layer}.", header.count("embedding_length")
        heads, groups = header.count("attention.head_count"), header.count("attention.output_group_count")
        if heads % groups or header.count("attention.head_count_kv", 1) != 1:
            header.refuse(f"{heads} heads must form {groups} equal groups, and all share one KV head")
        size, rank = _size(header, "key_length", 64, 512), _size(header, "q_lora_rank", 8)
        group_rank, group_heads = _size(header, "output_lora_rank", 32), heads // groups
        axis = ShardAxis(f"{header.prefix}{at}head_groups", groups, groups)  # One group, which the cache belongs to.
        by_head = ShardSpec(axis, "rows", group_heads * size)
        queries = [header.parameter(f"{at}attn_q_b.weight", heads * size, rank, shard=by_head)]
        compressions = [_Compression.read(header, f"{at}attn", ratio, size)] if ratio else []
        index_heads, selected, index_weights, smallest = 0, 0, [], size
        if ratio == _INDEXED_RATIO:
            index_heads = _size(header, "indexer.head_count", 8, 64)
            index_size = _size(header, "indexer.key_length", 32, 128)
            selected, smallest = header.count("attention.indexer.top_k"), min(size, index_size)
            compressions.append(_Compression.read(header, f"{at}indexer", ratio, index_size))
            queries.append(header.parameter(f"{at}indexer.attn_q_b.weight", index_heads * index_size, rank))
            index_weights.append(header.parameter(f"{at}indexer.proj.weight", index_heads, width))
        return cls(
            norm=header.parameter(f"{at}attn_norm.weight", width),
            projections=(
                header.parameter(f"{at}attn_q_a.weight", rank, width),
                header.parameter(f"{at}attn_kv.weight", size, width),
                *(matrix for each in compressions for matrix in (each.values, each.logits)),
                *index_weights,
            ),
            query_norm=header.parameter(f"{at}attn_q_a_norm.weight", rank),
            entry_norm=header.parameter(f"{at}attn_kv_a_norm.weight", size),
            queries=tuple(queries),
            sinks=header.parameter(f"{at}attn_sinks.weight", heads, shard=ShardSpec(axis, "columns", group_heads)),
            compressions=tuple(compressions),
            group_outputs=header.parameter(
                f"{at}attn_output_a.weight",
                groups * group_rank,
                by_head.size,
                shard=ShardSpec(axis, "rows", group_rank),
            ),
            output=header.parameter(
                f"{at}attn_output_b.weight", width, groups * group_rank, shard=ShardSpec(axis, "columns", group_rank)
            ),
            axis=axis,
            frequencies=_frequencies(header, bool(ratio), smallest),
            window=header.count("attention.sliding_window"),
            ratio=ratio,
            index_heads=index_heads,
            selected=selected,
            max_positions=header.count("context_length"),
            epsilon=header.number("attention.layer_norm_rms_epsilon"),
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        pooling = (parameter for each in self.compressions for parameter in (each.offsets, each.norm))
        norms = self.norm, self.query_norm, self.entry_norm
        return *norms, *self.projections, *self.queries, self.sinks, *pooling, self.group_outputs, self.output

    def checks(self, limits: EngineConfig) -> tuple[Check, ...]:
        index_size = self.compressions[1].norm.shape[0] if self.selected else 0
        sizes = LatentSizes(
            self.query_norm.shape[0], self.entry_norm.shape[0], self.ratio, self.index_heads, index_size, self.causal
        )
        grouped = self.group_outputs.format.name, self.group_outputs.shape[1]
        return Check(check_latent, (sizes,)), Check(check_grouped_matmul, grouped)

    def scratch_bytes(self, scratch: Scratch) -> int:
        """Each product's result stays until the branch is done, and one weight is expanded at a time."""
        stacks = self.projections, self.queries, (self.group_outputs,), (self.output,)
        shapes = [(sum(each.shape[0] for each in stack), stack[0].shape[1]) for stack in stacks]
        products = 4 * scratch.tokens * sum(rows for rows, _ in shapes) + scratch.matmul(1, max(map(math.prod, shapes)))
        (heads,), (size,) = self.sinks.shape, self.entry_norm.shape
        return products + scratch.latent(heads, size, self.selected, self.max_positions // _INDEXED_RATIO)

    def caches(self, limits: EngineConfig) -> tuple[CacheFootprint, ...]:
        kind = CACHE_TYPES[limits.cache_type]
        if kind.quantised:
            raise CheckpointError(f"the {limits.cache_type} cache is not supported for DeepSeek-V4. Use -ctk f16.")
        window, inputs = map(math.prod, self._rings(limits))
        page_bytes = sum(map(math.prod, self._page_shapes)) * kind.dtype.itemsize
        return (CacheFootprint(self.axis, page_bytes // PAGE_TOKENS, window * kind.dtype.itemsize + 4 * inputs),)

    def load(self, loader: WeightLoader) -> Forward | None:
        if not (heads := len(loader.columns(self.sinks))):
            return None
        kernels = loader.kernels
        latent = LatentParams(
            query_norm=loader.vector(self.query_norm),
            norm=loader.vector(self.entry_norm),
            sinks=loader.vector(self.sinks),
            inv_freq=self.frequencies.to(kernels.device),
            groups=heads * self.axis.units // self.sinks.shape[0],
            window=self.window,
            epsilon=self.epsilon,
            compressors=tuple(
                Compressor(loader.table(each.offsets), loader.vector(each.norm)) for each in self.compressions
            ),
            index_heads=self.index_heads,
            index_topk=self.selected,
            causal=self.causal,
        )
        inward, widening, state = loader.matrix(*self.projections), loader.matrix(*self.queries), self._state(loader)
        grouped, project = loader.grouped_matrix(self.group_outputs, latent.groups), loader.projection(self.output)

        def forward(x: Tensor, batch: Batch) -> Tensor:
            projected = kernels.linear(x, inward, batch.invariant)
            for_queries, entries = kernels.store_latent(projected, latent, state, batch)
            queries = kernels.linear(for_queries, widening, batch.invariant)
            selected = kernels.index_top_k(queries, projected, latent, state, batch) if latent.index_topk else None
            attended = kernels.latent_attention(queries, entries, selected, latent, state, batch)
            return project(kernels.grouped_linear(attended, grouped, batch.invariant), batch.invariant)

        def store(x: Tensor, batch: Batch) -> None:
            _, entries = kernels.store_latent(kernels.linear(x, inward, batch.invariant), latent, state, batch)
            kernels.store_window(entries, state, batch)

        return Storing(forward, store)

    def _state(self, loader: WeightLoader) -> LatentState:
        dtype, device = CACHE_TYPES[loader.engine_config.cache_type].dtype, loader.kernels.device
        window, inputs = self._rings(loader.engine_config)
        state = LatentState(
            window=torch.zeros(window, dtype=dtype, device=device),
            inputs=torch.zeros(inputs, device=device),
            pooled=tuple(torch.zeros(loader.pages, *shape, dtype=dtype, device=device) for shape in self._page_shapes),
        )
        loader.slot_states += [each for each in (state.window, state.inputs) if each.numel()]
        return state

    def _rings(self, limits: EngineConfig) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of entries, and of the compressors' inputs. A checkpoint may be two drafts behind what is written."""
        drafted, span = 2 * (1 + limits.draft_max), self.ratio * (2 if self.ratio == _INDEXED_RATIO else 1)
        inputs = sum(2 * each.values.shape[0] for each in self.compressions)
        return (limits.parallel, self.window + drafted, *self.entry_norm.shape), (
            limits.parallel,
            span + drafted,
            inputs,
        )

    @property
    def _page_shapes(self) -> list[tuple[int, ...]]:
        return [(-(-PAGE_TOKENS // self.ratio), *each.norm.shape) for each in self.compressions]


def _size(header: Header, key: str, multiple: int, most: int = 0) -> int:
    size = header.count(f"attention.{key}")
    if size % multiple or 0 < most < size:
        header.refuse(f"attention.{key} must be a multiple of {multiple}{f' up to {most}' * bool(most)}, not {size}")
    return size


def _frequencies(header: Header, pools: bool, size: int) -> Tensor:
    """Layers that pool have a base of their own, and only they are scaled: by YaRN, without its change of magnitude."""
    if (turned := header.count("rope.dimension_count")) % 2 or turned > size:
        header.refuse(f"rope.dimension_count is {turned}, which does not fit heads of size {size}")
    base = header.number("attention.compress_rope_freq_base") if pools else header.number("rope.freq_base", 10000.0)
    frequencies, scaling = plain_frequencies(turned, base), header.setting("rope.scaling.type", "yarn")
    if scaling not in ("yarn", "none"):
        header.refuse(f"rotary scaling of type {scaling!r} is not supported")
    if not pools or scaling == "none" or not header.setting("rope.scaling.factor", 0):
        return frequencies
    return yarn_frequencies(header, frequencies, base, header.number("rope.scaling.factor"))
