"""A rough model of the time that a token takes under a layout. It serves only to rank layouts."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from tandem.placement.memory.partition import group_count
from tandem.placement.planner.tiers import Layout, on_nvlink
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.footprint import Footprint, LayerFootprint

# These are assumptions. None was measured between two cards.
RATE_REACHED = 0.8  # of a memory's or a link's nominal rate
LAYER_SECONDS = 25e-6  # starting a layer's kernels, which no split shortens
NVLINK_SUM_SECONDS = 5e-6  # for each doubling of a tier
PCIE_SUM_SECONDS = 15e-6  # for each further rank
NVLINK_RATE, NETWORK_RATE = 100e9, 1.25e9
HOP_SECONDS, NETWORK_HOP_SECONDS = 50e-6, 300e-6  # from one tier to the next
CONTEXT_TOKENS = 4096  # whose cache a token reads
ROWS_SENT = 5  # over the links for each token generated: its own, and four of the prompt


class _Work(NamedTuple):
    """The bytes that one token reads, by how a tier shares them, and its all-reduces."""

    whole: float
    divided: float
    routed: float
    chosen: int  # experts for each token
    sums: int

    def seconds(self, share: float, budget: DeviceBudget) -> float:
        """A step waits for the rank with the most of a token's experts: about a standard deviation above its mean."""
        busiest = min(1.0, share + math.sqrt(share * (1 - share) / max(self.chosen, 1)))
        return (self.whole + self.divided * share + self.routed * busiest) / (budget.bandwidth.memory * RATE_REACHED)


class Estimator:
    def __init__(self, target: Footprint) -> None:
        self._layers, self._head = _work(target.layers), _work([target.head])
        self._layer_count = len(target.layers)
        self._sent_bytes = ROWS_SENT * 4 * target.hidden_size

    def token_seconds(self, budgets: Sequence[DeviceBudget], layout: Layout, shares: Mapping[int, float]) -> float:
        """For one sequence, with layers and weights in proportion to `shares`."""
        weights = {device: max(shares[device], 1e-9) for tier in layout for device in tier}
        seconds = LAYER_SECONDS * self._layer_count
        for tier in layout:
            together = sum(weights[device] for device in tier)
            sum_seconds = self._sum_seconds([budgets[device] for device in tier])
            for work, part in ((self._layers, together / sum(weights.values())), (self._head, tier is layout[-1])):
                slowest = max(work.seconds(weights[device] / together, budgets[device]) for device in tier)
                seconds += part * (slowest + work.sums * sum_seconds)
        return seconds + sum(self._hop_seconds(budgets[one[0]], budgets[other[0]]) for one, other in pairwise(layout))

    def _sum_seconds(self, tier: Sequence[DeviceBudget]) -> float:
        width = len(tier)
        moved = self._sent_bytes * 2 * (width - 1) / width / RATE_REACHED
        if on_nvlink(tier):
            return NVLINK_SUM_SECONDS * math.log2(width) + moved / NVLINK_RATE
        return PCIE_SUM_SECONDS * (width - 1) + moved / min(budget.bandwidth.pcie for budget in tier)

    def _hop_seconds(self, one: DeviceBudget, other: DeviceBudget) -> float:
        if one.node != other.node:
            return NETWORK_HOP_SECONDS + self._sent_bytes / RATE_REACHED / NETWORK_RATE
        return HOP_SECONDS + self._sent_bytes / RATE_REACHED / min(one.bandwidth.pcie, other.bandwidth.pcie)


def _work(stages: Sequence[LayerFootprint]) -> _Work:
    whole = divided = routed = 0.0
    chosen = 0
    for stage in stages:
        for weight in stage.weights:
            size = weight.rows * weight.columns * weight.bits / 8
            if weight.shard is None:
                whole += size
            elif weight.shard.axis.active:
                chosen = weight.shard.axis.active
                routed += size * chosen / weight.shard.axis.units
            else:
                divided += size
        for cache in stage.caches:
            if (groups := group_count(cache.axis)) == 1:
                whole += cache.bytes_per_token * CONTEXT_TOKENS
            else:
                divided += cache.bytes_per_token * CONTEXT_TOKENS * groups
    return _Work(whole, divided, routed, chosen, sum(len(stage.all_reduces) for stage in stages))
