"""Gemma's sublayers, whose output is normed before it is added to the residual stream."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.norm.check import check_post_norm
from tandem.kernels.ops.norm.interface import PostNormWeights
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Module, Wrapper
from tandem.workers.layers.moe import LoadedMoE, MoE
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class ParallelMoE:
    """An MoE that runs in parallel with a dense MLP. The experts and the router each have their own input norm."""

    moe: MoE
    router_norm: WeightSpec  # It is divided by sqrt(hidden_size) when it is loaded.
    output_norms: tuple[WeightSpec, WeightSpec]  # They norm the MLP's output and the MoE's before the two are added.


@dataclass(frozen=True)
class PostNorm(Wrapper):
    post_norm: WeightSpec
    scale: WeightSpec | None = None  # This scalar multiplies the whole stream after the add.
    parallel: ParallelMoE | None = None

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        parallel = self.parallel
        of_moe = (*parallel.moe.weights, parallel.router_norm, *parallel.output_norms) if parallel else ()
        return *self.inner.weights, *of_moe, self.post_norm, *filter(None, [self.scale])

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        of_moe = self.parallel.moe.checks(config) if self.parallel else ()
        return *self.inner.checks(config), *of_moe, Check(check_post_norm, self.norm.shape)

    def scratch_bytes(self, scratch: Scratch) -> int:
        if not self.parallel:
            return self.inner.scratch_bytes(scratch)
        # There are two more inputs, and the two outputs are concatenated for one all-reduce.
        extra = 4 * 4 * scratch.tokens * self.norm.shape[0]
        return extra + max(self.inner.scratch_bytes(scratch), self.parallel.moe.scratch_bytes(scratch))

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        inner, parallel, vector = self.inner.load(loader, kv_cache), self.parallel, loader.vector
        post_norm = PostNormWeights(
            norm=vector(self.post_norm),
            output_norms=torch.stack([vector(each) for each in parallel.output_norms]) if parallel else None,
            scale=vector(self.scale) if self.scale else None,
        )
        if not parallel:
            return replace(inner, post_norm=post_norm)
        (mlp,), moe, router_norm = inner.modules, parallel.moe.load_routed(loader), vector(parallel.router_norm)
        norms = torch.stack([inner.norm, vector(parallel.moe.norm), router_norm * len(router_norm) ** -0.5])
        return LoadedSublayer(norms, (_MLPPath(mlp) if mlp else None, _MoEPath(moe) if moe else None), post_norm)


@dataclass(frozen=True)
class _MLPPath(Module):
    """Runs the MLP on the first of the three normed inputs."""

    mlp: Module

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.mlp(x[0], batch)


@dataclass(frozen=True)
class _MoEPath(Module):
    """Runs the experts on the second of the three normed inputs, and their router on the third."""

    moe: LoadedMoE

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.moe(x[1], batch, router_input=x[2])
