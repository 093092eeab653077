"""The process that owns one rank of the target. It knows nothing of Ray."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from tandem.kernels.interface import Kernels
from tandem.placement.plan import Plan
from tandem.workers.checkpoint.opening import open_checkpoint
from tandem.workers.collectives import Collectives, open_store
from tandem.workers.devices import bind, kernels_for, memory_in_use
from tandem.workers.drafters.base import Drafter
from tandem.workers.drafters.model import ModelDrafter
from tandem.workers.drafters.ngram import NgramDrafter
from tandem.workers.drafters.remote import RemoteDrafter
from tandem.workers.engine.leader import Callers, Leader
from tandem.workers.engine.startup import start_runner
from tandem.workers.engine.step import Step
from tandem.workers.link import Doorway, Link, Rendezvous
from tandem.workers.models.registry import describe


class Shard:
    def __init__(self, plan: Plan, rank: int, threads: int) -> None:
        self._plan, self._rank, self._threads = plan, rank, threads
        self._process = plan.shards[rank]
        self._device: torch.device | None = None
        self._leader: Leader | None = None

    def listen(self, host: str) -> Rendezvous:
        """The leader's first act."""
        self._callers = Callers()
        doorway = Doorway(host, self._callers.admit)
        self._store = open_store(host) if len(self._plan.shards) > 1 else None
        store_port = self._store.port if self._store else 0
        return Rendezvous(host=host, port=doorway.port, store_port=store_port, secret=doorway.secret)

    def load(
        self, rendezvous: Rendezvous, peer_access: bool = True, progress: Callable[[float], None] | None = None
    ) -> None:
        """Every rank must be in this call at the same time."""
        plan = self._plan
        self._device = self._bind()
        if self._rank != plan.leader:
            self._link = Link.connect(rendezvous, "shard")
        collectives = Collectives()
        collectives.join(plan, self._rank, rendezvous, self._device, peer_access)
        kernels = kernels_for(self._device, self._threads)
        architecture = describe(open_checkpoint(plan.model))
        self._runner = start_runner(plan, self._process, architecture, kernels, collectives, progress)
        if self._rank == plan.leader:
            drafter = self._drafter(kernels, architecture.vocabulary_size)
            self._leader = Leader(plan, architecture.vocabulary_size, self._runner, drafter, self._callers)

    def run(self) -> None:
        """Returns only by raising, as when another shard has stopped."""
        self._bind()
        gc.freeze()  # A full collection over everything imported would stall a step for a tenth of a second.
        if self._leader:
            self._leader.run()
        else:
            while True:
                self._runner.launch(self._link.receive(Step))

    def memory(self) -> dict[str, int]:
        return memory_in_use(self._device)

    def _bind(self) -> torch.device:
        return bind(self._plan.devices[self._process.device], self._threads)

    def _drafter(self, kernels: Kernels[Any], vocabulary_size: int) -> Drafter | None:
        plan = self._plan
        if plan.draft is None:
            return NgramDrafter() if plan.spec_type == "ngram" else None
        if plan.draft.inline:
            return ModelDrafter(plan, kernels, bytes_taken=self._process.total_bytes - self._process.runtime_bytes)
        return RemoteDrafter(vocabulary_size)
