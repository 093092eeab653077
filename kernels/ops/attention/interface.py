"""The interface of RoPE and paged attention."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.base import Ops

# This says what the KV cache stores as a head's value. "plain" is the value projection, and "normed" is its RMS norm
# without a weight. "normed keys" is that norm of the key projection, for layers that project no values.
ValueMode = Literal["plain", "normed", "normed keys"]


class AttentionMask(NamedTuple):
    """The positions of its sequence that a token attends to."""

    window: int = 0  # A token sees this many positions, its own included. 0 means no limit.
    causal: bool = True  # If this is false, a token also sees the later tokens of its span.
    first: int = 0  # No token sees a position before this one, and no query may lie before it.

    def last_visible(self, batch: Batch) -> Tensor | None:
        """Return the batch's `last_visible` if it applies under this mask."""
        if batch.last_visible is not None and batch.invariant:
            raise ValueError("a token can see later ones only in prefill")
        return batch.last_visible if self.window and self.causal else None


CAUSAL = AttentionMask()


@dataclass(frozen=True)
class AttentionParams:
    """One rank's attention heads, with the bias, norms and RoPE that follow the QKV projection. Tensors are float32."""

    num_heads: int  # This is a multiple of `num_kv_heads`. Query head h reads KV head h // (num_heads // num_kv_heads).
    num_kv_heads: int
    head_dim: int
    inv_freq: Tensor  # [rotary dimensions / 2], in radians per position. RoPE leaves the later dimensions unchanged.
    interleaved: bool  # If set, RoPE pairs dimensions (2i, 2i + 1). Otherwise it pairs (i, i + len(inv_freq)).
    rope_scale: float = 1.0  # This multiplies the rotated dimensions.
    bias: Tensor | None = None  # [width]. It is added first.
    query_norm: Tensor | None = None  # [head_dim]. Each head's RMS norm comes before RoPE.
    key_norm: Tensor | None = None
    epsilon: float = 1e-6
    value_mode: ValueMode = "plain"

    @property
    def width(self) -> int:
        """The width of the QKV projection, which holds the queries, the keys and any values."""
        return (self.num_heads + self.num_kv_heads * (1 if self.value_mode == "normed keys" else 2)) * self.head_dim


class AttentionOps(Ops):
    def register_attention(self, heads: int, cache: Tensor, longest: int) -> None:
        """Offer a layer without a window for tuning. Its decode spans have up to `longest` tokens."""

    @abstractmethod
    def rope_and_cache(self, qkv: Tensor, heads: AttentionParams, cache: Tensor, batch: Batch) -> Tensor:
        """Apply bias, norms and RoPE to float32 `qkv`, cache its keys and values, and return the queries.

        The queries have the activation type. `kv_cache.py` describes `cache`. If `heads` and `cache` have no KV heads,
        `qkv` holds only queries.
        """

    @abstractmethod
    def paged_attention(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, mask: AttentionMask, sinks: Tensor | None = None
    ) -> Tensor:
        """Attend from the queries `q` to their sequences' KV cache, their own entries included.

        No page is read that the mask hides completely. `sinks` is float32 [heads]. A head's sink is one more score in
        its softmax, which is not scaled and has no value.
        """


def attention_splits(kv_heads: int) -> int:
    """Return how many splits a GPU cuts a long context into for decode, so that one sequence can fill the GPU."""
    return 128 if kv_heads <= 2 else 64 if kv_heads <= 4 else 32
