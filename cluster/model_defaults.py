"""Resolves the values that a server uses for the fields that a request leaves out."""

from typing import Any

from tandem.cluster.config import Config
from tandem.workers.checkpoint.base import Checkpoint


def request_defaults(config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    return config.request_defaults | {"prefill_assistant": config.prefill_assistant}
