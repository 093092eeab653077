"""The interface of sampling."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.ops.base import Ops


@dataclass(frozen=True)
class SamplerState:
    """How each slot samples. Penalties come first, then temperature, top-k, top-p and min-p."""

    # float32 [slots, 6]: temperature (0 is greedy), top-p, min-p, presence, frequency and repetition penalty
    float_params: Tensor
    # int32 [slots, 7]: top-k (0 is off); the first position that presence and frequency count; the seed's low and
    # high words; how many of the latest tokens repetition covers, and how many presence and frequency do (0 is all);
    # and 1 if the temperature applies after top-p and min-p instead, as in llama.cpp
    int_params: Tensor
    # int32 [slots, positions]: every token so far, the prompt included
    history: Tensor


class SamplingOps(Ops):
    @abstractmethod
    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        """The int32 token that follows each row, as if the history ended at that row. `logits` is left as it is.

        The draw is an argmax under noise that depends only on seed, position and token. So batching and
        drafting cannot change it, and a drafter that is given the seed tends to draw the same token.
        """

    @abstractmethod
    def apply_penalties(
        self, logits: Tensor, first: int, slots: Tensor, positions: Tensor, state: SamplerState
    ) -> Tensor:
        """The logits of the tokens from `first` on, as `sample` would have them after its penalties."""

    @abstractmethod
    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return each row's `count` highest logits in descending order, and their int32 indices."""
