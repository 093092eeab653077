"""Resolves the settings of the routes for embeddings and for filling in the middle."""

from typing import Any

from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.checkpoint.pooling import LACKS_HEAD, POOLING_TYPES


def route_defaults(config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings that are on. Without `pooling`, the model serves no embeddings."""
    stated = checkpoint.metadata.get(f"{checkpoint.architecture}.pooling_type", 0)
    own = POOLING_TYPES[stated] if stated in (1, 2, 3) else None
    if config.embeddings and stated and not (config.pooling or own):
        raise ConfigError(f"{checkpoint.path}: its pooling_type {stated!r:.40} is not supported; give --pooling")
    settings = {
        "pooling": config.pooling or own or ("last" if config.embeddings else None),
        "embd_normalize": config.embd_normalize,
        "embeddings_only": checkpoint.metadata.get(LACKS_HEAD) or None,
        "spm_infill": config.spm_infill or None,
    }
    return {name: value for name, value in settings.items() if value is not None}
