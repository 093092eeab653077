"""The interface of MoE routing and of the experts' fused MLP."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Generic, NamedTuple

from torch import Tensor

from tandem.kernels.batch import Batch
from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.matmul.interface import MAX_ROUTER_ROWS, MatmulOps, Matrix
from tandem.kernels.ops.moe.pool import ExpertPool, PooledLayer

MAX_EXPERTS = MAX_ROUTER_ROWS
EXPERT_WIDTH_MULTIPLE = 32
EXPERT_JOB_TOKENS = 64  # In a GPU's prefill, a job holds at most this many tokens of one expert.


class Routes(NamedTuple):
    """The experts that each token goes to. Both tensors are [tokens, top_k]."""

    expert_ids: Tensor  # int32. An id counts among all experts of the layer, and -1 means none.
    weights: Tensor  # float32


@dataclass(frozen=True)
class ScoredRouting:
    """The parameters of routing by score = sqrt(softplus(logit)). Exactly one of `biases` and `table` is set."""

    top_k: int
    total: float  # The chosen experts' scores are scaled to add up to this.
    biases: Tensor | None = None  # float32 [experts]. The highest score + bias wins, and a tie goes to the first.
    table: Tensor | None = None  # int32 [vocabulary, top_k]. Hash routing looks up each token's experts here.


class ExpertBiases(NamedTuple):
    """What is added to the results of the experts' matmuls. Each tensor is float32 [local experts, rows]."""

    gate: Tensor
    up: Tensor
    down: Tensor
    up_offset: float = 0.0  # This is added to up after the activation has clamped it.


@dataclass(frozen=True)
class LocalExperts(Generic[Matrix]):
    """One rank's experts. Each matrix has one part, which stacks the experts' rows in order.

    The hidden size and the intermediate size are multiples of EXPERT_WIDTH_MULTIPLE.
    """

    local: range  # These are the experts' ids. There is at least one.
    gate: Matrix
    up: Matrix
    down: Matrix
    activation: Activation = SILU
    gate_scales: Tensor | None = None  # float32 [local experts]. Each multiplies one expert's weights.
    up_scales: Tensor | None = None
    down_scales: Tensor | None = None
    input_columns: Tensor | None = None  # int32 [local experts, width]. `register_experts` takes it from gate and up.
    biases: ExpertBiases | None = None
    pooled: PooledLayer | None = None  # The matrices are in host memory, and `fused_moe` reads them through this pool.


class MoEOps(MatmulOps[Matrix]):
    expert_pool: ExpertPool | None = None  # This is the pool of the process's model, if it has one.

    def new_expert_pool(self, slots: int, slot_bytes: int, layers: int, extra: int = 0) -> ExpertPool:
        return ExpertPool(slots, slot_bytes, layers, self.device, extra)

    @abstractmethod
    def topk_softmax(self, logits: Tensor, top_k: int, positions: Tensor, biases: Tensor | None = None) -> Routes:
        """Route each token to its `top_k` highest of up to MAX_EXPERTS logits, in order, weighted by their softmax.

        The float32 `biases` are added to the logits first. A tie goes to the first expert. Padding gets no expert, so
        no weights are read for it.
        """

    @abstractmethod
    def topk_sqrt_softplus(self, logits: Tensor, scoring: ScoredRouting, batch: Batch) -> Routes:
        """Route each token as `scoring` says. Padding gets no expert."""

    def register_experts(self, experts: LocalExperts[Matrix], top_k: int) -> LocalExperts[Matrix]:
        """Return the experts for `fused_moe`, which alone reads these matrices, with `top_k` experts for each token."""
        return experts

    @abstractmethod
    def fused_moe(self, x: Tensor, routes: Routes, experts: LocalExperts[Matrix], invariant: bool) -> Tensor:
        """Return each token's weighted sum of down(activation(gate(x), up(x))) over its local experts.

        The result is float32. It is zero for a token that has no local expert.
        """

    @abstractmethod
    def add_shared_expert(self, total: Tensor, shared: Tensor, x: Tensor, gate: Tensor) -> None:
        """Add shared * sigmoid(x @ gate) to `total`, with one factor for each token. All tensors but x are float32."""
