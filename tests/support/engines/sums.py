"""What each rank's process runs in the tests of `Collectives`."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import torch

from tandem.workers.distributed import collectives as collectives_module
from tandem.workers.distributed.channel import Rendezvous
from tandem.workers.distributed.collectives import Collectives, open_store
from tandem.workers.distributed.routes import routes_for


def part_of(rank):
    """Some of its values exceed float16's range, as a residual's do."""
    return torch.randn(9, 260, generator=torch.Generator().manual_seed(rank)) * torch.logspace(-3, 6, 260)


def sums(plan, rank, rendezvous):
    collectives = _joined(plan, rank, rendezvous)
    cases = (part_of(rank), True), (part_of(rank)[4:5], True), (part_of(rank), False)
    return [collectives.all_reduce(*each).numpy() for each in cases]


def chosen_blocks(plan, rank, rendezvous, timings):
    """Return the block count that the rank keeps for each of `timings`, which are seconds by rank and block count."""
    os.environ["TANDEM_TUNE"] = "1"
    collectives, clock, chosen = _joined(plan, rank, rendezvous), [0.0], []
    collectives_module.time = SimpleNamespace(perf_counter=lambda: clock[0])
    for seconds in timings:

        def prefill(own=seconds[rank]):
            clock[0] += own[collectives.num_blocks - 1]

        collectives.choose_overlap(prefill, 2048, torch.device("cpu"))
        chosen.append(collectives.num_blocks)
    return chosen


def _joined(plan, rank, rendezvous):
    collectives = Collectives()
    collectives.join(plan, rank, rendezvous, torch.device("cpu"), routes_for(plan, peer_access=True)[0])
    return collectives


def on_every_rank(function, plan, *arguments):
    """Return each rank's result of `function`, from a process of its own."""
    store, ranks = open_store("127.0.0.1"), len(plan.shards)
    rendezvous = Rendezvous(host="127.0.0.1", port=0, store_port=store.port, secret=b"")
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("forkserver")) as pool:
        futures = [pool.submit(function, plan, rank, rendezvous, *arguments) for rank in range(ranks)]
        return [future.result() for future in futures]
