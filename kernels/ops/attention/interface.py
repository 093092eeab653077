"""The interface of RoPE and paged attention."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.base import Ops

# What is cached as a head's value: its projection; an RMS norm of that, without a weight; or, where no values are
# projected, such a norm of the key's projection.
ValueMode = Literal["plain", "normed", "normed keys"]


class AttentionMask(NamedTuple):
    """Which positions of its sequence a row attends to."""

    window: int = 0  # only those nearer than this before it; 0 for no limit
    causal: bool = True  # none after it; otherwise, all to the end of its span
    first: int = 0  # none before this one, where no attending row may lie


CAUSAL = AttentionMask()


@dataclass(frozen=True)
class AttentionParams:
    """One rank's attention heads, and what happens to them between projection and attention. Tensors are float32."""

    num_heads: int  # a multiple of `num_kv_heads`: query head h reads KV head h // (queries // keys)
    num_kv_heads: int
    head_dim: int
    inv_freq: Tensor  # [turned dimensions / 2], radians a position; later dimensions pass unchanged
    interleaved: bool  # turn (2i, 2i + 1) together, rather than (i, i + len(frequencies))
    rope_scale: float = 1.0  # multiplies the turned dimensions
    bias: Tensor | None = None  # [width], added first
    query_norm: Tensor | None = None  # [size]: RMS norm of each head, before turning
    key_norm: Tensor | None = None
    epsilon: float = 1e-6
    value_mode: ValueMode = "plain"

    @property
    def width(self) -> int:
        """Of a projected row: queries, keys, then any values."""
        return (self.num_heads + self.num_kv_heads * (1 if self.value_mode == "normed keys" else 2)) * self.head_dim


class AttentionOps(Ops):
    @abstractmethod
    def rope_and_cache(self, qkv: Tensor, heads: AttentionParams, cache: Tensor, batch: Batch) -> Tensor:
        """Finish float32 queries, keys and values; cache the last two; return the first in the activation type.

        `kv_cache.py` describes `cache`. With no KV heads, in `heads` and in `cache`, there are only queries.
        """

    @abstractmethod
    def paged_attention(
        self, queries: Tensor, cache: Tensor, batch: Batch, scale: float, reach: AttentionMask = CAUSAL
    ) -> Tensor:
        """Attention of each row over its sequence's cache, its own entry included. No page out of reach is read."""


def attention_splits(key_heads: int) -> int:
    """The parts that a GPU cuts a long context into for decode: enough for one sequence to fill the card."""
    return 128 if key_heads <= 2 else 64 if key_heads <= 4 else 32
