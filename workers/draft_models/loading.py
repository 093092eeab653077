"""Loads a drafter from its own file, onto the devices that the plan gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tandem.kernels.backends.interface import Kernels
from tandem.placement.schema.plan import Plan
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.draft_models.spec import DrafterSpec
from tandem.workers.drafters.base import Drafter
from tandem.workers.layers.on_device import OnDevice, current
from tandem.workers.models.model import Model
from tandem.workers.runner.startup import Progress, open_loader


def load_drafter(
    plan: Plan,
    blueprint: DrafterSpec,
    kernels: Sequence[Kernels[Any]],
    lent: Mapping[str, Tensor],
    progress: Progress | None = None,
) -> Drafter:
    """`kernels` has an entry for each of the plan's parts, and `lent` the bytes of each weight that a shard lends."""
    assert plan.draft
    architecture, layers = blueprint.architecture, list(blueprint.architecture.layers)
    (home, *away), slices = plan.draft.parts, {k: v for part in plan.draft.parts for k, v in part.slices.items()}
    for part, own_kernels in zip(away, kernels[1:], strict=True):
        with current(own_kernels.device):
            loader = open_loader(plan, part, [architecture], own_kernels)
        for index in range(*part.layers):
            layers[index] = tuple(OnDevice(branch, loader) for branch in layers[index])
    loader = open_loader(plan, home, [architecture], kernels[0], progress, slices)
    for parameter in {architecture.embedding, architecture.head}:
        if blueprint.borrowed.get(parameter.name) in lent:
            loader.borrow(parameter, lent[blueprint.borrowed[parameter.name]])
    model = Model(replace(architecture, layers=tuple(layers)), range(len(layers)), loader, Collectives())
    return blueprint.build(model, loader, plan)
