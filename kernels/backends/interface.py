"""The operations that a model is written in."""

from tandem.kernels.backends.activation_order import ActivationOrder
from tandem.kernels.ops.activation.interface import ActivationOps
from tandem.kernels.ops.attention.interface import AttentionOps
from tandem.kernels.ops.block_conv.interface import BlockConvOps
from tandem.kernels.ops.delta_rule.interface import DeltaRuleOps
from tandem.kernels.ops.gated_residual.interface import GatedResidualOps
from tandem.kernels.ops.hyper_connection.interface import HyperConnectionOps
from tandem.kernels.ops.latent.interface import LatentOps
from tandem.kernels.ops.matmul.interface import Matrix
from tandem.kernels.ops.ngram_embedding.interface import NgramEmbeddingOps
from tandem.kernels.ops.norm.interface import NormOps
from tandem.kernels.ops.sampling.interface import SamplingOps
from tandem.kernels.ops.sparse_attention.interface import SparseAttentionOps


class Kernels(
    ActivationOps,
    AttentionOps,
    BlockConvOps,
    DeltaRuleOps,
    GatedResidualOps,
    HyperConnectionOps,
    LatentOps,
    NgramEmbeddingOps,
    NormOps,
    SamplingOps,
    SparseAttentionOps,
    ActivationOrder[Matrix],
):
    """A backend implements every operation for one kind of device. `ActivationOrder` brings MoE and the matmuls."""
