"""Adapts the settings to the devices that remain after a node has left the cluster."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

from tandem.cluster.config import Config
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.options import DevicesUnavailable


def without_devices(config: Config, lost: Collection[str]) -> Config:
    """Remove the lost devices, and their entries in --tensor-split and --device-memory."""
    changes: dict[str, Any] = {"device_draft": None} if config.device_draft in lost else {}
    kept = [name not in lost for name in config.device or ()]
    if kept and not any(kept):
        raise DevicesUnavailable(f"The nodes of {', '.join(lost)} have left the cluster.")
    if kept and config.device_draft and config.device_draft not in (config.device or ()):
        kept.append(config.device_draft not in lost)
    for name in ("device", "tensor_split", "device_memory"):
        if config.device and len(values := getattr(config, name) or ()) >= len(config.device):
            changes[name] = tuple(compress(values, kept))
    return config.model_copy(update=changes) if lost else config


def relax_settings(config: Config, budgets: Sequence[DeviceBudget]) -> Config:
    """Drop the settings that need more devices than remain."""
    count = sum(not budget.draft_only for budget in budgets)
    changes: dict[str, Any] = {}
    if len(config.tensor_split or ()) > count:
        changes["tensor_split"] = None
    if config.device_memory and len(config.device_memory) > len(budgets):
        changes["device_memory"] = (min(config.device_memory),)
    if (config.pipeline_parallel_size or 0) * (config.tier_width or 1) > count:
        changes |= {"pipeline_parallel_size": None, "tensor_parallel_size": config.tier_width or 1}
    return config.model_copy(update=changes)
