"""The plan: every process, the slices that it loads and the bytes that it takes.

Actors follow the plan and derive nothing. It is published as JSON, so a renamed field keeps its key through `name`.
"""

from typing import Literal

from msgspec import Struct, field

from tandem.placement.schema.devices import Bandwidth

PLAN_VERSION = 1

DenseWeights = Literal["split", "replicated"]


class VisionConfig(Struct, frozen=True, kw_only=True):
    """The vision tower of an engine that takes images."""

    mmproj: str  # It is the local path of the file or folder that holds the tower.
    max_tokens: int  # An image has at most this many tokens.
    token_side: int  # A token stands for a square with this many pixels on each side.
    bidirectional: bool  # An image's tokens see each other, so one prefill step must hold them all.
    cache_rows: int  # The encoder cache keeps the embeddings of this many image tokens.


class RopeOverrides(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The RoPE settings that replace those of the model's files. None keeps the model's own."""

    scaling: Literal["none", "linear", "yarn"] | None = None
    replaces_scaling: bool = False  # As in transformers, a new `scaling` keeps nothing of the model's own.
    factor: float | None = None
    freq_base: float | None = None
    original_context_length: int | None = None
    attention_factor: float | None = None  # It replaces YaRN's own.
    attention_scale: float | None = None  # It multiplies YaRN's own.
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool | None = None
    context_length: int | None = None
    # These change nothing, and must be the model's own.
    family: str | None = None
    rotary_fraction: float | None = None
    sections: tuple[int, ...] | None = None


class EngineConfig(Struct, frozen=True, kw_only=True):
    """The settings that size an engine's buffers and steer its scheduler."""

    parallel: int  # This many sequences run at once, each in its own slot.
    prefill_chunk: int  # A prefill step has at most this many tokens.
    draft_max: int = 0  # A drafter's draft has at most this many tokens.
    lookup_max: int = 0  # If this is above `draft_max`, a draft that is copied from a long n-gram match may be as long.
    draft_min: int = 0  # A shorter draft is dropped.
    cache_type: Literal["f16", "f32", "q8_0", "q4_0"] = "f16"
    adaptive: bool = False  # The engine chooses each draft's length between those two, by expected speed.
    draft_window: int | None = None  # A drafter attends to this many tokens. 0 means all, and None its default.
    # A drafter reads the hidden states that enter these layers.
    aux_layers: tuple[int, ...] = field(default=(), name="taps")
    reuse_prefixes: bool = False  # The prefix cache keeps full pages for later requests.
    # The prefix cache keeps this many copies of a slot's state. If it keeps any, a prefix is reused only up to one.
    snapshots: int = field(default=0, name="checkpoints")
    host_pages: int = 0  # The prefix cache keeps this many evicted pages in host RAM.
    cache_disk: str | None = None  # It also writes them to this folder, which needs `host_pages`.
    cache_disk_bytes: int = 0
    eager: bool = False  # No CUDA graphs are captured.
    synthetic_length: float | None = None  # For benchmarks, drafts are accepted at random with this mean length.
    int8_prefill: bool = False  # A GPU rounds the operands of a long prefill's matmuls to 8 bits.
    bf16_all_reduce: bool = False  # The ranks of a tier round their parts of a sum to bfloat16.
    decode_share: float = 0.0  # A long prefill pauses between layers, to give decode steps this share of the time.
    rope: RopeOverrides | None = None
    vision: VisionConfig | None = None


class Slice(Struct, frozen=True, array_like=True):
    """The half-open ranges of a weight that one process loads.

    If it has several ranges of rows or columns, `rows` and `columns` are the first, and the others follow in order.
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
    """One actor, or the part of the drafter that is on one device."""

    device: int  # It is an index into `Plan.devices`.
    layers: tuple[int, int]  # The range is half-open.
    slices: dict[str, Slice]  # Every weight of its layers has an entry, even if the slice is empty.
    weight_bytes: int
    cache_bytes: int  # This counts pages and per-slot state.
    scratch_bytes: int
    runtime_bytes: int  # The CUDA context, cuBLAS and NCCL take this.
    total_bytes: int
    # Each snapshot takes this much host memory. A CPU worker's other counts already include all snapshots.
    snapshot_bytes: int = field(default=0, name="checkpoint_bytes")
    page_bytes: int = 0  # Each of `host_pages` takes this much host memory, which no other count includes.
    host_bytes: int = 0  # Experts and lookup tables take this much pinned host memory, beside a GPU's `total_bytes`.
    host_experts: tuple[tuple[str, ...], ...] = ()  # Each entry names the stacks of one layer that go through the pool.
    pool_bytes: int = 0  # The pool caches those experts on the device. `total_bytes` includes it.
    pool_slots: int = 0  # It holds this many.
    tower_bytes: int = 0  # The vision tower and its encoder cache take this much of one shard's `weight_bytes`.


class Device(Struct, frozen=True, kw_only=True):
    """One device. Its byte counts are sums over the processes on it, including the drafter."""

    name: str  # It is "cuda:1", "cpu:0" or "cuda:1@HOST". Two ranks on one GPU are two devices with one name.
    uuid: str | None = None  # A surveyed GPU has one, spelled as NVML spells it.
    node: str | None = None  # It is Ray's node id.
    gpu_model: str | None = None  # It is NVML's name for a surveyed GPU.
    bandwidth: Bandwidth | None = None  # A CPU worker has none.
    usable_bytes: int
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int
    runtime_bytes: int
    total_bytes: int
    pool_bytes: int = 0
    host_bytes: int = 0

    @property
    def kind(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.name.startswith("cuda") else "cpu"


class Tier(Struct, frozen=True, kw_only=True):
    """A pipeline stage: a range of layers, held by one tensor-parallel group."""

    devices: tuple[str, ...]
    layers: tuple[int, int]  # The range is half-open.
    ranks: tuple[int, ...]  # They index `Plan.shards`, and are consecutive from tier to tier.


class Draft(Struct, frozen=True, kw_only=True):
    """A drafter that is placed apart from the target's shards."""

    model: str
    devices: tuple[str, ...]
    shared_head: Literal["mirror", "copy"] | None = None  # It is None if the drafter uses no weight of the target.
    lent: tuple[str, ...] = ()  # With `mirror`, the drafter reads these weights from the shard on its device.
    inline: bool = False  # The drafter runs in the leader's process, so it has no runtime bytes of its own.
    # There are several if it is split by layers. The first also holds all that is not a layer.
    parts: tuple[Process, ...]


class Plan(Struct, frozen=True, kw_only=True):
    version: int = PLAN_VERSION
    model: str  # It is a local path.
    spec_type: str = "none"
    ctx_size: int  # The KV cache holds this many tokens, in whole pages, for all sequences together.
    max_model_len: int
    largest_ctx_size: int  # No larger context fits in this layout.
    balanced_ctx_size: int | None = None  # A larger context needs an uneven split, which is over a tenth slower.
    engine_config: EngineConfig = field(name="limits")
    tiers: tuple[Tier, ...]
    devices: tuple[Device, ...]
    shards: tuple[Process, ...]  # They are in rank order.
    draft: Draft | None = None  # It is also None for a drafter that runs in the shards.
    sharded_draft: str | None = None  # This is the file of a drafter that runs in the shards, if it has its own.
    dense_weights: DenseWeights = "split"  # This is how a tier holds the sublayers that have no experts.
    reasons: tuple[str, ...] = ()  # They tell a person why this layout was chosen.
    runner_up: str | None = None
    host_expert_layers: tuple[int, ...] = ()  # The experts of these layers are in host memory.

    @property
    def processes(self) -> tuple[Process, ...]:
        return *self.shards, *(self.draft.parts if self.draft else ())

    @property
    def snapshot_bytes(self) -> int:
        """The host memory of one snapshot, over all processes."""
        return sum(process.snapshot_bytes for process in self.processes)

    @property
    def page_bytes(self) -> int:
        """The bytes of one KV cache page, over all processes."""
        return sum(process.page_bytes for process in self.processes)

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
