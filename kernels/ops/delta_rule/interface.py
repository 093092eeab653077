"""The interface of the gated delta rule, which is Gated DeltaNet's linear attention."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.base import Ops

DELTA_CHUNK = 32  # A GPU's prefill takes this many tokens of the delta rule at a time.
DELTA_SOLVED_BYTES = 2 * DELTA_CHUNK * (2 * (DELTA_CHUNK + 8) + 4)  # `Solved` in delta_rule_chunked.cu


@dataclass(frozen=True)
class DeltaRuleParams:
    """One rank's Gated DeltaNet heads. Tensors are float32. A channel is one value of a query, key or value head."""

    num_k_heads: int
    num_v_heads: int  # a multiple of `num_k_heads`: value head h goes with query and key head h % keys
    head_dim: int  # a multiple of 32
    conv_weight: Tensor  # [taps, channels], the oldest position's tap first
    decay_rates: Tensor  # [values], negative: a row's decay is exp(rate * softplus(alpha + bias))
    dt_bias: Tensor  # [values]
    norm: Tensor  # [size]
    epsilon: float = 1e-6

    @property
    def channels(self) -> int:
        return (2 * self.num_k_heads + self.num_v_heads) * self.head_dim

    @property
    def width(self) -> int:
        """Of a projected row: queries, keys, values, the values' gates, then each value head's beta, then alpha."""
        return self.channels + self.num_v_heads * (self.head_dim + 2)


@dataclass(frozen=True)
class DeltaRuleState:
    """What each slot remembers of its sequence. All but `committed` are float32.

    A matrix cannot be wound back, so it takes only rows that are certain: a prefill's, and a decode run's first.
    The run's other rows are drafts, and leave a record. The slot's next run shows by its start how many of them were
    accepted, and begins by applying those records. Position p is at index p % length of a ring.
    """

    matrices: Tensor  # [slots, values, size (value), size (key)]
    committed: Tensor  # int32 [slots, keys]: the matrices hold the positions before this one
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
    def zeros(cls, heads: DeltaRuleParams, slots: int, longest: int) -> "DeltaRuleState":
        shapes = cls.shapes(
            slots, longest, heads.num_k_heads, heads.num_v_heads, heads.head_dim, len(heads.conv_weight)
        )
        matrices, committed, *rings = map(heads.norm.new_zeros, shapes)
        return cls(matrices, committed.view(torch.int32), *rings)

    @property
    def longest(self) -> int:
        return (self.keys.shape[1] + 1) // 2


class DeltaRuleOps(Ops):
    @abstractmethod
    def delta_rule(self, projected: Tensor, heads: DeltaRuleParams, state: DeltaRuleState, batch: Batch) -> Tensor:
        """Gated DeltaNet between its projections: float32 [rows, heads.width] to [rows, values * size] activations.

        A run starts at position 0, which clears its slot, or after a row of the slot's last run: after the last row,
        if that was a prefill.
        """
