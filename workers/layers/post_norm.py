"""Branches that are normed on the way out as well as on the way in."""

from dataclasses import dataclass

import torch

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.norm.check import check_post_norm
from tandem.kernels.ops.norm.interface import PostNormWeights
from tandem.placement.schema.footprint import CacheFootprint
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.layers.moe import MoE
from tandem.workers.models.architecture import Loaded, Sublayer
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class ParallelMoE:
    """Experts that run beside another branch. They and their router each have a norm of the residual."""

    mixture: MoE
    router_norm: WeightSpec  # which is also divided by the root of the width
    term_norms: tuple[WeightSpec, WeightSpec]  # of the other branch's term and of the experts', before they are added

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return *self.mixture.weights, self.router_norm, *self.term_norms


@dataclass(frozen=True)
class PostNorm:
    inner: Sublayer
    norm_after: WeightSpec
    scale: WeightSpec | None = None  # one number, which then multiplies the whole residual
    beside: ParallelMoE | None = None

    @property
    def norm(self) -> WeightSpec:
        return self.inner.norm

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        beside = self.beside.weights if self.beside else ()
        return *self.inner.weights, *beside, self.norm_after, *filter(None, [self.scale])

    def checks(self, limits: EngineConfig) -> tuple[Check, ...]:
        beside = self.beside.mixture.checks(limits) if self.beside else ()
        return *self.inner.checks(limits), *beside, Check(check_post_norm, self.norm.shape)

    def scratch_bytes(self, scratch: Scratch) -> int:
        if not self.beside:
            return self.inner.scratch_bytes(scratch)
        streams = 4 * 4 * scratch.tokens * self.norm.shape[0]  # two more inputs, and both terms joined for their sum
        return streams + max(self.inner.scratch_bytes(scratch), self.beside.mixture.scratch_bytes(scratch))

    def caches(self, limits: EngineConfig) -> tuple[CacheFootprint, ...]:
        return self.inner.caches(limits)

    def load(self, loader: WeightLoader) -> Loaded:
        inner, beside, vector = self.inner.load(loader), self.beside, loader.vector
        assert not isinstance(inner, Loaded)
        closing = PostNormWeights(
            norm=vector(self.norm_after),
            output_norms=torch.stack([vector(each) for each in beside.term_norms]) if beside else None,
            scale=vector(self.scale) if self.scale else None,
        )
        if not beside:
            return Loaded(vector(self.norm), (inner,), closing)
        routed, router_norm = beside.mixture.load_routed(loader), vector(beside.router_norm)
        return Loaded(
            norms=torch.stack([vector(self.norm), vector(beside.mixture.norm), router_norm * len(router_norm) ** -0.5]),
            terms=(
                (lambda x, batch: inner(x[0], batch)) if inner else None,
                (lambda x, batch: routed(x[1], x[2], batch)) if routed else None,
            ),
            closing=closing,
        )
