"""The interface of MoE routing and of the experts' fused MLP."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Generic, NamedTuple

from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.matmul.interface import MAX_ROUTER_ROWS, MatmulOps, Matrix

MAX_EXPERTS = MAX_ROUTER_ROWS
EXPERT_WIDTH_MULTIPLE = 32
EXPERT_JOB_TOKENS = 64  # In a GPU's prefill, a job holds at most this many tokens of one expert.


class Routes(NamedTuple):
    """Where each row goes, as [rows, chosen]."""

    choices: Tensor  # int32: an expert of the whole layer, or -1 for none
    weights: Tensor  # float32


@dataclass(frozen=True)
class ScoredRouting:
    """Routing by score = sqrt(softplus(logit)). It has either `biases` or `table`."""

    chosen: int
    total: float  # what the chosen experts' scores are scaled to add up to
    biases: Tensor | None = None  # float32 [experts]: the best of score + bias are chosen, and a tie goes to the first
    table: Tensor | None = None  # int32 [vocabulary, chosen]: each token's experts


@dataclass(frozen=True)
class LocalExperts(Generic[Matrix]):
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


class MoEOps(MatmulOps[Matrix]):
    @abstractmethod
    def topk_softmax(self, logits: Tensor, chosen: int, positions: Tensor) -> Routes:
        """Each row's largest of up to MAX_EXPERTS logits, in order, and their softmax. A tie goes to the first.

        Padding goes nowhere, so no weights are read for it.
        """

    @abstractmethod
    def topk_sqrt_softplus(self, logits: Tensor, scoring: ScoredRouting, batch: Batch) -> Routes:
        """As `topk_softmax`, by another rule."""

    def register_experts(self, experts: LocalExperts[Matrix], chosen: int) -> LocalExperts[Matrix]:
        """Note that only `fused_moe` will read these matrices, with so many choices a row."""
        return experts

    @abstractmethod
    def fused_moe(self, x: Tensor, routes: Routes, experts: LocalExperts[Matrix], invariant: bool) -> Tensor:
        """Each row's weighted sum of down(activation(gate(x), up(x))) over those of its choices that are held.

        In float32; zeros where none is.
        """

    @abstractmethod
    def add_shared_expert(self, total: Tensor, term: Tensor, x: Tensor, gate: Tensor) -> None:
        """total += term * sigmoid(x @ gate), with one factor a row. All but x are float32."""
