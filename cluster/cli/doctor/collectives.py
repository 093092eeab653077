"""Times the shards' collective operations between real worker processes, which load no weights."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.plan import Device, EngineConfig, Plan, Process, Tier
from tandem.workers.device.devices import bind_device
from tandem.workers.distributed.channel import Rendezvous
from tandem.workers.distributed.collectives import CollectiveError, Collectives, open_store

HIDDEN_SIZE = 5120  # This is the hidden size of a 27B model.
PREFILL_TOKENS = {"cuda": 2048, "cpu": 256}

_DEADLINE_SECONDS = 180  # This exceeds the timeout of the workers' self-test, whose error says more.
_TRIALS = 5
_NO_BYTES: dict[str, Any] = dict.fromkeys(
    ("weight_bytes", "cache_bytes", "scratch_bytes", "runtime_bytes", "total_bytes"), 0
)


@dataclass(frozen=True)
class Timings:
    """The all-reduce latency for one token and for a prefill chunk, and the broadcast bandwidth from rank 0."""

    decode_seconds: float
    prefill_seconds: float
    bytes_per_second: float


def measure(budgets: Sequence[DeviceBudget], peer_access: bool) -> Timings:
    """Time the collectives on these devices. Raise CollectiveError if a worker fails, hangs or gets a wrong result."""
    context = multiprocessing.get_context("forkserver")  # This process has opened the driver, so it cannot fork.
    context.set_forkserver_preload([__name__])
    plan, store = _one_tier(budgets), open_store("127.0.0.1")
    rendezvous = Rendezvous(host="127.0.0.1", port=0, store_port=store.port, secret=b"")
    workers = {}
    try:
        for rank in range(len(budgets)):
            near, far = context.Pipe()
            worker = context.Process(target=_work, args=(far, plan, rank, rendezvous, peer_access), daemon=True)
            worker.start()
            far.close()
            workers[near] = worker
        return _collect(list(workers))
    finally:
        for worker in workers.values():
            worker.kill()
            worker.join()


def _collect(pipes: list[Any]) -> Timings:
    """Return the slowest rank's timings, because a sender can finish before its tensor has arrived."""
    deadline, answers = time.monotonic() + _DEADLINE_SECONDS, []
    while pipes:
        if not (ready := wait(pipes, max(0, deadline - time.monotonic()))):
            raise CollectiveError(f"the workers did not finish in {_DEADLINE_SECONDS} s")
        try:
            answers.append(pipes.pop(pipes.index(ready[0])).recv())
        except EOFError:
            raise CollectiveError("a worker crashed") from None
        if isinstance(answers[-1], str):
            raise CollectiveError(answers[-1])
    return min(answers, key=lambda timings: timings.bytes_per_second)


def _work(pipe: Connection, plan: Plan, rank: int, rendezvous: Rendezvous, peer_access: bool) -> None:
    try:
        device = bind_device(plan.devices[rank], threads=1)
        collectives = Collectives()
        collectives.join(plan, rank, rendezvous, device, peer_access)
        token, chunk = (torch.zeros(count, HIDDEN_SIZE, device=device) for count in (1, PREFILL_TOKENS[device.type]))
        timings = Timings(
            _seconds(lambda: collectives.all_reduce(token, invariant=True), device, repeats=20),
            _seconds(lambda: collectives.all_reduce(chunk, invariant=False), device, repeats=2),
            chunk.nbytes / _seconds(lambda: collectives.broadcast(chunk), device, repeats=2),
        )
        pipe.send(timings)
    except Exception as error:
        pipe.send(str(error) or repr(error))
    pipe.poll(None)  # The worker waits to be killed, because exiting now would fail the slower ranks.


def _seconds(operation: Callable[[], object], device: torch.device, repeats: int) -> float:
    def trial() -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            operation()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - began) / repeats

    trial()
    return statistics.median(trial() for _ in range(_TRIALS))


def _one_tier(budgets: Sequence[DeviceBudget]) -> Plan:
    """Return an empty plan with one rank on each device, all in one tensor-parallel group."""
    ranks = tuple(range(len(budgets)))
    return Plan(
        model="",
        ctx_size=0,
        max_model_len=0,
        largest_ctx_size=0,
        engine_config=EngineConfig(parallel=1, prefill_chunk=1),
        tiers=(Tier(devices=tuple(budget.name for budget in budgets), layers=(0, 0), ranks=ranks),),
        devices=tuple(Device(name=budget.name, uuid=budget.uuid, usable_bytes=0, **_NO_BYTES) for budget in budgets),
        shards=tuple(Process(device=rank, layers=(0, 0), slices={}, **_NO_BYTES) for rank in ranks),
    )
