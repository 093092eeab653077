"""Replicates an MoE model's dense sublayers on every rank of a tier, which saves their all-reduces."""

from dataclasses import replace

from tandem.placement.memory.partition import group_count
from tandem.placement.schema.footprint import CacheFootprint, Footprint, LayerFootprint, ShardAxis

_MAX_RANKS = 1 << 10


def has_experts(target: Footprint) -> bool:
    return any(axis.active for layer in target.layers for axes in layer.all_reduces for axis in axes)


def replicated(target: Footprint) -> Footprint:
    """Return the footprint with its dense sublayers replicated.

    The embedding and the LM head stay sharded. So does a shared expert, which needs no all-reduce of its own, and so
    does a sublayer with a table in host memory.
    """
    return replace(target, layers=tuple(map(_replicated, target.layers)))


def _replicated(layer: LayerFootprint) -> LayerFootprint:
    tables = {each.shard.axis for each in layer.weights if each.host and each.shard}
    all_reduces = tuple(axes for axes in layer.all_reduces if any(axis.active or axis in tables for axis in axes))
    whole = {axis for axes in layer.all_reduces if axes not in all_reduces for axis in axes}
    weights = (replace(each, shard=None) if each.shard and each.shard.axis in whole else each for each in layer.weights)
    caches = (_on_every_rank(each) if each.axis in whole else each for each in layer.caches)
    return replace(layer, weights=tuple(weights), caches=tuple(caches), all_reduces=all_reduces)


def _on_every_rank(cache: CacheFootprint) -> CacheFootprint:
    """Return the cache as the single group of an axis that every rank has a part of."""
    groups = group_count(cache.axis)
    sizes = cache.bytes_per_token, cache.state_bytes, cache.snapshot_bytes
    return CacheFootprint(ShardAxis(cache.axis.name, _MAX_RANKS, _MAX_RANKS), *(groups * size for size in sizes))
