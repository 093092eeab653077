"""A rough model of the time that a token takes under a layout. It is used only to rank layouts."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from tandem.placement.memory.partition import group_count
from tandem.placement.planner.tiers import Layout, on_nvlink
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.footprint import Footprint, LayerFootprint
from tandem.placement.schema.plan import EngineConfig

# These are assumptions. None was measured between two GPUs.
EFFICIENCY = 0.8  # Memory and links reach this fraction of their nominal rate.
LAYER_SECONDS = 25e-6  # Launching a layer's kernels takes this long under any split.
NVLINK_ALL_REDUCE_SECONDS = 5e-6  # Each doubling of a tier's width adds this.
PCIE_ALL_REDUCE_SECONDS = 15e-6  # Each further rank adds this.
NVLINK_RATE, NETWORK_RATE = 100e9, 1.25e9
HOP_SECONDS, NETWORK_HOP_SECONDS = 50e-6, 300e-6  # Passing activations to the next tier takes this.
CONTEXT_TOKENS = 4096  # A token reads the KV cache of this many tokens.
PROMPT_TOKENS = 16  # For each generated token, the links also carry this many uncached tokens of a prompt.
ACCEPTANCE_RATE = 0.7  # A draft token is accepted with this probability, if those before it were.


class _Work(NamedTuple):
    """The bytes that one token reads, by how a tier holds them, and the number of its all-reduces."""

    replicated: float
    sharded: float
    routed: float
    top_k: int  # Each token is routed to this many experts.
    all_reduces: int

    def seconds(self, share: float, budget: DeviceBudget) -> float:
        """A step waits for the rank with the most active experts: about a standard deviation above the mean."""
        busiest = min(1.0, share + math.sqrt(share * (1 - share) / max(self.top_k, 1)))
        return (self.replicated + self.sharded * share + self.routed * busiest) / (budget.bandwidth.memory * EFFICIENCY)


class LatencyModel:
    """Estimates one decode step, and the time on the links of the prompt tokens that go with its new tokens.

    The prompt's arithmetic is left out, because a tensor split and a full pipeline divide it alike.
    """

    def __init__(self, target: Footprint, config: EngineConfig) -> None:
        self._layers, self._head = _work(target.layers), _work([target.head])
        self._layer_count = len(target.layers)
        self._new_tokens = sum(ACCEPTANCE_RATE**accepted for accepted in range(1 + config.draft_max))
        values = (1 + config.draft_max + PROMPT_TOKENS * self._new_tokens) * target.hidden_size
        self._hop_bytes, self._all_reduce_bytes = 4 * values, (2 if config.bf16_all_reduce else 4) * values

    def token_seconds(self, budgets: Sequence[DeviceBudget], layout: Layout, shares: Mapping[int, float]) -> float:
        """Return the time per token of one sequence, with layers and weights divided in proportion to `shares`."""
        weights = {device: max(shares[device], 1e-9) for tier in layout for device in tier}
        seconds = LAYER_SECONDS * self._layer_count
        for tier in layout:
            together = sum(weights[device] for device in tier)
            all_reduce_seconds = self._all_reduce_seconds([budgets[device] for device in tier])
            for work, part in ((self._layers, together / sum(weights.values())), (self._head, tier is layout[-1])):
                slowest = max(work.seconds(weights[device] / together, budgets[device]) for device in tier)
                seconds += part * (slowest + work.all_reduces * all_reduce_seconds)
        seconds += sum(self._hop_seconds(budgets[one[0]], budgets[other[0]]) for one, other in pairwise(layout))
        return seconds / self._new_tokens

    def _all_reduce_seconds(self, tier: Sequence[DeviceBudget]) -> float:
        width = len(tier)
        moved = self._all_reduce_bytes * 2 * (width - 1) / width / EFFICIENCY
        if on_nvlink(tier):
            return NVLINK_ALL_REDUCE_SECONDS * math.log2(width) + moved / NVLINK_RATE
        return PCIE_ALL_REDUCE_SECONDS * (width - 1) + moved / min(budget.bandwidth.pcie for budget in tier)

    def _hop_seconds(self, one: DeviceBudget, other: DeviceBudget) -> float:
        if one.node != other.node:
            return NETWORK_HOP_SECONDS + self._hop_bytes / EFFICIENCY / NETWORK_RATE
        return HOP_SECONDS + self._hop_bytes / EFFICIENCY / min(one.bandwidth.pcie, other.bandwidth.pcie)


def _work(layers: Sequence[LayerFootprint]) -> _Work:
    replicated = sharded = routed = 0.0
    top_k = 0
    for layer in layers:
        for weight in layer.weights:
            if weight.host and not weight.expert_bytes:  # A token reads only a few rows of a lookup table.
                continue
            size = weight.rows * weight.columns * weight.bits / 8
            if weight.shard is None:
                replicated += size
            elif weight.shard.axis.active:
                top_k = weight.shard.axis.active
                routed += size * top_k / weight.shard.axis.units
            else:
                sharded += size
        for cache in layer.caches:
            if (groups := group_count(cache.axis)) == 1:
                replicated += cache.bytes_per_token * CONTEXT_TOKENS
            else:
                sharded += cache.bytes_per_token * CONTEXT_TOKENS * groups
    return _Work(replicated, sharded, routed, top_k, sum(len(layer.all_reduces) for layer in layers))
