"""The reference backend. It is plain float32 torch, and slow, and the other backends are checked against it."""

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.ops.activation.reference import ReferenceActivation
from tandem.kernels.ops.attention.reference import ReferenceAttention
from tandem.kernels.ops.block_conv.reference import ReferenceBlockConv
from tandem.kernels.ops.delta_rule.reference import ReferenceDeltaRule
from tandem.kernels.ops.gated_residual.reference import ReferenceGatedResidual
from tandem.kernels.ops.hyper_connection.reference import ReferenceHyperConnection
from tandem.kernels.ops.latent.reference import ReferenceLatent
from tandem.kernels.ops.matmul.reference import Parts
from tandem.kernels.ops.moe.reference import ReferenceMoE
from tandem.kernels.ops.ngram_embedding.reference import ReferenceNgramEmbedding
from tandem.kernels.ops.norm.reference import ReferenceNorm
from tandem.kernels.ops.sampling.reference import ReferenceSampling
from tandem.kernels.ops.sparse_attention.reference import ReferenceSparseAttention


class ReferenceKernels(
    ReferenceActivation,
    ReferenceAttention,
    ReferenceBlockConv,
    ReferenceDeltaRule,
    ReferenceGatedResidual,
    ReferenceHyperConnection,
    ReferenceLatent,
    ReferenceNgramEmbedding,
    ReferenceNorm,
    ReferenceSampling,
    ReferenceSparseAttention,
    Kernels[Parts],
    ReferenceMoE,
):
    pass
