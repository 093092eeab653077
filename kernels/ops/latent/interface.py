"""The interface of DeepSeek-V4's latent attention, with its compressors and its indexer."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.base import Ops

LATENT_SPLITS = 8  # the parts that a GPU cuts a row's entries into for decode
INDEX_SCORE_BYTES = 64 << 20  # A GPU scores as many rows at a time as fit in this.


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
class LatentParams:
    """One rank's heads of an attention whose entries are both key and value, for all heads. Tensors are float32.

    A row attends to the entries of the last `window` positions, and to the first compressor's. A second compressor
    makes an index of those, by which a row selects `index_topk` of them. A projected row is the queries' input, the
    position's entry, each compressor's inputs, and a weight for each index head.
    """

    query_norm: Tensor  # [rank], of the queries' input
    norm: Tensor  # [size], of a position's entry
    sinks: Tensor  # [heads]: one more score in each head's softmax, which has no value
    inv_freq: Tensor  # adjacent pairs turn, at the end of each head and entry; results are turned back
    groups: int  # of heads, whose results are projected apart
    window: int
    epsilon: float
    compressors: tuple[Compressor, ...] = ()
    index_heads: int = 0
    index_topk: int = 0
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


class LatentOps(Ops):
    @abstractmethod
    def store_latent(
        self, projected: Tensor, latent: LatentParams, state: LatentState, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Keep the compressors' inputs, and pool the runs that these rows finish.

        Returns the queries' input in the activation type, and the rows' own entries in the cache's.
        """

    @abstractmethod
    def index_top_k(
        self, queries: Tensor, projected: Tensor, latent: LatentParams, state: LatentState, batch: Batch
    ) -> Tensor:
        """int32 [rows, latent.index_topk]: the pooled entries with the largest weighted sum over the index heads of
        relu(query . index), in rising order. A tie goes to the first. Undefined for a row that sees no more than that.

        A row of `queries` is float32: the attention's heads, and then the index's.
        """

    @abstractmethod
    def latent_attention(
        self,
        queries: Tensor,
        entries: Tensor,
        selected: Tensor | None,
        latent: LatentParams,
        state: LatentState,
        batch: Batch,
    ) -> Tensor:
        """Norm and turn the queries, attend, and keep the rows' entries. The result is for `grouped_linear`."""

    @abstractmethod
    def store_window(self, entries: Tensor, state: LatentState, batch: Batch) -> None:
        """Put the rows' entries into the window, without attending."""
