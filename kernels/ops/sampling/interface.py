"""The interface of sampling."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.ops.base import Ops


@dataclass(frozen=True)
class SamplerState:
    """The sampling parameters of every slot. Penalties apply first, then temperature, top-k, top-p and min-p."""

    # This is float32 [slots, 6]. The columns are temperature (0 is greedy), top-p, min-p, and the presence, frequency
    # and repetition penalties.
    float_params: Tensor
    # This is int32 [slots, 7], with these columns:
    # - top-k, where 0 is off;
    # - the first position that the presence and frequency penalties count;
    # - the seed's low word and high word;
    # - the window of the repetition penalty, and that of the other two, where 0 covers all tokens;
    # - 1 if the temperature applies after top-p and min-p, as in llama.cpp.
    int_params: Tensor
    # This is int32 [slots, positions]. It holds every token so far, the prompt included.
    history: Tensor


class SamplingOps(Ops):
    @abstractmethod
    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
        """Return the int32 token that follows each position, ignoring later history. `logits` is not changed.

        The draw is an argmax under Gumbel noise that depends only on seed, position and token. So batching and drafting
        cannot change it, and a drafter that is given the seed tends to draw the same token.
        """

    @abstractmethod
    def apply_penalties(
        self, logits: Tensor, first: int, slots: Tensor, positions: Tensor, state: SamplerState
    ) -> Tensor:
        """Return the logits with the penalties of `sample` applied. They cover the token ids from `first` on."""

    @abstractmethod
    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return each row's `count` highest logits in descending order, and their int32 indices."""
