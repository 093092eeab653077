"""DFlash2's sublayers, which have a short convolution along the draft block before them and another after them."""

from dataclasses import dataclass, replace

from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.block_conv.check import check_block_conv
from tandem.kernels.ops.check import Check
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Module, Sublayer, Wrapper
from tandem.workers.weights.header import Header, TableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class BlockConv(Wrapper):
    """Its batches are made of blocks of `batch.longest` tokens. The context is cached without the convolution."""

    base: TableSpec  # It is [2 * kernel size, channels]: the kernel before the sublayer, then the one after it.
    projection: WeightSpec  # It gives each token its own addition to the kernels, for each group of channels.

    @classmethod
    def read(cls, header: Header, name: str, inner: Sublayer) -> "BlockConv":
        hidden, size, group = map(header.count, ("embedding_length", "conv_kernel_size", "conv_group_size"))
        if hidden % group:
            header.refuse(f"conv_group_size is {group}, which does not divide the width of {hidden}")
        base = replace(header.weight(f"{name}_conv_base", 2, size, hidden), shape=(2 * size, hidden))
        projection = header.weight(f"{name}_conv_proj.weight", 2 * size * hidden // group, hidden)
        return cls(inner, TableSpec(**vars(base)), projection)

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return *self.inner.weights, self.base, self.projection

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        return *self.inner.checks(config), Check(check_block_conv, (self.base.shape[0] // 2,))

    def scratch_bytes(self, scratch: Scratch) -> int:
        rows, hidden_size = self.base.shape
        return self.inner.scratch_bytes(scratch) + scratch.invariant * 4 * scratch.tokens * (rows + 2) * hidden_size

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        inner = self.inner.load(loader, kv_cache)
        (module,) = inner.modules
        assert module, "a drafter's sublayer is not sharded"
        return replace(inner, modules=(LoadedBlockConv(self, module, loader),))


class LoadedBlockConv(Module):
    def __init__(self, spec: BlockConv, inner: Module, loader: WeightLoader) -> None:
        self.kernels, self.inner, self.projection = loader.kernels, inner, loader.matrix(spec.projection)
        self.before, self.after = loader.table(spec.base).chunk(2)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        added = self.kernels.linear(x, self.projection, True).view(len(x), 2, len(self.before), -1)
        output = self.inner(self.kernels.block_conv(x, self.before, added[:, 0], batch.longest), batch)
        return self.kernels.block_conv(output, self.after, added[:, 1], batch.longest)

    def store_kv(self, x: Tensor, batch: Batch) -> None:
        self.inner.store_kv(x, batch)
