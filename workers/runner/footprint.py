"""The memory that an engine takes for a model, in the planner's terms."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import PAGE_TOKENS
from tandem.kernels.quant.formats import DeviceKind
from tandem.placement.schema.footprint import CacheFootprint, Footprint, LayerFootprint, ShardAxis, WeightFootprint
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.models.architecture import Architecture, Sublayer
from tandem.workers.protocol.step import max_decode_tokens
from tandem.workers.weights.header import TableSpec, WeightSpec

# cuBLAS's workspace, and the pieces of a weight that is being repacked.
_KERNEL_BYTES = 128 << 20


def footprint(architecture: Architecture, kind: DeviceKind, limits: EngineConfig, decode_rows: int = 0) -> Footprint:
    """`decode_rows` is for a drafter whose passes may have more rows than the target's steps."""
    prefill = Scratch(kind, limits.prefill_chunk, False)
    decode = Scratch(kind, max(decode_rows, max_decode_tokens(limits)), True)
    # Graphs keep their memory to themselves, so decode's scratch comes on top of prefill's.
    decode_bytes = max(branch.scratch_bytes(decode) for branches in architecture.layers for branch in branches)
    stream_bytes = (
        4 * 4 * (prefill.tokens + decode.tokens) * architecture.hidden_size
    )  # the residual, its norm, two deltas
    logit_bytes = 4 * decode.tokens * architecture.vocabulary_size

    def caches(branch: Sublayer) -> Iterator[CacheFootprint]:
        with_one_more_slot = branch.caches(replace_fields(limits, parallel=limits.parallel + 1))
        for cache, larger in zip(branch.caches(limits), with_one_more_slot, strict=True):
            slot_bytes = larger.state_bytes - cache.state_bytes
            state_bytes = cache.state_bytes + checkpoints_on_device(kind, limits) * slot_bytes
            yield replace(cache, state_bytes=state_bytes, snapshot_bytes=slot_bytes)

    def layer(branches: tuple[Sublayer, ...]) -> LayerFootprint:
        return LayerFootprint(
            weights=_weights((each for branch in branches for each in branch.weights), kind),
            caches=tuple(cache for branch in branches for cache in caches(branch)),
            scratch_bytes=max(branch.scratch_bytes(prefill) for branch in branches),
            all_reduces=tuple(map(_axes, branches)),
        )

    return Footprint(
        path=str(architecture.checkpoint.path),
        embedding=LayerFootprint(_weights([architecture.embedding], kind)),
        layers=tuple(layer(branches) for branches in architecture.layers),
        head=LayerFootprint(
            _weights([architecture.final_norm, architecture.head, *architecture.extras], kind),
            scratch_bytes=3 * logit_bytes,
        ),
        max_positions=architecture.max_positions,
        page_tokens=PAGE_TOKENS,
        fixed_bytes=_KERNEL_BYTES + stream_bytes + decode_bytes,
        head_fixed_bytes=3 * logit_bytes,  # a rank's own, everyone's, and those joined or penalised
        bytes_per_position=5 * limits.parallel,  # token history and page tables
        hidden_size=architecture.hidden_size,
    )


def checkpoints_on_device(kind: DeviceKind, limits: EngineConfig) -> int:
    """Checkpoints are in host memory, which is a CPU worker's own."""
    return limits.snapshots if kind == "cpu" else 0


def _axes(branch: Sublayer) -> tuple[ShardAxis, ...]:
    return tuple(dict.fromkeys(each.shard.axis for each in branch.weights if each.shard))


def _weights(weights: Iterable[WeightSpec], kind: DeviceKind) -> tuple[WeightFootprint, ...]:
    return tuple(_weight(parameter, kind) for parameter in weights)


def _weight(parameter: WeightSpec, kind: DeviceKind) -> WeightFootprint:
    if len(parameter.shape) == 1:
        return WeightFootprint(parameter.name, 1, parameter.shape[0], bits=32, shard=parameter.shard)
    rows, columns = parameter.shape
    if isinstance(parameter, TableSpec):
        return WeightFootprint(parameter.name, rows, columns, bits=32, shard=parameter.shard)
    storage = parameter.format.storage(kind)
    return WeightFootprint(
        parameter.name,
        rows,
        columns,
        bits=storage.bits,
        block=parameter.format.block,
        row_multiple=storage.row_multiple,
        column_multiple=storage.column_multiple,
        shard=parameter.shard,
    )
