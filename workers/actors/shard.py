"""The process that owns one rank of the target. It knows nothing of Ray."""

import gc

import torch

from tandem.placement.schema.plan import Plan
from tandem.workers.actors.rank import Rank
from tandem.workers.device.devices import bind_device, kernels_for, memory_in_use
from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.distributed.channel import Channel, ChannelServer, Rendezvous, numeric_address
from tandem.workers.distributed.collectives import Collectives, open_store
from tandem.workers.distributed.name_lookups import keep_lookups_local
from tandem.workers.engine.core import Callers, EngineCore
from tandem.workers.protocol.step import DraftRequest, Step
from tandem.workers.runner.startup import Progress
from tandem.workers.weights.lending import WeightHandles


class Shard:
    def __init__(self, plan: Plan, rank: int, threads: int) -> None:
        self._plan, self._rank, self._threads = plan, rank, threads
        self._process = plan.shards[rank]
        self._device: torch.device | None = None
        self._leader: EngineCore | None = None

    def listen(self, host: str) -> Rendezvous:
        """The leader's first act."""
        host = numeric_address(host)
        keep_lookups_local(host)
        self._callers = Callers()
        doorway = ChannelServer(host, self._callers.admit)
        self._store = open_store(host) if len(self._plan.shards) > 1 else None
        store_port = self._store.port if self._store else 0
        return Rendezvous(host=host, port=doorway.port, store_port=store_port, secret=doorway.secret)

    def load(self, rendezvous: Rendezvous, peer_access: bool = True, progress: Progress | None = None) -> None:
        """Every rank must be in this call at the same time."""
        plan = self._plan
        keep_lookups_local(rendezvous.host)
        self._device = self._bind()
        if self._rank != plan.leader:
            self._link = Channel.connect(rendezvous, "shard")
            self._link.send(self._rank)
        collectives = Collectives()
        collectives.join(plan, self._rank, rendezvous, self._device, peer_access)
        self._loaded = loaded = Rank(plan, self._rank, kernels_for(self._device, self._threads), collectives, progress)
        if self._rank == plan.leader:
            self._leader = EngineCore(plan, loaded.vocabulary_size, loaded.runner, loaded.drafter, self._callers)

    def lend(self) -> WeightHandles:
        return self._loaded.lender.handles()

    def run(self) -> None:
        """Returns only by raising, as when another shard has stopped."""
        HEARTBEAT.start(self._bind())
        gc.freeze()  # A full collection over everything imported would stall a step for a tenth of a second.
        if self._leader:
            self._leader.run()
        runner, drafter = self._loaded.runner, self._loaded.drafter
        while True:
            message = self._link.receive(Step | DraftRequest)
            HEARTBEAT.beats += 1
            if isinstance(message, Step):
                runner.launch(message)
                if drafter:
                    drafter.on_step(message, runner.target_states)
            elif drafter:
                drafter.propose(message)

    def memory(self) -> dict[str, int]:
        return memory_in_use(self._device)

    def _bind(self) -> torch.device:
        return bind_device(self._plan.devices[self._process.device], self._threads)
