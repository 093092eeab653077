"""DeepSeek-V4's hyper-connections, which join a sublayer to a residual of several streams."""

from dataclasses import dataclass, replace

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.hyper_connection.check import check_hyper_connection
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS, HyperConnectionWeights
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Wrapper
from tandem.workers.weights.header import Header, TableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader


@dataclass(frozen=True)
class HyperConnection:
    """Describes the tensors and settings of one `HyperConnectionWeights`."""

    projection: TableSpec
    scales: WeightSpec
    biases: WeightSpec
    sinkhorn_iterations: int
    sinkhorn_epsilon: float
    epsilon: float

    @classmethod
    def read(cls, header: Header, stem: str, writes: bool = True) -> "HyperConnection":
        """`writes` is false for the connection of the LM head, which only reads the streams."""
        if (count := header.count("hyper_connection.count")) != NUM_STREAMS:
            header.refuse(f"hyper_connection.count is {count}, and only {NUM_STREAMS} is supported")
        outputs = NUM_STREAMS * (2 + NUM_STREAMS) if writes else NUM_STREAMS
        return cls(
            projection=header.table(f"{stem}_fn.weight", outputs, NUM_STREAMS * header.hidden_size),
            scales=header.weight(f"{stem}_scale.weight", 3 if writes else 1),
            biases=header.weight(f"{stem}_base.weight", outputs),
            sinkhorn_iterations=header.count("hyper_connection.sinkhorn_iterations"),
            sinkhorn_epsilon=header.number("hyper_connection.epsilon"),
            epsilon=header.epsilon,
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return self.projection, self.scales, self.biases

    def load(self, loader: WeightLoader) -> HyperConnectionWeights:
        tensors = loader.table(self.projection), loader.vector(self.scales), loader.vector(self.biases)
        return HyperConnectionWeights(*tensors, self.sinkhorn_iterations, self.sinkhorn_epsilon, self.epsilon)


@dataclass(frozen=True)
class HyperConnected(Wrapper):
    """A sublayer that reads and writes the residual streams through a hyper-connection."""

    connection: HyperConnection

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return *self.inner.weights, *self.connection.weights

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        return *self.inner.checks(config), Check(check_hyper_connection, self.norm.shape)

    def scratch_bytes(self, scratch: Scratch) -> int:
        """Add room for the streams, and for a second output of this sublayer and of the previous one."""
        return self.inner.scratch_bytes(scratch) + 4 * scratch.tokens * (NUM_STREAMS + 2) * self.norm.shape[0]

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        return replace(self.inner.load(loader, kv_cache), hyper_connection=self.connection.load(loader))
