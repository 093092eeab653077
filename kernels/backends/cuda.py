"""The backend for NVIDIA GPUs. Operands are float16, and sums are float32."""

import torch

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.ops.activation.cuda import CudaActivation
from tandem.kernels.ops.attention.cuda import CudaAttention
from tandem.kernels.ops.block_conv.cuda import CudaBlockConv
from tandem.kernels.ops.delta_rule.cuda import CudaDeltaRule
from tandem.kernels.ops.gated_residual.cuda import CudaGatedResidual
from tandem.kernels.ops.hyper_connection.cuda import CudaHyperConnection
from tandem.kernels.ops.latent.cuda import CudaLatent
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix
from tandem.kernels.ops.moe.cuda import CudaMoE
from tandem.kernels.ops.ngram_embedding.cuda import CudaNgramEmbedding
from tandem.kernels.ops.norm.cuda import CudaNorm
from tandem.kernels.ops.sampling.cuda import CudaSampling
from tandem.kernels.ops.sparse_attention.cuda import CudaSparseAttention
from tandem.kernels.runtime.launch import Launcher


class CudaKernels(
    CudaActivation,
    CudaAttention,
    CudaBlockConv,
    CudaDeltaRule,
    CudaGatedResidual,
    CudaHyperConnection,
    CudaLatent,
    CudaNgramEmbedding,
    CudaNorm,
    CudaSampling,
    CudaSparseAttention,
    Kernels[CudaMatrix],
    CudaMoE,
):
    activation_dtype = torch.float16

    def __init__(self, launch: Launcher) -> None:
        super().__init__(launch)
        self.device = launch.device
