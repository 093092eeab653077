"""Reads a family's settings and parameters from a checkpoint, and refuses what does not agree with them."""

from dataclasses import dataclass
from typing import Any, NoReturn

from tandem.kernels.quant.formats import FORMATS, Format
from tandem.placement.schema.footprint import ShardAxis, ShardSpec
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError

_MOST_BLOCKS = 4096  # Families loop over them before they look at a tensor.
_MOST_COUNT = 2**31 - 1  # The kernels count in 32 bits.


@dataclass(frozen=True)
class WeightSpec:
    name: str
    shape: tuple[int, ...]  # a vector is widened to float32 at load; a matrix keeps its format
    format: Format
    shard: ShardSpec | None = None
    scale: str | None = None  # the tensor whose one number multiplies this one


class TableSpec(WeightSpec):
    """A matrix that no product reads. Like a vector, it is widened to float32 at load."""


class Header:
    """`prefix` begins the names of its parameters, where one process loads them beside another file's."""

    def __init__(self, checkpoint: Checkpoint, prefix: str = "") -> None:
        self.checkpoint, self.prefix = checkpoint, prefix
        self._unclaimed = set(checkpoint.tensors)

    def refuse(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.checkpoint.path}: {cause}")

    def setting(self, key: str, default: Any = None) -> Any:
        """A key under the architecture's name. Without a default it must be there."""
        key = f"{self.checkpoint.architecture}.{key}"
        value = self.checkpoint.metadata.get(key, default)
        if value is None:
            self.refuse(f"the key {key} is missing")
        return value

    def count(self, key: str, default: int | None = None, layer: int | None = None) -> int:
        value = self.setting(key, default)
        if isinstance(value, list) and layer is not None and layer < len(value):
            value = value[layer]
        if not isinstance(value, int) or value < 1:
            self.refuse(f"{key} must be a positive whole number, not {value!r:.40}")
        if value > (_MOST_BLOCKS if key == "block_count" else _MOST_COUNT):
            self.refuse(f"{key} is {value:,}, which no model has")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """One that float32 can hold."""
        value = self.setting(key, default)
        if not isinstance(value, int | float) or not 1e-38 < value < 3e38:
            self.refuse(f"{key} must be a positive number that fits float32, not {value!r:.40}")
        return float(value)

    def has(self, name: str) -> bool:
        return name in self.checkpoint.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.has(name):
            self.refuse(f"the tensor {name} is missing")
        if not (shape := self.checkpoint.tensors[name].shape):
            self.refuse(f"the tensor {name} has no dimensions")
        return shape

    def format(self, name: str) -> Format:
        self.shape(name)
        kind = self.checkpoint.tensors[name].type
        if kind not in FORMATS:
            self.refuse(f"{name} has type {kind}, which is not supported. Use a file made of {', '.join(FORMATS)}.")
        return FORMATS[kind]

    def parameter(self, name: str, *shape: int, shard: ShardSpec | None = None) -> WeightSpec:
        self._claim(name, shape)
        return WeightSpec(self.prefix + name, shape, self.format(name), shard, self._scale(name))

    def unscaled(self, name: str, *shape: int) -> WeightSpec:
        """One whose neighbour named `.scale` is no factor of it."""
        self._claim(name, shape)
        return WeightSpec(self.prefix + name, shape, self.format(name))

    def optional(self, name: str, *shape: int, shard: ShardSpec | None = None) -> WeightSpec | None:
        return self.parameter(name, *shape, shard=shard) if self.has(name) else None

    def vector(self, name: str, length: int) -> WeightSpec:
        """One that a file may also store as a matrix of one row."""
        self._claim(name, (1, length) if len(self.shape(name)) == 2 else (length,))
        return WeightSpec(self.prefix + name, (length,), self.format(name))

    def table(self, name: str, *shape: int) -> TableSpec:
        return TableSpec(**vars(self.parameter(name, *shape)))

    def integers(self, name: str, *shape: int) -> TableSpec:
        """An I32 table. It loads as the float32 table that has its bits."""
        self._claim(name, shape)
        if (kind := self.checkpoint.tensors[name].type) != "I32":
            self.refuse(f"{name} must have type I32, not {kind}")
        return TableSpec(self.prefix + name, shape, FORMATS["F32"])

    def stack(self, stem: str, axis: ShardAxis, rows: int, columns: int) -> tuple[WeightSpec, WeightSpec | None]:
        """A matrix for each unit of the axis, taken as one tall matrix; and each one's factor, if the file has them."""
        name = f"{stem}.weight"
        self._claim(name, (axis.units, rows, columns))
        self._unclaimed.discard(f"{stem}.input_scale")
        stack = WeightSpec(
            self.prefix + name, (axis.units * rows, columns), self.format(name), ShardSpec(axis, "rows", rows)
        )
        return stack, self.optional(f"{stem}.scale", axis.units, shard=ShardSpec(axis, "columns", 1))

    def set_aside(self, *prefixes: str) -> None:
        """The tensors whose names begin so are accounted for, though they are no parameters."""
        self._unclaimed -= {name for name in self._unclaimed if name.startswith(prefixes)}

    def _claim(self, name: str, shape: tuple[int, ...]) -> None:
        if self.shape(name) != shape:
            self.refuse(f"{name} has shape {list(self.shape(name))}, but the model's settings call for {list(shape)}")
        self._unclaimed.discard(name)

    def _scale(self, name: str) -> str | None:
        stem, form = name.removesuffix(".weight"), self.format(name)
        # This one is for engines that round activations to the weight's type.
        self._unclaimed.discard(f"{stem}.input_scale")
        scale = f"{stem}.scale"
        if not self.has(scale):
            return None
        if not form.scaled:
            scaled = " and ".join(each.name for each in FORMATS.values() if each.scaled)
            self.refuse(f"{scale} cannot be applied to {form.name} weights, only to {scaled}")
        if self.shape(scale) != (1,) or self.format(scale).name != "F32":
            self.refuse(f"{scale} must be one F32 number, not {self.format(scale).name} {list(self.shape(scale))}")
        self._unclaimed.discard(scale)
        return self.prefix + scale

    def refuse_unclaimed(self) -> None:
        """A tensor that nothing reads means a variant whose output would be silently wrong."""
        if self._unclaimed:
            family = self.checkpoint.architecture
            self.refuse(f"the tensor {min(self._unclaimed)} belongs to a variant of {family} that is not supported")
