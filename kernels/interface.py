"""The operations a model is written in. Each device kind implements them once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from tandem.kernels import drafting
from tandem.kernels.blocks import Blocks

PAGE_TOKENS = 64
MOST_EXPERTS = 1024
EXPERT_WIDTH_MULTIPLE = 32
STREAMS = 4  # of a hyper-connected residual

Matrix = TypeVar("Matrix")
Record = TypeVar(
    "Record", "Batch", "Closing", "Compressor", "DeltaHeads", "Heads", "Latent", "Mixing", "SamplerState", "Scoring"
)
# What is cached as a head's value: its projection; an RMS norm of that, without a weight; or, where no values are
# projected, such a norm of the key's projection.
Values = Literal["plain", "normed", "normed keys"]


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass, one a row. A sequence's rows are adjacent and in order. All are int32."""

    positions: Tensor  # [rows]; -1 marks padding, whose results are undefined and which writes no state
    slots: Tensor  # [rows]: whose row it is
    spans: Tensor  # [sequences, 2]: first row and row count; padding has a count of 0
    page_table: Tensor  # [slots, pages]: the cache page of each PAGE_TOKENS positions
    longest: int  # no span has more rows
    # Decode and verify: a row's result must be bit-identical whatever else is in the batch.
    invariant: bool
    tokens: Tensor | None = field(default=None, kw_only=True)  # [rows], where a layer chooses its experts by them


class Reach(NamedTuple):
    """Which positions of its sequence a row attends to."""

    window: int = 0  # only those nearer than this before it; 0 for no limit
    causal: bool = True  # none after it; otherwise, all to the end of its span
    first: int = 0  # none before this one, where no attending row may lie


WHOLE_PAST = Reach()


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads, and what happens to them between projection and attention. Tensors are float32."""

    queries: int  # a multiple of `keys`: query head h reads KV head h // (queries // keys)
    keys: int
    size: int
    frequencies: Tensor  # [turned dimensions / 2], radians a position; later dimensions pass unchanged
    adjacent_pairs: bool  # turn (2i, 2i + 1) together, rather than (i, i + len(frequencies))
    magnitude: float = 1.0  # multiplies the turned dimensions
    bias: Tensor | None = None  # [width], added first
    query_norm: Tensor | None = None  # [size]: RMS norm of each head, before turning
    key_norm: Tensor | None = None
    epsilon: float = 1e-6
    values: Values = "plain"

    @property
    def width(self) -> int:
        """Of a projected row: queries, keys, then any values."""
        return (self.queries + self.keys * (1 if self.values == "normed keys" else 2)) * self.size


@dataclass(frozen=True)
class Closing:
    """How a branch's one or two terms join the residual: residual = scale * (residual + norm(their sum)).

    Tensors are float32.
    """

    norm: Tensor  # [width]
    term_norms: Tensor | None = None  # [2, width]: two terms are each normed before they are added
    scale: Tensor | None = None  # [1]


@dataclass(frozen=True)
class DeltaHeads:
    """One rank's Gated DeltaNet heads. Tensors are float32. A channel is one value of a query, key or value head."""

    keys: int
    values: int  # a multiple of `keys`: value head h goes with query and key head h % keys
    size: int  # a multiple of 32
    convolution: Tensor  # [taps, channels], the oldest position's tap first
    rates: Tensor  # [values], negative: a row's decay is exp(rate * softplus(alpha + bias))
    biases: Tensor  # [values]
    norm: Tensor  # [size]
    epsilon: float = 1e-6

    @property
    def channels(self) -> int:
        return (2 * self.keys + self.values) * self.size

    @property
    def width(self) -> int:
        """Of a projected row: queries, keys, values, the values' gates, then each value head's beta, then alpha."""
        return self.channels + self.values * (self.size + 2)


@dataclass(frozen=True)
class DeltaState:
    """What each slot remembers of its sequence. All but `settled` are float32.

    A matrix cannot be wound back, so it takes only rows that are certain: a prefill's, and a decode run's first.
    The run's other rows are drafts, and leave a record. The slot's next run shows by its start how many of them were
    accepted, and begins by applying those records. Position p is at index p % length of a ring.
    """

    matrices: Tensor  # [slots, values, size (value), size (key)]
    settled: Tensor  # int32 [slots, keys]: the matrices hold the positions before this one
    inputs: Tensor  # [slots, ring, channels]: before the convolution
    # The records, [slots, ring, ...]: matrix = decay * matrix + outer(update, key)
    keys: Tensor
    updates: Tensor
    decays: Tensor

    @staticmethod
    def shapes(slots: int, longest: int, keys: int, values: int, size: int, taps: int) -> list[tuple[int, ...]]:
        """Of the fields, for decode runs of up to `longest` rows."""
        records = 2 * longest - 1  # One run's are still being read while the next one's are written.
        return [
            (slots, values, size, size),
            (slots, keys),
            (slots, longest + taps - 2, (2 * keys + values) * size),
            (slots, records, keys, size),
            (slots, records, values, size),
            (slots, records, values),
        ]

    @classmethod
    def zeros(cls, heads: DeltaHeads, slots: int, longest: int) -> "DeltaState":
        shapes = cls.shapes(slots, longest, heads.keys, heads.values, heads.size, len(heads.convolution))
        matrices, settled, *rings = map(heads.norm.new_zeros, shapes)
        return cls(matrices, settled.view(torch.int32), *rings)

    @property
    def longest(self) -> int:
        return (self.keys.shape[1] + 1) // 2


@dataclass(frozen=True)
class Mixing:
    """How a branch reads STREAMS residuals, and writes to them. Tensors are float32.

    A projection of all streams gives a weight for reading each; then, unless the head is the reader, one for writing to
    each, and a matrix [from, to] by which they are mixed meanwhile.
    """

    projection: Tensor  # [weights, STREAMS * width]
    scales: Tensor  # [3], one for each kind of weight; the head has [1]
    biases: Tensor  # [weights]
    rounds: int  # of Sinkhorn's balancing of the matrix
    floor: float  # keeps weights and divisors above zero
    epsilon: float  # of both norms: the one before the projection, and the one of what is read


@dataclass(frozen=True)
class Compressor:
    """Pools each finished run of `ratio` positions into one entry, by a softmax over positions for each channel.

    A position's inputs are values and then their logits. Where these are twice as wide as an entry, their first
    halves go to the next run's entry, and their second halves to their own. Tensors are float32.
    """

    offsets: Tensor  # [ratio, size or 2 * size]: added to the logits, by place in the run
    norm: Tensor  # [size]

    @property
    def ratio(self) -> int:
        return len(self.offsets)

    @property
    def span(self) -> int:
        """The positions that one entry pools."""
        return self.offsets.numel() // len(self.norm)

    @property
    def inputs(self) -> int:
        return 2 * self.offsets.shape[1]


@dataclass(frozen=True)
class Latent:
    """One rank's heads of an attention whose entries are both key and value, for all heads. Tensors are float32.

    A row attends to the entries of the last `window` positions, and to the first compressor's. A second compressor
    makes an index of those, by which a row selects `selected` of them. A projected row is the queries' input, the
    position's entry, each compressor's inputs, and a weight for each index head.
    """

    query_norm: Tensor  # [rank], of the queries' input
    norm: Tensor  # [size], of a position's entry
    sinks: Tensor  # [heads]: one more score in each head's softmax, which has no value
    frequencies: Tensor  # adjacent pairs turn, at the end of each head and entry; results are turned back
    groups: int  # of heads, whose results are projected apart
    window: int
    epsilon: float
    compressors: tuple[Compressor, ...] = ()
    index_heads: int = 0
    selected: int = 0
    causal: bool = True  # Otherwise each row sees its whole run and the window before it, and no entry is kept.

    @property
    def heads(self) -> int:
        return len(self.sinks)

    @property
    def size(self) -> int:
        return len(self.norm)

    @property
    def sections(self) -> tuple[int, int, int, int]:
        """The widths of a projected row's parts."""
        return len(self.query_norm), self.size, sum(each.inputs for each in self.compressors), self.index_heads


@dataclass(frozen=True)
class LatentState:
    """Position p is at index p % length of a ring. A ring has room for a decode run beside all that the run reads, and
    a pooled entry lies in the page of its last position. So what a rejected row wrote is replaced before it is read.
    """

    window: Tensor  # [slots, ring, size], in the cache's type
    inputs: Tensor  # float32 [slots, ring, all compressors' inputs]
    pooled: tuple[Tensor, ...]  # for each compressor, [pages, entries a page, size], in the cache's type


class Activation(NamedTuple):
    """gate * sigmoid(slope * gate + cubic * gate^3) * up. First the gate is capped at `limit`, and up at both signs."""

    slope: float
    cubic: float
    limit: float = math.inf


SILU = Activation(1.0, 0.0)
TANH_GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


class Routes(NamedTuple):
    """Where each row goes, as [rows, chosen]."""

    choices: Tensor  # int32: an expert of the whole layer, or -1 for none
    weights: Tensor  # float32


@dataclass(frozen=True)
class Scoring:
    """Routing by score = sqrt(softplus(logit)). It has either `biases` or `table`."""

    chosen: int
    total: float  # what the chosen experts' scores are scaled to add up to
    biases: Tensor | None = None  # float32 [experts]: the best of score + bias are chosen, and a tie goes to the first
    table: Tensor | None = None  # int32 [vocabulary, chosen]: each token's experts


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    """One rank's experts. Each matrix has one part, with the rows of one expert after another.

    An expert's inner and outer widths are multiples of EXPERT_WIDTH_MULTIPLE.
    """

    held: range  # never empty
    gate: Matrix
    up: Matrix
    down: Matrix
    activation: Activation = SILU
    gate_scales: Tensor | None = None  # float32 [held]: multiplies that expert's weights
    up_scales: Tensor | None = None
    down_scales: Tensor | None = None


@dataclass(frozen=True)
class SamplerState:
    """How each slot samples. Penalties come first, then temperature, top-k, top-p and min-p."""

    # float32 [slots, 6]: temperature (0 is greedy), top-p, min-p, presence, frequency and repetition penalty
    reals: Tensor
    # int32 [slots, 7]: top-k (0 is off); the first position that presence and frequency count; the seed's low and
    # high words; how many of the latest tokens repetition covers, and how many presence and frequency do (0 is all);
    # and 1 if the temperature applies after top-p and min-p instead, as in llama.cpp
    integers: Tensor
    # int32 [slots, positions]: every token so far, the prompt included
    history: Tensor


def moved(record: Record, device: torch.device) -> Record:
    tensors: dict[str, Any] = {k: v.to(device) for k, v in vars(record).items() if isinstance(v, Tensor)}
    return replace(record, **tensors)


class Kernels(ABC, Generic[Matrix]):
    """`Matrix` is the device's own form of a weight. Activations are contiguous [rows, width]."""

    device: torch.device
    activation_dtype: torch.dtype  # of what goes into a matrix product; sums and the residual are float32
    int8_prefill = False  # If set, a GPU rounds both operands of a long prefill's matmuls to 8 bits.

    @abstractmethod
    def matrix(self, parts: Sequence[Blocks]) -> Matrix:
        """Stack the rows of `parts`, which may be unread, and may differ in type. Weights stay quantised."""

    @abstractmethod
    def gated_matrix(self, gate: Blocks, up: Blocks, activation: Activation = SILU) -> Matrix:
        """The weight of `gated_linear`. The activation is SILU or TANH_GELU."""

    @abstractmethod
    def packed(self, matrix: Matrix) -> Tensor:
        """The bytes of a one-part matrix, on the device."""

    @abstractmethod
    def matrix_over(self, packed: Tensor, like: Blocks) -> Matrix:
        """Undo `packed`, without a copy. Only the type, shape and scale of `like` are read."""

    @abstractmethod
    def embed(self, table: Matrix, tokens: Tensor, first: int) -> Tensor:
        """Row `token - first` of a one-part matrix for each token, in float32; zeros where it has no such row."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, invariant: bool) -> Tensor:
        """x @ weight.T in float32."""

    @abstractmethod
    def gated_linear(self, x: Tensor, weight: Matrix, invariant: bool) -> Tensor:
        """activation(x @ gate.T, x @ up.T) in the activation type."""

    @abstractmethod
    def add_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        """Add `delta` to `residual` in place, and return the sum's RMS norm in the activation type."""

    @abstractmethod
    def close_and_norm(
        self, residual: Tensor, terms: Sequence[Tensor], closing: Closing, weights: Tensor, epsilon: float
    ) -> Tensor:
        """As `add_norm`, for terms that are normed on their way in, and for one norm or a stack of them.

        `weights` is [width] or [norms, width], and the result [rows, width] or [norms, rows, width].
        """

    def tap(self, residual: Tensor, scale: float, into: Tensor) -> None:
        """into = scale * residual, in the activation type. Its rows may lie apart."""
        torch.mul(residual, scale, out=into)

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        """Finish float32 queries, keys and values; cache the last two; return the first in the activation type.

        `paged_cache.py` describes `cache`. With no KV heads, in `heads` and in `cache`, there are only queries.
        """

    @abstractmethod
    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, scale: float, reach: Reach = WHOLE_PAST) -> Tensor:
        """Attention of each row over its sequence's cache, its own entry included. No page out of reach is read."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """x * sigmoid(gates), in the activation type as x is. The gates are float32."""

    @abstractmethod
    def delta_rule(self, projected: Tensor, heads: DeltaHeads, state: DeltaState, batch: Batch) -> Tensor:
        """Gated DeltaNet between its projections: float32 [rows, heads.width] to [rows, values * size] activations.

        A run starts at position 0, which clears its slot, or after a row of the slot's last run: after the last row,
        if that was a prefill.
        """

    @abstractmethod
    def route(self, logits: Tensor, chosen: int, positions: Tensor) -> Routes:
        """Each row's largest of up to MOST_EXPERTS logits, in order, and their softmax. A tie goes to the first.

        Padding goes nowhere, so no weights are read for it.
        """

    def reserve_for_experts(self, experts: Experts[Matrix], chosen: int) -> Experts[Matrix]:
        """Note that only `mix_experts` will read these matrices, with so many choices a row."""
        return experts

    @abstractmethod
    def mix_experts(self, x: Tensor, routes: Routes, experts: Experts[Matrix], invariant: bool) -> Tensor:
        """Each row's weighted sum of down(activation(gate(x), up(x))) over those of its choices that are held.

        In float32; zeros where none is.
        """

    @abstractmethod
    def add_gated(self, total: Tensor, term: Tensor, x: Tensor, gate: Tensor) -> None:
        """total += term * sigmoid(x @ gate), with one factor a row. All but x are float32."""

    @abstractmethod
    def route_by_scores(self, logits: Tensor, scoring: Scoring, batch: Batch) -> Routes:
        """As `route`, by another rule."""

    @abstractmethod
    def activate(self, both: Tensor, activation: Activation) -> Tensor:
        """Float32 rows of gates and then ups, to the activation type. Unlike `gated_linear`, it allows a limit."""

    @abstractmethod
    def grouped_matrix(self, blocks: Blocks, groups: int) -> Any:
        """The weight of `grouped_linear`: so many matrices, one under another, with a multiple of 32 rows each."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, weight: Any, invariant: bool) -> Tensor:
        """Each of x's [groups, rows, width] by its own matrix. The results lie side by side, in the activation type."""

    @abstractmethod
    def write_streams(self, streams: Tensor, terms: Sequence[Tensor], shares: Tensor) -> None:
        """Mix float32 [rows, STREAMS * width] in place, and add the sum of one or two terms, as `read_streams` said."""

    @abstractmethod
    def read_streams(
        self, streams: Tensor, terms: Sequence[Tensor], shares: Tensor | None, mixing: Mixing, norm: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`write_streams`, if there are terms. Then the norm of what a branch reads, in the activation type; and its
        `shares`: float32 [rows, 1 + STREAMS, STREAMS], the weights for writing and the matrix; undefined for a head.
        """

    @abstractmethod
    def store_latent(
        self, projected: Tensor, latent: Latent, state: LatentState, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Keep the compressors' inputs, and pool the runs that these rows finish.

        Returns the queries' input in the activation type, and the rows' own entries in the cache's.
        """

    @abstractmethod
    def select_entries(
        self, queries: Tensor, projected: Tensor, latent: Latent, state: LatentState, batch: Batch
    ) -> Tensor:
        """int32 [rows, latent.selected]: the pooled entries with the largest weighted sum over the index heads of
        relu(query . index), in rising order. A tie goes to the first. Undefined for a row that sees no more than that.

        A row of `queries` is float32: the attention's heads, and then the index's.
        """

    @abstractmethod
    def attend_latent(
        self,
        queries: Tensor,
        entries: Tensor,
        selected: Tensor | None,
        latent: Latent,
        state: LatentState,
        batch: Batch,
    ) -> Tensor:
        """Norm and turn the queries, attend, and keep the rows' entries. The result is for `grouped_linear`."""

    @abstractmethod
    def keep_entries(self, entries: Tensor, state: LatentState, batch: Batch) -> None:
        """Put the rows' entries into the window, without attending."""

    def convolve_blocks(self, x: Tensor, base: Tensor, added: Tensor, block: int) -> Tensor:
        """Along each `block` rows, in the type of x: tap t meets the row t before, if that is in the block.

        A row's taps are `base` [taps, channels], plus its own `added` [rows, taps, groups] for each group of channels.
        """
        return drafting.convolve_blocks(x, base, added, block)

    def best_logits(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's highest, in falling order, and their int32 places."""
        return drafting.best_logits(logits, count)

    @abstractmethod
    def penalise(self, logits: Tensor, first: int, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        """The logits of the tokens from `first` on, as `sample` would have them after its penalties."""

    @abstractmethod
    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        """The int32 token that follows each row, as if the history ended at that row. `logits` is left as it is.

        The draw is an argmax under noise that depends only on seed, position and token. So batching and
        drafting cannot change it, and a drafter that is given the seed tends to draw the same token.
        """
