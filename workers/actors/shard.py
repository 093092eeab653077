"""The process that owns one rank of the target model. It does not depend on Ray."""

import gc

import torch

from tandem.kernels.ops.moe.pool import ExpertPool
from tandem.placement.schema.plan import Plan
from tandem.workers.actors.rank import Rank
from tandem.workers.device.devices import bind_device, kernels_for, memory_in_use
from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.distributed.channel import Channel, ChannelServer, Rendezvous, numeric_address
from tandem.workers.distributed.collectives import Collectives, open_store
from tandem.workers.distributed.name_lookups import keep_lookups_local
from tandem.workers.distributed.routes import Route
from tandem.workers.engine.core import EngineCore
from tandem.workers.engine.disk_sync import run_transfers
from tandem.workers.protocol.step import DraftRequest, Resume, Step
from tandem.workers.speculative.remote import ShardedDrafter
from tandem.workers.speculative.speculator import Speculator
from tandem.workers.weights.lending import LendingProbe, WeightHandles
from tandem.workers.weights.loader import Progress


class Shard:
    """The leader runs the engine loop. Every other rank runs the steps that the leader sends it."""

    def __init__(self, plan: Plan, rank: int, threads: int) -> None:
        self._plan, self._rank, self._threads = plan, rank, threads
        self._device: torch.device | None = None
        self._collectives = Collectives()
        self._engine: EngineCore | None = None
        self._pool: ExpertPool | None = None

    def listen(self, host: str) -> Rendezvous:
        """Open the ports that the other processes connect to. Only the leader does this, before `join`."""
        host = numeric_address(host)
        keep_lookups_local(host)
        self._server = server = ChannelServer(host)
        self._store = store = open_store(host) if len(self._plan.shards) > 1 else None
        return Rendezvous(host=host, port=server.port, store_port=store.port if store else 0, secret=server.secret)

    def join(self, rendezvous: Rendezvous, route: Route) -> None:
        """Connect to the other ranks, and test the route. All ranks make this call and the next two together."""
        keep_lookups_local(rendezvous.host)
        self._device = self._bind_device()
        if self._rank != self._plan.leader:
            self._channel = Channel.connect(rendezvous, "shard")
            self._channel.send(self._rank)
        self._collectives.join(self._plan, self._rank, rendezvous, self._device, route)

    def try_custom_all_reduce(self, route: Route) -> str | None:
        assert self._device
        return self._collectives.try_custom_all_reduce(self._device, route)

    def load(self, progress: Progress | None = None) -> None:
        assert self._device
        plan, kernels = self._plan, kernels_for(self._device, self._threads)
        self._loaded = Rank(plan, self._rank, kernels, self._collectives, progress)
        self._pool = kernels.expert_pool
        if self._rank == plan.leader:
            self._engine = self._make_engine()

    def lend_probe(self) -> WeightHandles:
        """Lend a throwaway tensor. Call `end_probe` once the draft worker has checked it."""
        assert self._device
        self._probe = LendingProbe(self._device)
        return self._probe.handles

    def end_probe(self) -> None:
        self._probe.check_intact()
        del self._probe

    def lend(self) -> WeightHandles:
        """Return handles to the weights that the draft worker borrows from this rank."""
        return self._loaded.lender.handles()

    def run(self) -> None:
        """Run steps until an exception, such as the loss of another shard, ends the loop."""
        HEARTBEAT.start(self._bind_device())
        gc.freeze()  # A full collection over everything imported would stall a step for a tenth of a second.
        if self._engine:
            self._engine.run()
        self._obey_leader()

    def memory(self) -> dict[str, int]:
        """Return the memory in use and, if experts are in host RAM, how often decode has found them in the pool."""
        if not (pool := self._pool):
            return memory_in_use(self._device)
        (hits, misses), slots = pool.counts(), len(pool.data) + len(pool.extra_slots or ())
        counts = dict(expert_hits=hits, expert_misses=misses, expert_copies=pool.copied(), expert_slots=slots)
        return memory_in_use(self._device) | counts

    def _obey_leader(self) -> None:
        """Run what the leader sends. A paused prefill step calls this too, and it then returns on `Resume`."""
        runner, drafter = self._loaded.runner, self._loaded.drafter
        while not isinstance(message := self._channel.receive(Step | DraftRequest | Resume), Resume):
            HEARTBEAT.beats += 1
            if isinstance(message, Step) and message.answered:
                self._channel.send(run_transfers(message, runner, drafter))
            elif isinstance(message, Step):
                runner.launch(message, pause=self._obey_leader)
                if drafter:
                    drafter.on_step(message, runner.target_states)
            elif drafter:
                drafter.propose(message)

    def _make_engine(self) -> EngineCore:
        plan, drafter = self._plan, self._loaded.drafter
        # Each rank's first message is its number.
        ranks = sorted((self._server.shards.get() for _ in plan.shards[1:]), key=lambda channel: channel.receive(int))
        if drafter and self._loaded.sharded_drafter:
            drafter = ShardedDrafter(drafter, ranks[plan.leader :])
        return EngineCore(plan, self._loaded.runner, Speculator(plan.engine_config, drafter), self._server, ranks)

    def _bind_device(self) -> torch.device:
        return bind_device(self._plan.devices[self._plan.shards[self._rank].device], self._threads)
