"""The interface of DeepSeek-V4's latent attention, with its compressors and its indexer."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.base import Ops

LATENT_SPLITS = 8  # In decode, a GPU cuts a token's entries into this many splits.
INDEX_SCORE_BYTES = 64 << 20  # A GPU scores as many tokens at a time as fit in this.


@dataclass(frozen=True)
class Compressor:
    """A compressor pools each complete group of `ratio` positions into one entry, by a softmax for each channel.

    A position's inputs are values and then their logits. If these are twice as wide as an entry, their first halves go
    to the next group's entry, and their second halves to their own group's. Tensors are float32.
    """

    offsets: Tensor  # [ratio, size or 2 * size]. A position adds the row for its place in the group to its logits.
    norm: Tensor  # [size]

    @property
    def ratio(self) -> int:
        return len(self.offsets)

    @property
    def span(self) -> int:
        """The number of positions that one entry pools."""
        return self.offsets.numel() // len(self.norm)

    @property
    def inputs(self) -> int:
        return 2 * self.offsets.shape[1]


@dataclass(frozen=True)
class LatentParams:
    """One rank's heads of latent attention, in which an entry is both key and value for all heads.

    A token attends to the entries of the last `window` positions, and to the first compressor's entries. A second
    compressor makes the indexer's keys, by which a token selects `index_topk` of the compressed entries. The input
    projection holds the query latent, the token's entry, each compressor's inputs, and a weight for each indexer head.
    Tensors are float32.
    """

    query_norm: Tensor  # [rank]. This norms the query latent.
    norm: Tensor  # [size]. This norms a token's entry.
    sinks: Tensor  # [heads]. An attention sink is an extra score in the softmax that has no value.
    inv_freq: Tensor  # Interleaved RoPE rotates the end of each head and entry. Its inverse is applied to the results.
    groups: int  # The heads form this many groups, and each group has its own output projection.
    window: int
    epsilon: float
    compressors: tuple[Compressor, ...] = ()
    index_heads: int = 0
    index_topk: int = 0
    causal: bool = True  # If false, a token sees its whole span and the window before it, and no entry is stored.

    @property
    def heads(self) -> int:
        return len(self.sinks)

    @property
    def size(self) -> int:
        return len(self.norm)

    @property
    def sections(self) -> tuple[int, int, int, int]:
        """The widths of the input projection's parts."""
        return len(self.query_norm), self.size, sum(each.inputs for each in self.compressors), self.index_heads


@dataclass(frozen=True)
class LatentState:
    """The KV cache of latent attention. Position p is at index p % length of a ring buffer.

    A ring has room for a decode span beside everything that the span reads, and a pooled entry lies in the page of its
    last position. So whatever a rejected draft token wrote is overwritten before it is read.
    """

    window: Tensor  # [slots, ring, size], in the KV cache's type
    inputs: Tensor  # float32 [slots, ring, all compressors' inputs]
    pooled: tuple[Tensor, ...]  # Each compressor has [pages, entries per page, size], in the KV cache's type.


class LatentOps(Ops):
    @abstractmethod
    def store_latent(
        self, projected: Tensor, latent: LatentParams, state: LatentState, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Store the compressors' inputs, and pool the groups that these tokens complete.

        Return the normed query latent in the activation type, and the tokens' own entries in the KV cache's type.
        """

    @abstractmethod
    def index_top_k(
        self, queries: Tensor, projected: Tensor, latent: LatentParams, state: LatentState, batch: Batch
    ) -> Tensor:
        """Return int32 [tokens, latent.index_topk], the indices of each token's best pooled entries in ascending order.

        An entry's score is the weighted sum of relu(query . key) over the indexer's heads, and a tie goes to the first.
        The result is undefined for a token that sees no more than `index_topk` entries. Each float32 row of `queries`
        holds the attention heads and then the indexer's heads.
        """

    @abstractmethod
    def latent_attention(
        self, q: Tensor, kv: Tensor, indices: Tensor | None, latent: LatentParams, state: LatentState, batch: Batch
    ) -> Tensor:
        """Norm and rotate the queries `q`, attend, and store the tokens' entries `kv` in the window.

        `indices` comes from `index_top_k`. The result is the input of `grouped_linear`.
        """

    @abstractmethod
    def store_window(self, entries: Tensor, state: LatentState, batch: Batch) -> None:
        """Write the tokens' entries to the sliding window, without attending."""
