"""The drafters that have weights: which one a file is, and the memory that it and its target take."""

from dataclasses import replace
from pathlib import Path

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.kernels.quant.formats import DeviceKind
from tandem.placement.schema.footprint import Footprint, LayerFootprint, WeightFootprint
from tandem.placement.schema.plan import EngineConfig, Plan
from tandem.workers.draft_models.assistant import PREFIX, assistant
from tandem.workers.draft_models.dflash import dflash
from tandem.workers.draft_models.ds4 import DSPARK_FILE, FAMILY, MTP_FILE, as_dflash
from tandem.workers.draft_models.eagle3 import eagle3
from tandem.workers.draft_models.mtp import has_mtp, mtp
from tandem.workers.draft_models.spec import DrafterSpec
from tandem.workers.drafters.autoregressive import num_kept_states
from tandem.workers.drafters.simple import simple
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.known_keys import KEYS, refuse_unknown_keys
from tandem.workers.protocol.step import max_decode_tokens, max_step_tokens
from tandem.workers.runner.footprint import checkpoints_on_device, footprint
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.weights.header import Header

_READERS = {"dflash": dflash, "eagle3": eagle3, "gemma4-assistant": assistant}


def describe_drafter(
    target: Architecture, path: str | Path | None, spec_type: str | None, window: int | None = None
) -> DrafterSpec | None:
    """None for one without weights. A file says for itself what it is; one that does not fit its target is refused."""
    if path is None:
        return mtp(target.checkpoint, target) if spec_type == "draft-mtp" else None
    checkpoint = open_checkpoint(path)
    if (family := FAMILY if checkpoint.architecture in (DSPARK_FILE, MTP_FILE) else checkpoint.architecture) in KEYS:
        refuse_unknown_keys(checkpoint, family)
    if checkpoint.architecture == DSPARK_FILE:
        checkpoint = as_dflash(checkpoint, target.checkpoint)
    header = Header(checkpoint, PREFIX if checkpoint.architecture == "gemma4-assistant" else "")
    if reader := _READERS.get(checkpoint.architecture):
        blueprint = reader(header, target, window)
        header.refuse_unclaimed()
    elif has_mtp(checkpoint) and (spec_type == "draft-mtp" or not header.has("blk.0.attn_norm.weight")):
        blueprint = mtp(checkpoint, target)
    else:
        blueprint = simple(checkpoint, target)
    # llama.cpp's users name DFlash2 files either way.
    if spec_type not in (None, blueprint.spec_type, blueprint.spec_type.removesuffix("2")):
        header.refuse(f"this is a {blueprint.spec_type} drafter, but --spec-type is {spec_type}")
    return blueprint


def planned_drafter(plan: Plan, target: Architecture) -> DrafterSpec | None:
    path = plan.draft.model if plan.draft else plan.sharded_draft
    return describe_drafter(target, path, plan.spec_type, plan.engine_config.draft_window)


def footprints(
    target: Architecture, drafter: DrafterSpec | None, kind: DeviceKind, limits: EngineConfig
) -> tuple[Footprint, Footprint | None]:
    """The target's and the drafter's. A sharded one is a part of the target's last tier."""
    own = footprint(target, kind, limits)
    if drafter is None:
        return own, None
    if drafter.encoder is None:
        return own, footprint(drafter.architecture, kind, limits)
    rows, drafted_rows = max_step_tokens(limits), limits.parallel * (1 + limits.draft_max)
    draft = footprint(drafter.architecture, kind, limits, drafted_rows)
    outputs, inputs = drafter.encoder.shape
    # The features as they come, and twice more on their way through a norm; and each slot's latest states.
    # Where MTP reads several streams, each is a row of its product, and the target keeps them too.
    streams = NUM_STREAMS if drafter.chained and target.final_connection else 1
    row_bytes = streams * inputs * (2 if kind == "cuda" else 4)
    feature_bytes = rows * row_bytes
    kept_bytes = feature_bytes * (1 + (streams > 1)) + 4 * 4 * drafted_rows * streams * outputs
    chain_bytes = 4 * num_kept_states(limits) * streams * drafter.architecture.hidden_size if drafter.chained else 0
    kept_bytes += checkpoints_on_device(kind, limits) * chain_bytes
    draft = replace(draft, head_snapshot_bytes=chain_bytes)

    def encoding(count: int, invariant: bool) -> int:
        return Scratch(kind, streams * count, invariant).matmul(outputs, inputs) + 3 * count * row_bytes

    encoding_bytes = encoding(rows, False)
    if not drafter.sharded:
        head = replace(draft.head, scratch_bytes=max(draft.head.scratch_bytes, encoding_bytes))
        draft = replace(
            draft, head=head, head_fixed_bytes=draft.head_fixed_bytes + kept_bytes, borrowed=drafter.borrowed
        )
        return replace(own, fixed_bytes=own.fixed_bytes + feature_bytes), draft
    stages = own.head, draft.embedding, *draft.layers, draft.head
    layers, unplaced, first_read = _beside_their_caches(
        own.layers, [each for stage in stages for each in stage.weights]
    )
    head = LayerFootprint(
        weights=unplaced,
        caches=tuple(cache for stage in stages for cache in stage.caches),
        scratch_bytes=max(encoding_bytes, *(stage.scratch_bytes for stage in stages)),
    )
    # Its graphs encode a step's rows, or draft one row a sequence.
    graph_bytes = encoding(max_decode_tokens(limits), True) + draft.head_fixed_bytes // (1 + limits.draft_max)
    one_each, checkpoint = Scratch(kind, limits.parallel, True), drafter.architecture.checkpoint
    graph_bytes += max(branch.scratch_bytes(one_each) for layer in drafter.architecture.layers for branch in layer)
    return replace(
        own,
        layers=layers,
        head=head,
        last_tier_layers=len(layers) - first_read,
        sharded_draft=None if checkpoint.path == target.checkpoint.path else str(checkpoint.path),
        head_fixed_bytes=own.head_fixed_bytes + kept_bytes + graph_bytes,
        bytes_per_position=2 * own.bytes_per_position,
        head_snapshot_bytes=chain_bytes,
    ), None


def _beside_their_caches(
    layers: tuple[LayerFootprint, ...], weights: list[WeightFootprint]
) -> tuple[tuple[LayerFootprint, ...], tuple[WeightFootprint, ...], int]:
    """A weight that is split as one of the target's caches is goes to that layer, so that a rank gets matching heads.

    Returns the layers, the other weights, and the first layer that the last tier must therefore hold.
    """
    owners = {cache.axis: index for index, layer in enumerate(layers) for cache in layer.caches}
    places = [owners.get(weight.shard.axis) if weight.shard else None for weight in weights]

    def at(place: int | None) -> tuple[WeightFootprint, ...]:
        return tuple(weight for weight, each in zip(weights, places, strict=True) if each == place)

    first = min((place for place in places if place is not None), default=len(layers) - 1)
    return tuple(replace(layer, weights=layer.weights + at(i)) for i, layer in enumerate(layers)), at(None), first
