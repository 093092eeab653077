"""Branches that are normed on the way out as well as on the way in."""

from dataclasses import dataclass

import torch

from tandem.kernels.check import Check
from tandem.kernels.check_sandwich import check_closing
from tandem.kernels.interface import Closing
from tandem.kernels.scratch import Scratch
from tandem.placement.footprint import Cache
from tandem.placement.plan import Limits
from tandem.workers.models.architecture import Branch, Loaded
from tandem.workers.models.experts import Mixture
from tandem.workers.models.header import Parameter
from tandem.workers.models.loader import Loader


@dataclass(frozen=True)
class Beside:
    """Experts that run beside another branch. They and their router each have a norm of the residual."""

    mixture: Mixture
    router_norm: Parameter  # which is also divided by the root of the width
    term_norms: tuple[Parameter, Parameter]  # of the other branch's term and of the experts', before they are added

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return *self.mixture.parameters, self.router_norm, *self.term_norms


@dataclass(frozen=True)
class Sandwich:
    inner: Branch
    norm_after: Parameter
    scale: Parameter | None = None  # one number, which then multiplies the whole residual
    beside: Beside | None = None

    @property
    def norm(self) -> Parameter:
        return self.inner.norm

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        beside = self.beside.parameters if self.beside else ()
        return *self.inner.parameters, *beside, self.norm_after, *filter(None, [self.scale])

    def checks(self, limits: Limits) -> tuple[Check, ...]:
        beside = self.beside.mixture.checks(limits) if self.beside else ()
        return *self.inner.checks(limits), *beside, Check(check_closing, self.norm.shape)

    def scratch_bytes(self, scratch: Scratch) -> int:
        if not self.beside:
            return self.inner.scratch_bytes(scratch)
        streams = 4 * 4 * scratch.rows * self.norm.shape[0]  # two more inputs, and both terms joined for their sum
        return streams + max(self.inner.scratch_bytes(scratch), self.beside.mixture.scratch_bytes(scratch))

    def caches(self, limits: Limits) -> tuple[Cache, ...]:
        return self.inner.caches(limits)

    def load(self, loader: Loader) -> Loaded:
        inner, beside, vector = self.inner.load(loader), self.beside, loader.vector
        assert not isinstance(inner, Loaded)
        closing = Closing(
            norm=vector(self.norm_after),
            term_norms=torch.stack([vector(each) for each in beside.term_norms]) if beside else None,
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
