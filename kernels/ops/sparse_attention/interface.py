"""The interface of sparse attention over the paged KV cache. An indexer selects the blocks that each token sees."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.base import Ops

BLOCK_TOKENS = 4
PAGE_BLOCKS = PAGE_TOKENS // BLOCK_TOKENS
SPLIT_KEYS = 32  # In decode, a GPU cuts a token's keys into splits of this many.
ROTARY_ITEMS = 4  # A raw key is kept with its token's three rotary positions, and one item of padding.


@dataclass(frozen=True)
class Indexer:
    """A block's score is the sum of relu(query . key) over the indexer's heads.

    Its key is the mean of its tokens' raw keys, normed, and rotated as its first token is. A token sees the `top_k`
    best of the complete blocks up to itself, and the tokens after those blocks. Tensors are float32.
    """

    heads: int
    top_k: int
    query_norm: Tensor  # [size], a multiple of 32
    key_norm: Tensor
    inv_freq: Tensor  # RoPE pairs dimensions i and i + len(inv_freq).
    rope_scale: float
    epsilon: float

    @property
    def size(self) -> int:
        return len(self.key_norm)


@dataclass(frozen=True)
class IndexerState:
    """A block's key is written with its last token, so a rejected draft token's is overwritten before it is read."""

    keys: Tensor  # [pages, PAGE_BLOCKS, size], in float16, or in float32 beside such a KV cache
    # float32 [slots, ring, size + ROTARY_ITEMS]. Position p is at index p % ring. There is room for a decode span
    # beside the rest of its first block.
    raw_keys: Tensor


class SparseAttentionOps(Ops):
    @abstractmethod
    def store_block_keys(self, projected: Tensor, indexer: Indexer, state: IndexerState, batch: Batch) -> Tensor:
        """Store the keys of the blocks that these tokens complete, and return the normed and rotated queries.

        Each float32 row of `projected` holds the indexer's queries and then the raw key. The result has the activation
        type. A span that follows a prefill must follow its last token.
        """

    @abstractmethod
    def select_blocks(self, queries: Tensor, indexer: Indexer, state: IndexerState, batch: Batch) -> Tensor:
        """Return int32 [tokens, top_k], each token's best blocks in ascending order. A tie goes to the first.

        The result is undefined for a token that has no more than `top_k` blocks.
        """

    @abstractmethod
    def sparse_attention(self, q: Tensor, cache: Tensor, selected: Tensor, batch: Batch, scale: float) -> Tensor:
        """Attend as `paged_attention` does, but only to what the token sees. The head size is a multiple of 64."""


def decode_splits(top_k: int) -> int:
    return -(-((top_k + 1) * BLOCK_TOKENS - 1) // SPLIT_KEYS)
