"""Implements `tandem plan`, for one model or for each of several. It imports torch, but not Ray."""

import sys
from collections.abc import Sequence

import msgspec

from tandem.cluster.config import Config
from tandem.cluster.deployments.catalog import read_catalog, replica_settings
from tandem.cluster.errors import ConfigError
from tandem.cluster.planning.generation_config import request_defaults
from tandem.cluster.planning.gpu_specs import budgets_without_ray
from tandem.cluster.planning.models import Models
from tandem.cluster.planning.plan_table import format_plan
from tandem.cluster.supervisor.neighbours import Neighbours
from tandem.placement.hardware.selection import Machine
from tandem.placement.schema.options import PlanRefused
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.sources.header_copies import HeaderCopies


def print_plan(config: Config, machines: Sequence[Machine] | None, as_json: bool) -> int:
    print(_plan_text(config, machines, as_json, Neighbours()))
    return 0


def print_plans(config: Config, machines: Sequence[Machine] | None, as_json: bool) -> int:
    """Print each model's plan as if it were loaded first. The exit status is 1 if any is refused."""
    entries, plans = read_catalog(replica_settings(config)), {}
    for entry in entries:
        try:
            if not entry.config:
                raise ConfigError(entry.error)
            if entry.note:
                print(f"Note: {entry.name}: {entry.note}", file=sys.stderr)
            plans[entry.name] = _plan_text(entry.config, machines, as_json, Neighbours.of_server(config))
        except (ConfigError, CheckpointError, PlanRefused) as refusal:
            print(f"tandem plan: {entry.name}: {refusal}", file=sys.stderr)
    if as_json:
        print(msgspec.json.encode({name: msgspec.Raw(text) for name, text in plans.items()}).decode())
    else:
        print("\n\n".join(f"[{name}]\n{text}" for name, text in plans.items()))
    return int(len(plans) < len(entries))


def _plan_text(config: Config, machines: Sequence[Machine] | None, as_json: bool, neighbours: Neighbours) -> str:
    with HeaderCopies() as headers:
        models = Models(config, headers)
        request_defaults(config, models.target.checkpoint)  # This refuses the settings that `serve` would refuse.
        if models.draft_path:
            models.load_text()
        plan = neighbours.plan(config, budgets_without_ray(config, machines), models)
    return headers.with_remote_names(msgspec.json.encode(plan).decode() if as_json else format_plan(plan))
