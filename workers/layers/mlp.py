"""The gated MLP (SwiGLU or GeGLU), sharded by its intermediate size."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.activation.interface import SILU, Activation
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.matmul.check import check_gated_matmul
from tandem.placement.schema.footprint import ShardAxis, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Module, RowParallelLinear, Sublayer
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_MIN_SHARD_UNIT = 32


@dataclass(frozen=True)
class MLP(Sublayer):
    norm: WeightSpec
    gate_proj: WeightSpec
    up_proj: WeightSpec
    down_proj: WeightSpec
    activation: Activation = SILU

    @classmethod
    def read(
        cls, header: Header, layer: int, norm: str = "ffn_norm", suffix: str = "", key: str = "feed_forward_length"
    ) -> "MLP":
        """`suffix` ends the names of the matrices, and the GGUF key `key` gives the intermediate size."""
        at, hidden_size, intermediate = f"blk.{layer}.ffn_", header.hidden_size, header.count(key, layer=layer)
        unit = max(header.format(f"{at}down{suffix}.weight").block, _MIN_SHARD_UNIT)
        axis = ShardAxis(f"{header.prefix}blk.{layer}.inner", -(-intermediate // unit))
        by_rows, by_columns = ShardSpec(axis, "rows", unit), ShardSpec(axis, "columns", unit)
        return cls(
            norm=header.weight(f"blk.{layer}.{norm}.weight", hidden_size),
            gate_proj=header.weight(f"{at}gate{suffix}.weight", intermediate, hidden_size, shard=by_rows),
            up_proj=header.weight(f"{at}up{suffix}.weight", intermediate, hidden_size, shard=by_rows),
            down_proj=header.weight(f"{at}down{suffix}.weight", hidden_size, intermediate, shard=by_columns),
        )

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        types = self.gate_proj.format.name, self.up_proj.format.name
        return () if self.activation == SILU else (Check(check_gated_matmul, (types, self.activation)),)

    def scratch_bytes(self, scratch: Scratch) -> int:
        return scratch.matmul(2 * self.gate_proj.shape[0], self.gate_proj.shape[1])

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        module = LoadedMLP(self, loader) if loader.rows(self.gate_proj) else None
        return LoadedSublayer(loader.vector(self.norm), (module,))


class LoadedMLP(Module):
    def __init__(self, spec: MLP, loader: WeightLoader) -> None:
        self.kernels = loader.kernels
        self.gate_up_proj = loader.gated_matrix(spec.gate_proj, spec.up_proj, spec.activation)
        self.down_proj = RowParallelLinear(spec.down_proj, loader)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down_proj(self.kernels.gated_linear(x, self.gate_up_proj, batch.invariant), batch.invariant)

    def in_blocks(self, x: Tensor, batch: Batch, tokens: int) -> Iterator[Tensor]:
        return self.down_proj.in_blocks(self.kernels.gated_linear(x, self.gate_up_proj, False), tokens)
