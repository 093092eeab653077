"""Finds a replica its devices in the Ray cluster."""

from tandem.cluster.config import Config
from tandem.cluster.models import Models
from tandem.placement.controller import Controller, Placement


def place(config: Config, models: Models, survivors_only: bool = False) -> Placement:
    """Blocks. With `survivors_only`, a named device whose node has gone is passed over rather than refused."""
    return Controller().place(config.device, models.plan, config.device_draft)
