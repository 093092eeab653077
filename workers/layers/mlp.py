"""The gated feed-forward branch, split by its inner width."""

from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.matmul.check import check_gated_matmul
from tandem.placement.schema.footprint import CacheFootprint, ShardAxis, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.models.architecture import Forward
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_SMALLEST_UNIT = 32


@dataclass(frozen=True)
class MLP:
    norm: WeightSpec
    gate: WeightSpec
    up: WeightSpec
    down: WeightSpec
    activation: Activation = SILU

    @classmethod
    def read(
        cls, header: Header, layer: int, norm: str = "ffn_norm", suffix: str = "", key: str = "feed_forward_length"
    ) -> "MLP":
        """`suffix` ends the matrices' names, and `key` gives the inner width."""
        at, width = f"blk.{layer}.ffn_", header.count("embedding_length")
        inner = header.count(key, layer=layer)
        unit = max(header.format(f"{at}down{suffix}.weight").block, _SMALLEST_UNIT)
        axis = ShardAxis(f"{header.prefix}blk.{layer}.inner", -(-inner // unit))
        return cls(
            norm=header.parameter(f"blk.{layer}.{norm}.weight", width),
            gate=header.parameter(f"{at}gate{suffix}.weight", inner, width, shard=ShardSpec(axis, "rows", unit)),
            up=header.parameter(f"{at}up{suffix}.weight", inner, width, shard=ShardSpec(axis, "rows", unit)),
            down=header.parameter(f"{at}down{suffix}.weight", width, inner, shard=ShardSpec(axis, "columns", unit)),
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return self.norm, self.gate, self.up, self.down

    def checks(self, limits: EngineConfig) -> tuple[Check, ...]:
        types = self.gate.format.name, self.up.format.name
        return () if self.activation == SILU else (Check(check_gated_matmul, (types, self.activation)),)

    def scratch_bytes(self, scratch: Scratch) -> int:
        return scratch.matmul(2 * self.gate.shape[0], self.gate.shape[1])

    def caches(self, limits: EngineConfig) -> tuple[CacheFootprint, ...]:
        return ()

    def load(self, loader: WeightLoader) -> Forward | None:
        if not loader.rows(self.gate):
            return None
        gated, project = loader.gated_matrix(self.gate, self.up, self.activation), loader.projection(self.down)
        kernels = loader.kernels

        def forward(x: Tensor, batch: Batch) -> Tensor:
            return project(kernels.gated_linear(x, gated, batch.invariant), batch.invariant)

        return forward
