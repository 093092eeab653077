"""A branch of a model whose residual is several streams."""

from dataclasses import dataclass

from tandem.kernels.check import Check
from tandem.kernels.check_streams import check_streams
from tandem.kernels.interface import STREAMS
from tandem.kernels.scratch import Scratch
from tandem.placement.footprint import Cache
from tandem.placement.plan import Limits
from tandem.workers.models.architecture import Branch, HyperConnection, Loaded
from tandem.workers.models.header import Parameter
from tandem.workers.models.loader import Loader


@dataclass(frozen=True)
class Connected:
    inner: Branch
    connection: HyperConnection

    @property
    def norm(self) -> Parameter:
        return self.inner.norm

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return *self.inner.parameters, *self.connection.parameters

    def checks(self, limits: Limits) -> tuple[Check, ...]:
        return *self.inner.checks(limits), Check(check_streams, self.norm.shape)

    def scratch_bytes(self, scratch: Scratch) -> int:
        """The streams, and a second term of this branch and of the one before."""
        return self.inner.scratch_bytes(scratch) + 4 * scratch.rows * (STREAMS + 2) * self.norm.shape[0]

    def caches(self, limits: Limits) -> tuple[Cache, ...]:
        return self.inner.caches(limits)

    def load(self, loader: Loader) -> Loaded:
        inner = self.inner.load(loader)
        loaded = inner if isinstance(inner, Loaded) else Loaded(loader.vector(self.norm), (inner,))
        return loaded._replace(mixing=self.connection.load(loader))
