"""A branch of a model whose residual is several streams."""

from dataclasses import dataclass

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.hyper_connection.check import check_hyper_connection
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.placement.schema.footprint import CacheFootprint
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.models.architecture import HyperConnection, Loaded, Sublayer
from tandem.workers.weights.header import WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class Connected:
    inner: Sublayer
    connection: HyperConnection

    @property
    def norm(self) -> WeightSpec:
        return self.inner.norm

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return *self.inner.weights, *self.connection.weights

    def checks(self, limits: EngineConfig) -> tuple[Check, ...]:
        return *self.inner.checks(limits), Check(check_hyper_connection, self.norm.shape)

    def scratch_bytes(self, scratch: Scratch) -> int:
        """The streams, and a second term of this branch and of the one before."""
        return self.inner.scratch_bytes(scratch) + 4 * scratch.tokens * (NUM_STREAMS + 2) * self.norm.shape[0]

    def caches(self, limits: EngineConfig) -> tuple[CacheFootprint, ...]:
        return self.inner.caches(limits)

    def load(self, loader: WeightLoader) -> Loaded:
        inner = self.inner.load(loader)
        loaded = inner if isinstance(inner, Loaded) else Loaded(loader.vector(self.norm), (inner,))
        return loaded._replace(mixing=self.connection.load(loader))
