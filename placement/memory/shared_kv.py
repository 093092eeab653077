"""Keeps the layers that read another layer's KV cache together with that layer."""

from collections.abc import Sequence
from dataclasses import replace

from tandem.placement.schema.footprint import LayerFootprint, WeightFootprint


def group_by_kv_cache(layers: Sequence[LayerFootprint]) -> tuple[tuple[LayerFootprint, ...], int]:
    """Count each weight with the layer whose KV cache is sharded on its axis, so that a rank gets matching heads.

    Also return how many layers the last tier must hold, which is all from the first whose cache another one reads.
    """
    owners = {cache.axis: index for index, layer in enumerate(layers) for cache in layer.caches}
    held: list[list[WeightFootprint]] = [[] for _ in layers]
    first = len(layers) - 1
    for index, layer in enumerate(layers):
        for weight in layer.weights:
            owner = owners.get(weight.shard.axis, index) if weight.shard else index
            held[owner].append(weight)
            first = first if owner == index else min(first, owner)
    grouped = (replace(layer, weights=tuple(weights)) for layer, weights in zip(layers, held, strict=True))
    return tuple(grouped), len(layers) - first
