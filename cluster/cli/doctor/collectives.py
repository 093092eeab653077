"""Times the shards' collectives, and tests the sharing of memory, between real processes that load no weights."""

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.plan import Device, EngineConfig, Plan, Process, Tier
from tandem.workers.device.devices import bind_device
from tandem.workers.distributed.channel import Rendezvous
from tandem.workers.distributed.collectives import CollectiveError, Collectives, open_store
from tandem.workers.distributed.routes import Route
from tandem.workers.weights.lending import LendingError, LendingProbe

HIDDEN_SIZE = 5120  # This is the hidden size of a 27B model.
PREFILL_TOKENS = {"cuda": 2048, "cpu": 256}

_DEADLINE_SECONDS = 180  # This exceeds the timeout of the workers' self-test, whose error says more.
_TRIALS = 5
_NCCL_TRANSPORTS = {"P2P": "peer access", "SHM": "shared memory", "NET": "sockets"}
_NO_BYTES: dict[str, Any] = dict.fromkeys(
    ("weight_bytes", "cache_bytes", "scratch_bytes", "runtime_bytes", "total_bytes"), 0
)


class CustomAllReduceError(CollectiveError):
    """NCCL passed its test, but the trial of the low-latency all-reduce failed."""


class _WorkerFailed(Exception):
    """A worker raised an exception, crashed or hung."""


@dataclass(frozen=True)
class Timings:
    """The all-reduce latency for one token and for a prefill chunk, and the broadcast bandwidth from rank 0."""

    decode_seconds: float
    prefill_seconds: float
    bytes_per_second: float
    custom_all_reduce: str | None = None  # This is its transport, if it is used.
    nccl_transports: tuple[str, ...] = ()  # NCCL's log names these.


def measure(plan: Plan, route: Route) -> Timings:
    """Time the collectives on `one_tier`'s plan. Raise CollectiveError if a worker fails, hangs or is wrong."""
    store = open_store("127.0.0.1")
    rendezvous = Rendezvous(host="127.0.0.1", port=0, store_port=store.port, secret=b"")
    with tempfile.TemporaryDirectory() as logs:
        arguments = [(plan, rank, rendezvous, route, f"{logs}/{rank}") for rank in range(len(plan.shards))]
        with _workers([(_time_collectives, *each) for each in arguments]) as pipes:
            for error_type in (CollectiveError, CustomAllReduceError, CollectiveError):  # Each step has an answer.
                try:
                    answers = _collect(pipes)
                except _WorkerFailed as failure:
                    raise error_type(str(failure)) from None
        text = "".join(log.read_text(errors="replace") for log in Path(logs).iterdir())
    # The slowest rank counts, because a sender can finish before its tensor has arrived.
    return replace(min(answers, key=lambda timings: timings.bytes_per_second), nccl_transports=nccl_transports(text))


def nccl_transports(log: str) -> tuple[str, ...]:
    """Return the transports of the connections in a log that NCCL wrote under NCCL_DEBUG=INFO."""
    return tuple(name for word, name in _NCCL_TRANSPORTS.items() if re.search(rf"Channel .* via {word}\b", log))


def probe_lending(device: Device) -> None:
    """Lend a tensor from one process to another, as a shard does to a drafter. Raise LendingError if that fails."""
    with _workers([(_lend, device), (_borrow, device)]) as (lender, borrower):
        try:
            borrower.send(*_collect([lender]))
            _collect([borrower])
            lender.send(None)
            _collect([lender])
        except (_WorkerFailed, BrokenPipeError) as failure:
            raise LendingError(str(failure)) from None


@contextmanager
def _workers(jobs: Sequence[tuple[Any, ...]]) -> Iterator[list[Any]]:
    """Start a process for each function and its arguments, and yield their pipes."""
    context = multiprocessing.get_context("forkserver")  # This process has opened the driver, so it cannot fork.
    context.set_forkserver_preload([__name__])
    workers = {}
    try:
        for job in jobs:
            near, far = context.Pipe()
            worker = context.Process(target=_work, args=(far, *job), daemon=True)
            worker.start()
            far.close()
            workers[near] = worker
        yield list(workers)
    finally:
        for worker in workers.values():
            worker.kill()
            worker.join()


def _collect(pipes: Sequence[Any]) -> list[Any]:
    """Return one answer from each worker, in order of arrival."""
    deadline, pending, answers = time.monotonic() + _DEADLINE_SECONDS, list(pipes), []
    while pending:
        if not (ready := wait(pending, max(0, deadline - time.monotonic()))):
            raise _WorkerFailed(f"the workers did not finish in {_DEADLINE_SECONDS} s")
        try:
            answers.append(pending.pop(pending.index(ready[0])).recv())
        except (EOFError, ConnectionError):
            raise _WorkerFailed("a worker crashed") from None
        if isinstance(answers[-1], _WorkerFailed):
            raise answers[-1]
    return answers


def _work(pipe: Connection, job: Callable[..., None], *arguments: object) -> None:
    try:
        job(pipe, *arguments)
    except Exception as error:
        pipe.send(_WorkerFailed(str(error) or repr(error)))
    pipe.poll(None)  # The worker waits to be killed, because exiting now would fail the slower ranks.


def _time_collectives(pipe: Connection, plan: Plan, rank: int, rendezvous: Rendezvous, route: Route, log: str) -> None:
    if os.environ.get("NCCL_DEBUG", "").upper() not in ("INFO", "TRACE"):  # Otherwise the user wants to see the log.
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=log)
    device = bind_device(plan.devices[rank], threads=1)
    collectives = Collectives()
    collectives.join(plan, rank, rendezvous, device, route)
    pipe.send(None)
    transport = collectives.try_custom_all_reduce(device, route)
    pipe.send(None)
    token, chunk = (torch.zeros(count, HIDDEN_SIZE, device=device) for count in (1, PREFILL_TOKENS[device.type]))
    timings = Timings(
        _seconds(lambda: collectives.all_reduce(token, invariant=True), device, repeats=20),
        _seconds(lambda: collectives.all_reduce(chunk, invariant=False), device, repeats=2),
        chunk.nbytes / _seconds(lambda: collectives.broadcast(chunk), device, repeats=2),
        transport,
    )
    pipe.send(timings)


def _lend(pipe: Connection, device: Device) -> None:
    probe = LendingProbe(bind_device(device, threads=1))
    pipe.send(probe.handles)
    pipe.recv()
    probe.check_intact()
    pipe.send(None)


def _borrow(pipe: Connection, device: Device) -> None:
    handles = pipe.recv()
    bind_device(device, threads=1)
    LendingProbe.check_borrowed(handles)
    pipe.send(None)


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


def one_tier(budgets: Sequence[DeviceBudget]) -> Plan:
    """Return an empty plan with one rank on each device, all in one tensor-parallel group."""
    ranks = tuple(range(len(budgets)))
    return Plan(
        model="",
        ctx_size=0,
        max_model_len=0,
        largest_ctx_size=0,
        engine_config=EngineConfig(parallel=1, prefill_chunk=1, bf16_all_reduce=budgets[0].kind == "cuda"),
        tiers=(Tier(devices=tuple(budget.name for budget in budgets), layers=(0, 0), ranks=ranks),),
        devices=tuple(Device(name=budget.name, uuid=budget.uuid, usable_bytes=0, **_NO_BYTES) for budget in budgets),
        shards=tuple(Process(device=rank, layers=(0, 0), slices={}, **_NO_BYTES) for rank in ranks),
    )
