"""The interface of the n-gram embedding: a table that the last few token ids index, and its gate and convolution."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.base import Ops
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.kernels.quant.tensor import QuantTensor

# The table keeps its file's layout, and these are the types whose blocks fit its rows of 160.
TABLE_TYPES = ("F32", "F16", "BF16", "F8_E4M3", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL")


@dataclass(frozen=True)
class NgramHash:
    """Each head reads row `offset + hash % size`. The first heads hash bigrams, the next as many trigrams, and so on.

    A hash is the XOR of the n-gram's ids, each times its multiplier. The ids before the sequence count as `eos`, and so
    do those before an earlier `eos`. Tensors are int64, and no product overflows.
    """

    multipliers: Tensor  # [the longest n]. The token's own comes first.
    offsets: Tensor  # [heads]
    sizes: Tensor  # [heads]
    eos: int


@dataclass(frozen=True)
class NgramGate:
    """Each stream gates the embedding's value by its product with a key. A convolution of the result is then added.

    Tensors are float32, and have NUM_STREAMS * hidden_size columns. Each stream is normed by itself.
    """

    key_norm: Tensor
    query_norm: Tensor
    conv_norm: Tensor
    conv_weight: Tensor  # [taps, columns]. The oldest position's tap comes first.
    dilation: int
    epsilon: float


@dataclass(frozen=True)
class NgramState:
    """Each slot's latest positions. Position p is at index p % length of a ring buffer.

    A ring has room for a decode span beside everything that the span reads. So whatever a rejected draft token wrote is
    overwritten before it is read. A stream's input to the convolution is scale * value * conv_norm, so one value serves
    all streams.
    """

    tokens: Tensor  # int32 [slots, ring]
    values: Tensor  # float32 [slots, ring, hidden_size]
    scales: Tensor  # float32 [slots, ring, NUM_STREAMS]

    @staticmethod
    def shapes(slots: int, ring: int, hidden_size: int) -> list[tuple[int, ...]]:
        return [(slots, ring), (slots, ring, hidden_size), (slots, ring, NUM_STREAMS)]


class NgramEmbeddingOps(Ops):
    """Both operations need the batch's `tokens`."""

    @abstractmethod
    def ngram_lookup(self, table: QuantTensor, ngrams: NgramHash, state: NgramState, batch: Batch) -> Tensor:
        """Return each token's rows side by side, in the activation type. A GPU's table may lie in pinned memory."""

    @abstractmethod
    def ngram_gate(
        self, streams: Tensor, projected: Tensor, gate: NgramGate, state: NgramState, batch: Batch
    ) -> Tensor:
        """Return what the embedding adds to `streams`, and store the tokens in `state`.

        Each float32 row of `projected` holds a key for each stream, and then the value.
        """
