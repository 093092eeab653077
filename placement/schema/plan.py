"""The plan: every process, the slices it loads and the bytes it takes. Actors follow it and derive nothing."""

from typing import Literal

from msgspec import Struct, field

PLAN_VERSION = 1

DenseWeights = Literal["split", "replicated"]


class EngineConfig(Struct, frozen=True, kw_only=True):
    """The sizes that an engine's buffers are made for."""

    parallel: int  # sequences at a time
    prefill_chunk: int  # prompt tokens a step
    draft_max: int = 0  # tokens drafted for a sequence in a step
    draft_min: int = 0  # a shorter proposal is dropped
    cache_type: Literal["f16", "f32", "q8_0", "q4_0"] = "f16"
    adaptive: bool = False  # choose each draft's length between those two, by what pays
    draft_window: int | None = None  # the most context that a drafter attends to; 0 for all, None for its usual
    aux_layers: tuple[int, ...] = field(default=(), name="taps")
    reuse_prefixes: bool = False  # keep full pages for later requests
    snapshots: int = field(default=0, name="checkpoints")
    eager: bool = False  # record no CUDA graphs
    synthetic_length: float | None = None  # benchmarks only: accept drafts by chance, to this mean length


class Slice(Struct, frozen=True, array_like=True):
    """The half-open ranges of a weight that one process computes with.

    Where it has several runs of rows or of columns, these are the first, and the others follow in order.
    """

    rows: tuple[int, int]
    columns: tuple[int, int]
    more_rows: tuple[tuple[int, int], ...] = ()
    more_columns: tuple[tuple[int, int], ...] = ()

    @property
    def row_ranges(self) -> tuple[tuple[int, int], ...]:
        return self.rows, *self.more_rows

    @property
    def column_ranges(self) -> tuple[tuple[int, int], ...]:
        return self.columns, *self.more_columns


class Process(Struct, frozen=True, kw_only=True):
    """One actor, or what the drafter has on one of its devices."""

    device: int  # index into `Plan.devices`
    layers: tuple[int, int]  # half-open
    slices: dict[str, Slice]  # every weight of its stages, empty slices too
    weight_bytes: int
    cache_bytes: int  # pages and recurrent state
    scratch_bytes: int
    runtime_bytes: int  # what the driver and libraries take: CUDA's context, cuBLAS, NCCL
    total_bytes: int
    # Each of `EngineConfig.checkpoints` takes this much host memory. A CPU worker's other counts include them all.
    snapshot_bytes: int = field(default=0, name="checkpoint_bytes")


class Device(Struct, frozen=True, kw_only=True):
    """The byte counts are sums over the processes on it, the drafter included."""

    name: str  # "cuda:1", "cpu:0" or "cuda:1@HOST"; two ranks on one card are two devices of one name
    uuid: str | None = None  # of a surveyed GPU, as NVML spells it
    node: str | None = None  # Ray's node id
    usable_bytes: int
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int
    runtime_bytes: int
    total_bytes: int

    @property
    def kind(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.name.startswith("cuda") else "cpu"


class Tier(Struct, frozen=True, kw_only=True):
    """A run of layers held by one tensor-parallel group."""

    devices: tuple[str, ...]
    layers: tuple[int, int]  # half-open
    ranks: tuple[int, ...]  # indices into `Plan.shards`, consecutive from tier to tier


class Draft(Struct, frozen=True, kw_only=True):
    model: str
    devices: tuple[str, ...]
    shared_head: Literal["mirror", "copy"] | None = None  # None where it borrows nothing
    lent: tuple[str, ...] = ()  # with `mirror`: the target's weights that it reads from the shard on its device
    inline: bool = False  # runs inside the leader, on its device, so takes no runtime of its own
    parts: tuple[Process, ...]  # one, unless it is split by layers; the first holds all that is not a layer


class Plan(Struct, frozen=True, kw_only=True):
    version: int = PLAN_VERSION
    model: str  # a local path
    spec_type: str = "none"
    ctx_size: int  # cache tokens shared by all sequences: whole pages
    max_model_len: int
    largest_ctx_size: int  # the most that would fit in this layout
    engine_config: EngineConfig = field(name="limits")
    tiers: tuple[Tier, ...]
    devices: tuple[Device, ...]
    shards: tuple[Process, ...]  # by rank
    draft: Draft | None = None  # None too for a drafter that runs in the shards
    sharded_draft: str | None = None  # such a drafter's file, where it has its own
    dense_weights: DenseWeights = "split"  # the branches without experts, within a tier
    reasons: tuple[str, ...] = ()  # for people: why this layout
    runner_up: str | None = None

    @property
    def processes(self) -> tuple[Process, ...]:
        return *self.shards, *(self.draft.parts if self.draft else ())

    @property
    def snapshot_bytes(self) -> int:
        """The host memory of one checkpoint, over all processes."""
        return sum(process.snapshot_bytes for process in self.processes)

    @property
    def leader(self) -> int:
        """The rank that schedules and samples."""
        return self.tiers[-1].ranks[0]

    @property
    def lender(self) -> int | None:
        """The rank whose embedding or head the drafter reads."""
        if not self.draft or not self.draft.lent:
            return None
        return [shard.device for shard in self.shards].index(self.draft.parts[0].device)
