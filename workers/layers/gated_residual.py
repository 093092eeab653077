"""Qwen3.8-Flash-Next's residual of several streams, and the gated connections that join its sublayers to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.gated_residual.check import check_gated_residual
from tandem.kernels.ops.gated_residual.interface import MAX_GATE_RANK, GatedConnectionWeights
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Wrapper
from tandem.workers.layers.residual import HyperConnectionResidual
from tandem.workers.weights.header import Header, WeightSpec
from tandem.workers.weights.loader import WeightLoader


class GatedResidual(HyperConnectionResidual):
    """A sublayer without a connection reads the streams themselves, and its output is as wide as they are."""

    def next_input(self, sublayer: LoadedSublayer, outputs: Sequence[Tensor], x: Tensor | None = None) -> Tensor:
        if not isinstance(connection := sublayer.hyper_connection, GatedConnectionWeights):
            return self.finish(outputs)
        x, self._mixing = read_streams(self._kernels, self._add(outputs, sublayer.norm), connection, self._invariant)
        return x

    def finish(self, outputs: Sequence[Tensor]) -> Tensor:
        return self._add(outputs, None)

    def _add(self, outputs: Sequence[Tensor], norm: Tensor | None) -> Tensor:
        output, projected, self._mixing = outputs[0] if outputs else None, self._mixing, None
        if output is not None and projected is None:
            self._stream.add_(output)
            output = None
        return self._kernels.add_and_norm_streams(self._stream, output, projected, norm, self._epsilon)


def read_streams(
    kernels: Kernels[Any], normed: Tensor, connection: GatedConnectionWeights, invariant: bool
) -> tuple[Tensor, Tensor]:
    """Return a sublayer's input, and the projection that says how its output joins the streams."""
    projected = kernels.linear(normed, connection.down, invariant)
    return kernels.mix_streams(normed, projected, connection.up, connection.rank), projected


@dataclass(frozen=True)
class GatedConnection:
    """Describes the matrices of one `GatedConnectionWeights`. Its norm is that of the sublayer or the LM head."""

    down: tuple[WeightSpec, ...]
    up: WeightSpec

    @classmethod
    def read(cls, header: Header, stem: str, writes: bool = True) -> "GatedConnection":
        """`writes` is false for the connection of the LM head, which only reads the streams."""
        count, rank = header.count("hyper_connection.count"), header.count("hyper_connection.low_rank")
        if count != NUM_STREAMS:
            header.refuse(f"hyper_connection.count is {count}, and only {NUM_STREAMS} is supported")
        if rank % 8 or rank > MAX_GATE_RANK or header.hidden_size % 16:
            header.refuse(
                f"hyper_connection.low_rank must be a multiple of 8 up to {MAX_GATE_RANK}, and the hidden size a "
                f"multiple of 16; they are {rank} and {header.hidden_size}"
            )
        parts, width = {"down": rank} | ({"inject": count} if writes else {}), count * header.hidden_size
        if writes and header.has(f"{stem}_down_inject.weight"):
            parts = {"down_inject": rank + count}
        if (up := header.weight(f"{stem}_up.weight", width, rank)).column_order:
            header.refuse(f"{up.name} is in activation order, which is not supported for this matrix")
        return cls(tuple(header.weight(f"{stem}_{name}.weight", rows, width) for name, rows in parts.items()), up)

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return *self.down, self.up

    @property
    def checks(self) -> tuple[Check, ...]:
        width, rank = self.up.shape
        return (Check(check_gated_residual, (width // NUM_STREAMS, rank, self.up.format.name)),)

    def load(self, loader: WeightLoader) -> GatedConnectionWeights:
        return GatedConnectionWeights(loader.matrix(*self.down), loader.matrix(self.up), self.up.shape[1])


@dataclass(frozen=True)
class GatedConnected(Wrapper):
    """A sublayer that reads and writes the streams through a gated connection. Its norm is as wide as the streams."""

    connection: GatedConnection

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return *self.inner.weights, *self.connection.weights

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        return *self.inner.checks(config), *self.connection.checks

    def scratch_bytes(self, scratch: Scratch) -> int:
        """The streams and two projections live throughout. The normed streams do not outlive the connection.

        Only the CPU keeps the gates, in several copies.
        """
        width, rank = self.connection.up.shape
        reading = scratch.tokens * width * (2 if scratch.kind == "cuda" else 4 * 5) + scratch.matmul(rank + 4, width)
        return 4 * scratch.tokens * (width + 2 * (rank + NUM_STREAMS)) + max(reading, self.inner.scratch_bytes(scratch))

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        inner = self.inner.load(loader, kv_cache)
        return replace(inner, norm=inner.norm.view(NUM_STREAMS, -1), hyper_connection=self.connection.load(loader))
