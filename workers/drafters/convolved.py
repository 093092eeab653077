"""DFlash2's wrapping of a branch: a short convolution along the block before it, and another after."""

from dataclasses import dataclass, replace

from torch import Tensor

from tandem.kernels.check import Check
from tandem.kernels.check_drafting import check_convolution
from tandem.kernels.interface import Batch
from tandem.kernels.scratch import Scratch
from tandem.placement.footprint import Cache
from tandem.placement.plan import Limits
from tandem.workers.models.architecture import Branch, Forward, Loaded
from tandem.workers.models.attention import Storing
from tandem.workers.models.header import Header, Parameter, Table
from tandem.workers.models.loader import Loader


@dataclass(frozen=True)
class Convolved:
    """Its batches are blocks of `longest` rows each. The context is stored without it."""

    inner: Branch
    base: Table  # [before and after x taps, channels]
    projection: Parameter  # from a row to its own additions to the base, one for each group of channels

    @classmethod
    def read(cls, header: Header, name: str, inner: Branch) -> "Convolved":
        width, taps, group = map(header.count, ("embedding_length", "conv_kernel_size", "conv_group_size"))
        if width % group:
            header.refuse(f"conv_group_size is {group}, which does not divide the width of {width}")
        base = replace(header.parameter(f"{name}_conv_base", 2, taps, width), shape=(2 * taps, width))
        return cls(
            inner, Table(**vars(base)), header.parameter(f"{name}_conv_proj.weight", 2 * taps * width // group, width)
        )

    @property
    def norm(self) -> Parameter:
        return self.inner.norm

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return *self.inner.parameters, self.base, self.projection

    def checks(self, limits: Limits) -> tuple[Check, ...]:
        return *self.inner.checks(limits), Check(check_convolution, (self.base.shape[0] // 2,))

    def scratch_bytes(self, scratch: Scratch) -> int:
        rows, width = self.base.shape
        return self.inner.scratch_bytes(scratch) + scratch.invariant * 4 * scratch.rows * (rows + 2) * width

    def caches(self, limits: Limits) -> tuple[Cache, ...]:
        return self.inner.caches(limits)

    def load(self, loader: Loader) -> Forward | None:
        kernels, inner, projection = loader.kernels, self.inner.load(loader), loader.matrix(self.projection)
        assert inner and not isinstance(inner, Loaded), "a drafter's branch is whole"
        taps = self.base.shape[0] // 2
        before, after = loader.table(self.base).chunk(2)

        def forward(x: Tensor, batch: Batch) -> Tensor:
            added = kernels.linear(x, projection, True).view(len(x), 2, taps, -1)
            term = inner(kernels.convolve_blocks(x, before, added[:, 0], batch.longest), batch)
            return kernels.convolve_blocks(term, after, added[:, 1], batch.longest)

        return Storing(forward, inner.store) if isinstance(inner, Storing) else forward
