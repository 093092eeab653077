"""The gated feed-forward branch, split by its inner width."""

from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.check import Check
from tandem.kernels.check_sandwich import check_activation
from tandem.kernels.interface import SILU, Activation, Batch
from tandem.kernels.scratch import Scratch
from tandem.placement.footprint import Axis, Cache, Cut
from tandem.placement.plan import Limits
from tandem.workers.models.architecture import Forward
from tandem.workers.models.header import Header, Parameter
from tandem.workers.models.loader import Loader

_SMALLEST_UNIT = 32


@dataclass(frozen=True)
class FeedForward:
    norm: Parameter
    gate: Parameter
    up: Parameter
    down: Parameter
    activation: Activation = SILU

    @classmethod
    def read(
        cls, header: Header, layer: int, norm: str = "ffn_norm", suffix: str = "", key: str = "feed_forward_length"
    ) -> "FeedForward":
        """`suffix` ends the matrices' names, and `key` gives the inner width."""
        at, width = f"blk.{layer}.ffn_", header.count("embedding_length")
        inner = header.count(key, layer=layer)
        unit = max(header.format(f"{at}down{suffix}.weight").block, _SMALLEST_UNIT)
        axis = Axis(f"{header.prefix}blk.{layer}.inner", -(-inner // unit))
        return cls(
            norm=header.parameter(f"blk.{layer}.{norm}.weight", width),
            gate=header.parameter(f"{at}gate{suffix}.weight", inner, width, cut=Cut(axis, "rows", unit)),
            up=header.parameter(f"{at}up{suffix}.weight", inner, width, cut=Cut(axis, "rows", unit)),
            down=header.parameter(f"{at}down{suffix}.weight", width, inner, cut=Cut(axis, "columns", unit)),
        )

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.norm, self.gate, self.up, self.down

    def checks(self, limits: Limits) -> tuple[Check, ...]:
        types = self.gate.format.name, self.up.format.name
        return () if self.activation == SILU else (Check(check_activation, (types, self.activation)),)

    def scratch_bytes(self, scratch: Scratch) -> int:
        return scratch.product(2 * self.gate.shape[0], self.gate.shape[1])

    def caches(self, limits: Limits) -> tuple[Cache, ...]:
        return ()

    def load(self, loader: Loader) -> Forward | None:
        if not loader.rows(self.gate):
            return None
        gated, project = loader.gated_matrix(self.gate, self.up, self.activation), loader.projection(self.down)
        kernels = loader.kernels

        def forward(x: Tensor, batch: Batch) -> Tensor:
            return project(kernels.gated_linear(x, gated, batch.invariant), batch.invariant)

        return forward
