"""The most memory that the operations take beside their inputs."""

from dataclasses import dataclass

from tandem.kernels.formats import DeviceKind

ATTENTION_SPLITS = 32


@dataclass(frozen=True)
class Scratch:
    """For a batch of so many rows."""

    kind: DeviceKind
    rows: int
    invariant: bool

    def product(self, outputs: int, inputs: int) -> int:
        """The result and what is made from it; in a GPU's prefill, also the weight in half precision."""
        expanded = self.kind == "cuda" and not self.invariant
        return 6 * self.rows * outputs + expanded * 2 * outputs * inputs

    def delta_rule(self, keys: int, values: int, size: int) -> int:
        """The outputs before their norm; in prefill, also the convolved rows."""
        return 4 * self.rows * (values * size + (not self.invariant) * ((2 * keys + values) * size + 4 * values))

    def attention(self, heads: int, size: int) -> int:
        splits = ATTENTION_SPLITS if self.kind == "cuda" and self.invariant else 1
        return 4 * self.rows * heads * splits * (size + 4)
