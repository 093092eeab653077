"""What each rank's process runs in the tests of `Collectives.all_reduce`."""

import torch

from tandem.workers.distributed.collectives import Collectives
from tandem.workers.distributed.routes import routes_for


def part_of(rank):
    """Some of its values exceed float16's range, as a residual's do."""
    return torch.randn(9, 260, generator=torch.Generator().manual_seed(rank)) * torch.logspace(-3, 6, 260)


def sums(plan, rank, rendezvous):
    collectives = Collectives()
    collectives.join(plan, rank, rendezvous, torch.device("cpu"), routes_for(plan, peer_access=True)[0])
    cases = (part_of(rank), True), (part_of(rank)[4:5], True), (part_of(rank), False)
    return [collectives.all_reduce(*each).numpy() for each in cases]
