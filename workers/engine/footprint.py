"""The memory that an engine takes for a model, in the planner's terms."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from tandem.kernels.formats import DeviceKind
from tandem.kernels.interface import PAGE_TOKENS
from tandem.kernels.scratch import Scratch
from tandem.placement.footprint import Axis, Cache, Footprint, Stage, Weight
from tandem.placement.plan import Limits
from tandem.workers.engine.step import most_decode_rows
from tandem.workers.models.architecture import Architecture, Branch
from tandem.workers.models.header import Parameter, Table

# cuBLAS's workspace, and the pieces of a weight that is being repacked.
_KERNEL_BYTES = 128 << 20


def footprint(architecture: Architecture, kind: DeviceKind, limits: Limits, decode_rows: int = 0) -> Footprint:
    """`decode_rows` is for a drafter whose passes may have more rows than the target's steps."""
    prefill = Scratch(kind, limits.prefill_chunk, False)
    decode = Scratch(kind, max(decode_rows, most_decode_rows(limits)), True)
    # Graphs keep their memory to themselves, so decode's scratch comes on top of prefill's.
    decode_bytes = max(branch.scratch_bytes(decode) for branches in architecture.layers for branch in branches)
    stream_bytes = 4 * 4 * (prefill.rows + decode.rows) * architecture.width  # the residual, its norm, two deltas
    logit_bytes = 4 * decode.rows * architecture.vocabulary_size

    def caches(branch: Branch) -> Iterator[Cache]:
        with_one_more_slot = branch.caches(replace_fields(limits, parallel=limits.parallel + 1))
        for cache, larger in zip(branch.caches(limits), with_one_more_slot, strict=True):
            slot_bytes = larger.state_bytes - cache.state_bytes
            state_bytes = cache.state_bytes + checkpoints_on_device(kind, limits) * slot_bytes
            yield replace(cache, state_bytes=state_bytes, checkpoint_bytes=slot_bytes)

    def layer(branches: tuple[Branch, ...]) -> Stage:
        return Stage(
            weights=_weights((each for branch in branches for each in branch.parameters), kind),
            caches=tuple(cache for branch in branches for cache in caches(branch)),
            scratch_bytes=max(branch.scratch_bytes(prefill) for branch in branches),
            sums=tuple(map(_axes, branches)),
        )

    return Footprint(
        path=str(architecture.checkpoint.path),
        embedding=Stage(_weights([architecture.embedding], kind)),
        layers=tuple(layer(branches) for branches in architecture.layers),
        head=Stage(
            _weights([architecture.final_norm, architecture.head, *architecture.extras], kind),
            scratch_bytes=3 * logit_bytes,
        ),
        max_positions=architecture.max_positions,
        page_tokens=PAGE_TOKENS,
        fixed_bytes=_KERNEL_BYTES + stream_bytes + decode_bytes,
        head_fixed_bytes=3 * logit_bytes,  # a rank's own, everyone's, and those joined or penalised
        bytes_per_position=5 * limits.parallel,  # token history and page tables
        width=architecture.width,
    )


def checkpoints_on_device(kind: DeviceKind, limits: Limits) -> int:
    """Checkpoints are in host memory, which is a CPU worker's own."""
    return limits.checkpoints if kind == "cpu" else 0


def _axes(branch: Branch) -> tuple[Axis, ...]:
    return tuple(dict.fromkeys(each.cut.axis for each in branch.parameters if each.cut))


def _weights(parameters: Iterable[Parameter], kind: DeviceKind) -> tuple[Weight, ...]:
    return tuple(_weight(parameter, kind) for parameter in parameters)


def _weight(parameter: Parameter, kind: DeviceKind) -> Weight:
    if len(parameter.shape) == 1:
        return Weight(parameter.name, 1, parameter.shape[0], bits=32, cut=parameter.cut)
    rows, columns = parameter.shape
    if isinstance(parameter, Table):
        return Weight(parameter.name, rows, columns, bits=32, cut=parameter.cut)
    storage = parameter.format.storage(kind)
    return Weight(
        parameter.name,
        rows,
        columns,
        bits=storage.bits,
        block=parameter.format.block,
        row_multiple=storage.row_multiple,
        column_multiple=storage.column_multiple,
        cut=parameter.cut,
    )
