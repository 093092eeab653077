"""What a sublayer declares before it is loaded, what it becomes once it is, and the parts that sublayers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.gated_residual.interface import GatedConnectionWeights
from tandem.kernels.ops.hyper_connection.interface import HyperConnectionWeights
from tandem.kernels.ops.norm.interface import PostNormWeights
from tandem.placement.schema.footprint import CacheFootprint
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader


class Module(ABC):
    """Holds one rank's weights of an attention, MLP or MoE, and computes that rank's partial output."""

    def __init_subclass__(cls) -> None:
        if "__call__" in vars(cls) and "in_blocks" not in vars(cls):  # An inherited one could bypass the new method.
            cls.in_blocks = Module.in_blocks  # type: ignore[method-assign]

    @abstractmethod
    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Return float32 [tokens, hidden_size]. The partial outputs of a tier's ranks add up to the output."""

    def in_blocks(self, x: Tensor, batch: Batch, tokens: int) -> Iterator[Tensor]:
        """Return a prefill's partial output in blocks of `tokens` rows. Each may be computed only when it is taken."""
        return iter(self(x, batch).split(tokens))

    def store_kv(self, x: Tensor, batch: Batch) -> None:  # noqa: B027
        """Write the KV cache without attending, as a drafter does for its context. Only attention has work to do."""


@dataclass(frozen=True)
class LoadedSublayer:
    """A sublayer's modules, with the weights by which `Residual` makes their input and adds their outputs."""

    norm: Tensor  # It is a stack of norms if the modules take several differently normed inputs.
    modules: tuple[Module | None, ...]  # A module is None if this rank's shard of it is empty.
    post_norm: PostNormWeights | None = None
    hyper_connection: HyperConnectionWeights | GatedConnectionWeights | None = None
    output_bias: Tensor | None = None  # It is added after the all-reduce, by the next sublayer of the same layer.
    input_scale: float | None = None  # If this is set, the input is the stream times it, and is not normed.

    def __call__(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """Return each module's partial output."""
        shape = x.shape[-2], self.norm.shape[-1]
        return [module(x, batch) if module else self.norm.new_zeros(shape) for module in self.modules]


class Sublayer(ABC):
    """The attention or feed-forward half of a layer, as the header describes it. It holds no weights."""

    norm: WeightSpec  # This RMS norm makes the sublayer's input.

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        """All weights, each with the rule by which it is sharded. By default they are the fields that hold weights."""
        values = (each for field in vars(self).values() for each in (field if isinstance(field, tuple) else [field]))
        return tuple(each for each in values if isinstance(each, WeightSpec))

    @abstractmethod
    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        """Return the start-up checks of the kernels that the sublayer uses, other than matmuls."""

    @abstractmethod
    def scratch_bytes(self, scratch: Scratch) -> int:
        """Return an upper bound on the temporary memory of the unsharded sublayer."""

    def caches(self, config: EngineConfig) -> tuple[CacheFootprint, ...]:
        """Return the sizes of what `load` allocates in the KV cache.

        The batch's slots and positions are all that a sublayer is told. A span from position 0 begins a sequence,
        and a span that starts before the end of the previous one drops rejected draft tokens.
        """
        return ()

    @abstractmethod
    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        """Load this rank's shard of the weights, and allocate the sublayer's part of the KV cache."""


@dataclass(frozen=True)
class Wrapper(Sublayer):
    """The base of sublayers that add weights around another sublayer and keep its norm and its KV cache."""

    inner: Sublayer

    @property
    def norm(self) -> WeightSpec:  # type: ignore[override]
        return self.inner.norm

    def caches(self, config: EngineConfig) -> tuple[CacheFootprint, ...]:
        return self.inner.caches(config)


class RowParallelLinear:
    """A sublayer's output projection. Its input features are sharded, so it gives a partial output.

    A shard may end inside a quantisation block. The whole block is then loaded, and the input is padded with zeros.
    """

    def __init__(self, spec: WeightSpec, loader: WeightLoader) -> None:
        self.kernels, self.weight, in_shard = loader.kernels, loader.matrix(spec), loader.column_mask(spec)
        self._padded_size = len(in_shard)
        self._columns = None if in_shard.all() else in_shard.nonzero()[:, 0].to(loader.kernels.device)

    def __call__(self, x: Tensor, invariant: bool) -> Tensor:
        return self.kernels.linear(self._padded(x), self.weight, invariant)

    def in_blocks(self, x: Tensor, tokens: int) -> Iterator[Tensor]:
        return self.kernels.linear_in_blocks(self._padded(x), self.weight, tokens)

    def _padded(self, x: Tensor) -> Tensor:
        return x if self._columns is None else x.new_zeros(len(x), self._padded_size).index_copy_(1, self._columns, x)
