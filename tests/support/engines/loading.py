"""Loads one rank of a plan in the test's own process."""

from tandem.workers.distributed.collectives import Collectives
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.models.model import Model
from tandem.workers.weights.loader import WeightLoader


def load_rank(architecture, plan, shard, kernels):
    loader = WeightLoader(architecture.checkpoint, shard.slices, kernels)
    kv_cache = KVCache(plan.engine_config, plan.ctx_size, kernels.device)
    return Model(architecture, range(*shard.layers), loader, Collectives(), kv_cache)


def listed_bytes(kv_cache):
    """Count whole allocations, since a sliding-window layer lists a view that leaves out its spare pages."""
    return sum(each.untyped_storage().nbytes() for each in kv_cache.paged + kv_cache.states)
