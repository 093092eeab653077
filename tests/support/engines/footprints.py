"""Inputs for the planner: footprints of dense transformers, made from their sizes alone, and budgets of idle GPUs."""

from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.footprint import (
    CacheFootprint,
    Footprint,
    LayerFootprint,
    ShardAxis,
    ShardSpec,
    WeightFootprint,
)

MIB = 1 << 20


def dense(
    *,
    layers: int = 36,
    hidden: int = 4096,
    kv_heads: int = 8,
    group: int = 4,
    head_size: int = 128,
    feed_forward: int = 12288,
    vocabulary: int = 151936,
    tied: bool = False,
    bits: float = 4.5,
    block: int = 256,
    max_positions: int = 40960,
    path: str = "target.gguf",
) -> Footprint:
    """Return a model's footprint. The defaults are the sizes of Qwen3-8B in Q4_K."""

    def matrix(name, rows, columns, shard):
        return WeightFootprint(name, rows, columns, bits, block, 16, max(block, 128), shard)

    def layer(prefix):
        heads = ShardAxis(f"{prefix}.heads", kv_heads * group, group)
        inner = ShardAxis(f"{prefix}.inner", -(-feed_forward // block))
        queries, keys = heads.units * head_size, kv_heads * head_size
        weights = (
            WeightFootprint(f"{prefix}.norm", 1, hidden, 32),
            matrix(f"{prefix}.q", queries, hidden, ShardSpec(heads, "rows", head_size)),
            WeightFootprint(f"{prefix}.q.bias", 1, queries, 32, shard=ShardSpec(heads, "columns", head_size)),
            matrix(f"{prefix}.k", keys, hidden, ShardSpec(heads, "rows", head_size, by_group=True)),
            matrix(f"{prefix}.v", keys, hidden, ShardSpec(heads, "rows", head_size, by_group=True)),
            matrix(f"{prefix}.out", hidden, queries, ShardSpec(heads, "columns", head_size)),
            matrix(f"{prefix}.gate", feed_forward, hidden, ShardSpec(inner, "rows", block)),
            matrix(f"{prefix}.up", feed_forward, hidden, ShardSpec(inner, "rows", block)),
            matrix(f"{prefix}.down", hidden, feed_forward, ShardSpec(inner, "columns", block)),
        )
        return LayerFootprint(
            weights, (CacheFootprint(heads, 4 * head_size),), 4096 * feed_forward, all_reduces=((heads,), (inner,))
        )

    def table(name):
        return matrix(
            name, vocabulary, hidden, ShardSpec(ShardAxis(f"{name}.vocabulary", -(-vocabulary // 64)), "rows", 64)
        )

    head = (WeightFootprint("norm", 1, hidden, 32), table("embedding" if tied else "head"))
    return Footprint(
        path=path,
        embedding=LayerFootprint((table("embedding"),)),
        layers=tuple(layer(f"blk.{index}") for index in range(layers)),
        head=LayerFootprint(head, scratch_bytes=128 * vocabulary),
        max_positions=max_positions,
        page_tokens=16,
        fixed_bytes=32 * MIB,
        head_fixed_bytes=16 * MIB,
        bytes_per_position=512,
        hidden_size=hidden,
    )


def small_drafter() -> Footprint:
    """Return the footprint of Qwen3-0.6B in Q8_0."""
    return dense(layers=28, hidden=1024, group=2, feed_forward=3072, tied=True, bits=8.5, block=32, path="draft.gguf")


def idle_gpus(sizes: list[int]) -> list[DeviceBudget]:
    """Return the budgets of idle GPUs with these nominal sizes, named in order."""
    return [DeviceBudget(f"cuda:{index}", max(size - 512 * MIB, 0)) for index, size in enumerate(sizes)]
