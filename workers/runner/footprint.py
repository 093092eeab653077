"""The memory that an engine takes for a model, in the planner's terms."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import PAGE_TOKENS
from tandem.kernels.quant.formats import DeviceKind
from tandem.placement.memory.accounting import round_up
from tandem.placement.memory.shared_kv import group_by_kv_cache
from tandem.placement.schema.footprint import CacheFootprint, Footprint, LayerFootprint, ShardAxis, WeightFootprint
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.layers.base import Sublayer
from tandem.workers.layers.mlp import MLP
from tandem.workers.models.architecture import Architecture, Layer
from tandem.workers.protocol.step import max_decode_tokens
from tandem.workers.weights.header import HostTableSpec, TableSpec, WeightSpec

# This covers cuBLAS's workspace, and the pieces of a weight that is being repacked or of pages that are being moved.
_KERNEL_BYTES = 128 << 20


def footprint(architecture: Architecture, kind: DeviceKind, config: EngineConfig, decode_tokens: int = 0) -> Footprint:
    """`decode_tokens` is for a drafter whose forward passes may have more tokens than the target's decode steps."""
    prefill = Scratch(kind, config.prefill_chunk, False)
    decode = Scratch(kind, max(decode_tokens, max_decode_tokens(config)), True)
    # CUDA graphs have a private memory pool, so decode's scratch comes on top of prefill's.
    decode_bytes = max(_scratch_bytes(sublayer, decode) for sublayer in architecture.sublayers)
    # There are four float32 tensors: the residual stream, its norm and two sublayers' outputs.
    stream_bytes = 4 * 4 * (prefill.tokens + decode.tokens) * architecture.hidden_size
    if per_layer := architecture.per_layer_embedding:
        stream_bytes += per_layer.scratch_bytes(prefill) + per_layer.scratch_bytes(decode)
    logit_bytes = 4 * decode.tokens * architecture.vocabulary_size

    def caches(sublayer: Sublayer) -> Iterator[CacheFootprint]:
        with_another_slot = sublayer.caches(replace_fields(config, parallel=config.parallel + 1))
        for cache, larger in zip(sublayer.caches(config), with_another_slot, strict=True):
            slot_bytes = larger.state_bytes - cache.state_bytes
            state_bytes = cache.state_bytes + snapshots_on_device(kind, config) * slot_bytes
            yield replace(cache, state_bytes=state_bytes, snapshot_bytes=slot_bytes)

    def layer(sublayers: Layer) -> LayerFootprint:
        *others, largest = sorted(sublayers, key=lambda sublayer: _scratch_bytes(sublayer, prefill))
        return LayerFootprint(
            weights=_weights((each for sublayer in sublayers for each in sublayer.weights), kind),
            caches=tuple(cache for sublayer in sublayers for cache in caches(sublayer)),
            scratch_bytes=_scratch_bytes(largest, prefill),
            all_reduces=tuple(map(_axes, sublayers)),
            scratch_axis=_scratch_axis(largest),
            min_scratch_bytes=max((_scratch_bytes(sublayer, prefill) for sublayer in others), default=0),
        )

    layers, last_tier_layers = group_by_kv_cache([layer(sublayers) for sublayers in architecture.layers])
    return Footprint(
        path=str(architecture.checkpoint.path),
        embedding=LayerFootprint(_weights(architecture.input_weights, kind)),
        layers=layers,
        last_tier_layers=last_tier_layers,
        head=LayerFootprint(
            _weights([architecture.final_norm, architecture.head, *architecture.extras], kind),
            scratch_bytes=3 * logit_bytes,
        ),
        max_positions=architecture.max_positions,
        page_tokens=PAGE_TOKENS,
        fixed_bytes=_KERNEL_BYTES + stream_bytes + decode_bytes,
        head_fixed_bytes=3 * logit_bytes,  # They are this rank's logits, the gathered ones and a processed copy.
        bytes_per_position=5 * config.parallel,  # This covers the token history and the page tables.
        hidden_size=architecture.hidden_size,
    )


def eager_decode_bytes(config: EngineConfig, vocabulary_size: int) -> int:
    """Return the part of the footprint's scratch memory that a decode step may use outside its graph."""
    return _KERNEL_BYTES + 6 * 4 * max_decode_tokens(config) * vocabulary_size


def snapshots_on_device(kind: DeviceKind, config: EngineConfig) -> int:
    """Snapshots are in host memory, which counts as device memory only for a CPU worker."""
    return config.snapshots if kind == "cpu" else 0


def _scratch_bytes(sublayer: Sublayer, scratch: Scratch) -> int:
    """Dense matrices in activation order need more, and the sublayer may have stacked them all."""
    shapes = [w.shape for w in sublayer.weights if w.column_order and not (w.shard and w.shard.axis.active)]
    outputs, inputs = sum(rows for rows, _ in shapes), max((columns for _, columns in shapes), default=0)
    return sublayer.scratch_bytes(scratch) + scratch.activation_order(outputs, 2 * inputs)


def _scratch_axis(sublayer: Sublayer) -> ShardAxis | None:
    """An MLP's scratch shrinks with its slice, unless a matrix in activation order makes a rank gather whole rows."""
    is_plain = isinstance(sublayer, MLP) and not any(weight.column_order for weight in sublayer.weights)
    return _axes(sublayer)[0] if is_plain else None


def _axes(sublayer: Sublayer) -> tuple[ShardAxis, ...]:
    return tuple(dict.fromkeys(each.shard.axis for each in sublayer.weights if each.shard))


def _weights(weights: Iterable[WeightSpec], kind: DeviceKind) -> tuple[WeightFootprint, ...]:
    return tuple(_weight(weight, kind) for weight in weights)


def _weight(weight: WeightSpec, kind: DeviceKind) -> WeightFootprint:
    rows, columns = (1, *weight.shape)[-2:]
    if len(weight.shape) == 1 or isinstance(weight, TableSpec):
        return WeightFootprint(weight.name, rows, columns, bits=32, shard=weight.shard)
    if isinstance(weight, HostTableSpec):
        bits = 8 * weight.format.row_bytes(columns) / columns
        return WeightFootprint(weight.name, rows, columns, bits, weight.block, shard=weight.shard, host=kind == "cuda")
    storage, order_bytes, expert_bytes = weight.format.storage(kind), 4 * columns * bool(weight.column_order), 0
    if weight.shard and weight.shard.axis.active:  # Each expert has an order of its own.
        expert_bytes = round(weight.shard.size * round_up(columns, storage.column_multiple) * storage.bits / 8)
        storage, order_bytes = storage._replace(bits=storage.bits + 8 * order_bytes / columns / weight.shard.size), 0
    return WeightFootprint(
        weight.name,
        rows,
        columns,
        bits=storage.bits,
        block=weight.block,
        row_multiple=storage.row_multiple,
        column_multiple=storage.column_multiple,
        shard=weight.shard,
        fixed_bytes=order_bytes,
        expert_bytes=expert_bytes,
    )
