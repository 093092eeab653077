"""Recognises which kind of drafter a file holds."""

from pathlib import Path

from tandem.placement.schema.plan import Plan
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.checkpoint.rope_overrides import with_targets_rope
from tandem.workers.draft_models import ds4
from tandem.workers.draft_models.assistant import PREFIX, assistant
from tandem.workers.draft_models.dflash import dflash
from tandem.workers.draft_models.eagle3 import eagle3
from tandem.workers.draft_models.known_keys import refuse_unknown_drafter_keys
from tandem.workers.draft_models.mtp import has_mtp, mtp
from tandem.workers.draft_models.spec import DrafterSpec
from tandem.workers.drafters.simple import ModelDrafter
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.weights.header import Header

_READERS = {"dflash": dflash, "eagle3": eagle3, "gemma4-assistant": assistant}


def describe_drafter(
    target: Architecture, path: str | Path | None, spec_type: str | None, window: int | None = None
) -> DrafterSpec | None:
    """Return the drafter's spec, or None for a drafter without weights.

    A file that does not fit the target is refused.
    """
    if path is None:
        return mtp(target.checkpoint, target) if spec_type == "draft-mtp" else None
    checkpoint = open_checkpoint(path)
    family = ds4.FAMILY if checkpoint.architecture in (ds4.DSPARK_FILE, ds4.MTP_FILE) else checkpoint.architecture
    refuse_unknown_drafter_keys(checkpoint, family)
    if checkpoint.architecture == "gemma4-assistant":  # It attends to the target's own keys.
        checkpoint = with_targets_rope(checkpoint, family, target.checkpoint)
    if ds4.has_dspark(checkpoint):
        checkpoint = ds4.as_dflash(checkpoint, target.checkpoint)
    header = Header(checkpoint, PREFIX if checkpoint.architecture == "gemma4-assistant" else "")
    is_target = checkpoint.path == target.checkpoint.path  # vLLM's users name the model again to mean its MTP block.
    if reader := _READERS.get(checkpoint.architecture):
        spec = reader(header, target, window)
        header.refuse_unused()
    elif has_mtp(checkpoint) and (spec_type == "draft-mtp" or is_target or not header.has("blk.0.attn_norm.weight")):
        spec = mtp(with_targets_rope(checkpoint, family, target.checkpoint), target)
    else:
        spec = simple(checkpoint, target)
    # llama.cpp's users give DFlash2 files either draft-dflash or draft-dflash2.
    if spec_type not in (None, spec.spec_type, spec.spec_type.removesuffix("2")):
        header.refuse(f"this is a {spec.spec_type} drafter, but --spec-type is {spec_type}")
    return spec


def planned_drafter(plan: Plan, target: Architecture) -> DrafterSpec | None:
    path = plan.draft.model if plan.draft else plan.sharded_draft
    return describe_drafter(target, path, plan.spec_type, plan.engine_config.draft_window)


def simple(checkpoint: Checkpoint, target: Architecture) -> DrafterSpec:
    """Describe a draft model. The name comes from llama.cpp's `--spec-type draft-simple`."""
    architecture = describe(checkpoint)
    if architecture.keeps_state:
        raise CheckpointError(
            f"{checkpoint.path}: a {checkpoint.architecture} model cannot be a draft-simple drafter, because its "
            "state cannot be rolled back over several steps. Use --spec-type draft-mtp or ngram, or another drafter."
        )
    return DrafterSpec(
        spec_type="draft-simple",
        architecture=architecture,
        build=lambda model, loader, plan: ModelDrafter(model, plan, target.vocabulary_size),
        default_length=4,
    )
