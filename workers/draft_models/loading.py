"""Loads a drafter from its own file, onto the devices that the plan gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.backends.reference import ReferenceKernels
from tandem.placement.schema.plan import Plan, Slice
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.draft_models.spec import DrafterSpec
from tandem.workers.drafters.base import Drafter
from tandem.workers.drafters.block import BlockDrafter
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.on_device import OnDevice, device_guard
from tandem.workers.models.model import Model
from tandem.workers.runner.cache_identity import cache_identity
from tandem.workers.runner.startup import open_loader
from tandem.workers.weights.header import HostTableSpec
from tandem.workers.weights.loader import Progress, WeightLoader


def load_drafter(
    plan: Plan,
    spec: DrafterSpec,
    kernels: Sequence[Kernels[Any]],
    lent: Mapping[str, Tensor],
    progress: Progress | None = None,
) -> Drafter:
    """`kernels` has an entry for each part of the plan's drafter.

    `lent` has the bytes of the weights that a shard lends.
    """
    assert plan.draft
    architecture, layers = spec.architecture, list[Any](spec.architecture.layers)
    (main, *others), slices = plan.draft.parts, {k: v for part in plan.draft.parts for k, v in part.slices.items()}
    identity = cache_identity(plan, "drafter", plan.draft.parts)
    kv_cache = KVCache(plan.engine_config, plan.ctx_size, kernels[0].device, identity)
    for part, own_kernels in zip(others, kernels[1:], strict=True):
        with device_guard(own_kernels.device):
            loader = open_loader(plan, part, [architecture], own_kernels)
        view = kv_cache.on(own_kernels.device)
        for index in range(*part.layers):
            layers[index] = tuple(OnDevice(sublayer, loader, view) for sublayer in layers[index])
    embedding, host_table = architecture.embedding, None
    if isinstance(embedding, HostTableSpec) and spec.borrowed[embedding.name] not in lent:
        # Only the host reads the table, so a loader for the CPU leaves it unpinned.
        host_table = WeightLoader(architecture.checkpoint, slices, ReferenceKernels()).host_table(embedding)
        slices[embedding.name] = Slice((0, 0), (0, 0))
    loader = open_loader(plan, main, [architecture], kernels[0], progress, slices)
    for weight in {architecture.embedding, architecture.head}:
        if spec.borrowed.get(weight.name) in lent:
            loader.borrow(weight, lent[spec.borrowed[weight.name]])
    model = Model(replace(architecture, layers=tuple(layers)), range(len(layers)), loader, Collectives(), kv_cache)
    drafter = spec.build(model, loader, plan)
    if host_table:
        assert isinstance(drafter, BlockDrafter)
        drafter.use_host_embedding(host_table)
    return drafter
