"""The CPU backend. A token gets the same bits in any batch and on any number of threads, whatever `invariant` says."""

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.ops.activation.cpu import CpuActivation
from tandem.kernels.ops.attention.cpu import CpuAttention
from tandem.kernels.ops.block_conv.reference import ReferenceBlockConv
from tandem.kernels.ops.delta_rule.cpu import CpuDeltaRule
from tandem.kernels.ops.gated_residual.reference import ReferenceGatedResidual
from tandem.kernels.ops.hyper_connection.reference import ReferenceHyperConnection
from tandem.kernels.ops.latent.reference import ReferenceLatent
from tandem.kernels.ops.matmul.cpu import CpuMatrix
from tandem.kernels.ops.moe.cpu import CpuMoE
from tandem.kernels.ops.ngram_embedding.reference import ReferenceNgramEmbedding
from tandem.kernels.ops.norm.cpu import CpuNorm
from tandem.kernels.ops.sampling.cpu import CpuSampling
from tandem.kernels.ops.sparse_attention.cpu import CpuSparseAttention


class CpuKernels(
    CpuActivation,
    CpuAttention,
    ReferenceBlockConv,
    CpuDeltaRule,
    ReferenceGatedResidual,
    ReferenceHyperConnection,
    ReferenceLatent,
    ReferenceNgramEmbedding,
    CpuNorm,
    CpuSampling,
    CpuSparseAttention,
    Kernels[CpuMatrix],
    CpuMoE,
):
    pass
