"""Moves the experts of some layers to host memory, and sizes the pool through which a device reads them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tandem.placement.schema.footprint import Footprint, LayerFootprint


@dataclass(frozen=True)
class Pool:
    """One rank's cache of experts. A slot holds one expert of any layer, so it has the size of the largest."""

    slot_bytes: int = 0
    slots: int = 0
    max_slots: int = 0  # This many hold all of the rank's host experts.

    @classmethod
    def smallest(cls, layers: Sequence[tuple[int, int]]) -> "Pool":
        """Each layer is its count of experts and the bytes of one. A prefill holds two layers at a time."""
        counts = [count for count, _ in layers]
        return cls(max(size for _, size in layers), min(max(2 * max(counts), len(counts)), sum(counts)), sum(counts))

    @property
    def bytes(self) -> int:
        return self.slots * self.slot_bytes

    def grown(self, spare_bytes: int) -> "Pool":
        """Return the pool after it has taken what it can use of `spare_bytes`."""
        more = max(spare_bytes, 0) // self.slot_bytes if self.slot_bytes else 0
        return replace(self, slots=min(self.slots + more, self.max_slots))


def expert_bytes(layer: LayerFootprint) -> int:
    """Return the bytes of one of the layer's experts, or 0 if it has none."""
    return sum(weight.expert_bytes for weight in layer.weights)


def host_layers(target: Footprint) -> list[int]:
    return [index for index, layer in enumerate(target.layers) if any(weight.pooled for weight in layer.weights)]


def with_host_experts(target: Footprint, layers: Collection[int], on_gpu: bool) -> Footprint:
    """Return the footprint with these layers' experts behind a pool. A CPU worker's own memory is the host's."""

    def moved(layer: LayerFootprint) -> LayerFootprint:
        weights = (replace(each, pooled=True, host=on_gpu) if each.expert_bytes else each for each in layer.weights)
        return replace(layer, weights=tuple(weights))

    return replace(target, layers=tuple(moved(each) if i in layers else each for i, each in enumerate(target.layers)))
