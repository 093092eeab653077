"""DFlash2's wrapping of a branch: a short convolution along the block before it, and another after."""

from dataclasses import dataclass, replace

from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.block_conv.check import check_block_conv
from tandem.kernels.ops.check import Check
from tandem.placement.schema.footprint import CacheFootprint
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.layers.attention import Storing
from tandem.workers.models.architecture import Forward, Loaded, Sublayer
from tandem.workers.weights.header import Header, TableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class Convolved:
    """Its batches are blocks of `longest` rows each. The context is stored without it."""

    inner: Sublayer
    base: TableSpec  # [before and after x taps, channels]
    projection: WeightSpec  # from a row to its own additions to the base, one for each group of channels

    @classmethod
    def read(cls, header: Header, name: str, inner: Sublayer) -> "Convolved":
        width, taps, group = map(header.count, ("embedding_length", "conv_kernel_size", "conv_group_size"))
        if width % group:
            header.refuse(f"conv_group_size is {group}, which does not divide the width of {width}")
        base = replace(header.parameter(f"{name}_conv_base", 2, taps, width), shape=(2 * taps, width))
        return cls(
            inner,
            TableSpec(**vars(base)),
            header.parameter(f"{name}_conv_proj.weight", 2 * taps * width // group, width),
        )

    @property
    def norm(self) -> WeightSpec:
        return self.inner.norm

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return *self.inner.weights, self.base, self.projection

    def checks(self, limits: EngineConfig) -> tuple[Check, ...]:
        return *self.inner.checks(limits), Check(check_block_conv, (self.base.shape[0] // 2,))

    def scratch_bytes(self, scratch: Scratch) -> int:
        rows, width = self.base.shape
        return self.inner.scratch_bytes(scratch) + scratch.invariant * 4 * scratch.tokens * (rows + 2) * width

    def caches(self, limits: EngineConfig) -> tuple[CacheFootprint, ...]:
        return self.inner.caches(limits)

    def load(self, loader: WeightLoader) -> Forward | None:
        kernels, inner, projection = loader.kernels, self.inner.load(loader), loader.matrix(self.projection)
        assert inner and not isinstance(inner, Loaded), "a drafter's branch is whole"
        taps = self.base.shape[0] // 2
        before, after = loader.table(self.base).chunk(2)

        def forward(x: Tensor, batch: Batch) -> Tensor:
            added = kernels.linear(x, projection, True).view(len(x), 2, taps, -1)
            term = inner(kernels.block_conv(x, before, added[:, 0], batch.longest), batch)
            return kernels.block_conv(term, after, added[:, 1], batch.longest)

        return Storing(forward, inner.store) if isinstance(inner, Storing) else forward
