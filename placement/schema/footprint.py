"""What a model needs of its devices, and how it may be divided: all that the planner knows of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ShardAxis:
    """Something that a tier's ranks divide among themselves, each taking one run of units; a run may be empty.

    Units come in groups (query heads around a KV head). A run is whole groups, or lies inside one group;
    what belongs to the group as a whole is then held by every rank that has a part of it.
    """

    name: str
    units: int
    group: int = 1
    active: int = 0  # for experts: how many of the units each token is routed to


@dataclass(frozen=True)
class ShardSpec:
    """Each unit of `axis` (each group, if `by_group`) owns `size` adjacent rows or columns; the last may own fewer.

    A weight may be several equal `sections` end to end, such as queries, keys and values. Each is cut alike.
    """

    axis: ShardAxis
    along: Literal["rows", "columns"]
    size: int
    by_group: bool = False
    sections: int = 1


@dataclass(frozen=True)
class WeightFootprint:
    """A matrix; a vector is one row. Without a cut, every rank of the tier holds it whole.

    Each run of a slice's columns is widened to whole blocks. The runs are joined, padded to the two multiples,
    and then take `bits` a weight.
    """

    name: str
    rows: int
    columns: int
    bits: float
    block: int = 1
    row_multiple: int = 1
    column_multiple: int = 1
    shard: ShardSpec | None = None


@dataclass(frozen=True)
class CacheFootprint:
    """What a rank keeps for each group of `axis` that it has a part of."""

    axis: ShardAxis
    bytes_per_token: int  # in pages
    state_bytes: int = 0  # whatever the context: the recurrent state of all slots
    snapshot_bytes: int = 0  # the state of one slot, which a checkpoint copies


@dataclass(frozen=True)
class LayerFootprint:
    """A part of the model that stays in one tier. Stages never share an axis unless they share a weight."""

    weights: tuple[WeightFootprint, ...]
    caches: tuple[CacheFootprint, ...] = ()
    scratch_bytes: int = 0  # stages run one after another, so a rank needs the largest of these
    all_reduces: tuple[tuple[ShardAxis, ...], ...] = ()  # for each all-reduce, the axes whose ranks' terms it adds


@dataclass(frozen=True)
class Footprint:
    """The embedding goes with the first tier and the head with the last. A weight named in both is held once
    where they are one tier, and is then cut as the head says."""

    path: str
    embedding: LayerFootprint
    layers: tuple[LayerFootprint, ...]
    head: LayerFootprint
    max_positions: int  # the model's own limit on one sequence
    page_tokens: int  # the cache grows in whole pages
    fixed_bytes: int  # further scratch on every rank
    head_fixed_bytes: int  # and on every rank of the last tier
    bytes_per_position: int  # scratch on every rank for each position of the longest sequence allowed
    # A drafter's weights that are the target's own, each with its name there.
    borrowed: Mapping[str, str] = field(default_factory=dict)
    hidden_size: int = 0  # of a row that ranks add up
    last_tier_layers: int = 1  # the fewest that the last tier may hold
    sharded_draft: str | None = None  # the file of a drafter whose weights are among these
    head_snapshot_bytes: int = 0  # what every rank of the last tier adds to a checkpoint, beside its caches
