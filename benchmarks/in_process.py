"""A plan's leader in this very process, for benchmarks that look inside a step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.cluster.config import ServerConfig
from tandem.cluster.described_gpus import offers_without_ray
from tandem.cluster.flags.reading import flag_of, read
from tandem.cluster.models import Models
from tandem.placement.plan import Plan
from tandem.workers.collectives import Collectives


def plan_from(flags: Sequence[str]) -> Plan:
    """The flags are those of `tandem serve`."""
    config = ServerConfig.parse(read(flags).settings, flag_of)
    return Models(config).plan(offers_without_ray(config, None))


class Unanswered(Collectives):
    """The leader of a single tier whose other ranks do not exist: exchanges are free, and results meaningless."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan, self._rank, self._tier = plan, plan.leader, plan.tiers[-1].ranks

    def meet(self, occasion: str) -> None:
        pass

    def sum(self, term: Tensor, invariant: bool) -> Tensor:
        return term

    def spread(self, tensor: Tensor) -> None:
        pass

    def _gather(self, held: Tensor) -> Sequence[Tensor]:
        return [held, *[torch.zeros_like(held)] * (len(self._tier) - 1)]
