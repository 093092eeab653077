"""A small, ordinary model with the target's vocabulary, used as a drafter."""

from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.draft_models.spec import DrafterSpec
from tandem.workers.drafters.simple import ModelDrafter
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.registry import describe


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
