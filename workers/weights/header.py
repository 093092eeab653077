"""Reads a family's settings and weight specs from a checkpoint, and refuses a file whose tensors do not match them."""

from dataclasses import dataclass
from typing import Any, NoReturn

from tandem.kernels.quant.formats import FORMATS, GGUF_FORMATS, Format
from tandem.placement.schema.footprint import ShardAxis, ShardSpec
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError, TensorInfo

_MAX_BLOCKS = 4096  # Families loop over the blocks before they look at any tensor.
_MAX_COUNT = 2**31 - 1  # The kernels count in 32 bits.


@dataclass(frozen=True)
class WeightSpec:
    """Names a tensor of the checkpoint and says how it is sharded."""

    name: str
    shape: tuple[int, ...]  # A vector is converted to float32 when it is loaded. A matrix stays quantised.
    format: Format
    shard: ShardSpec | None = None
    scale: str | None = None  # It names the scalar tensor that multiplies this one.
    column_order: str | None = None  # It names the tensor that says which input each stored column multiplies.

    @property
    def block(self) -> int:
        """A rank holds whole runs of this many columns. In activation order, any group may mix all ranks' inputs."""
        return self.shape[-1] if self.column_order else self.format.block


class TableSpec(WeightSpec):
    """A matrix that no matmul reads. Like a vector, it is converted to float32 when it is loaded."""


class HostTableSpec(WeightSpec):
    """A large lookup table. It stays in pinned host memory, at its file's size, and a GPU reads single rows."""


class Header:
    """Validates what a family asks of a checkpoint, and tracks which tensors it has asked for.

    `prefix` begins the weights' names, for a process that also loads another file with the same names.
    """

    def __init__(self, checkpoint: Checkpoint, prefix: str = "") -> None:
        self.checkpoint, self.prefix = checkpoint, prefix
        self._unused = set(checkpoint.tensors)

    @property
    def hidden_size(self) -> int:
        return self.count("embedding_length")

    @property
    def epsilon(self) -> float:
        return self.number("attention.layer_norm_rms_epsilon")

    def refuse(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.checkpoint.path}: {cause}")

    def setting(self, key: str, default: Any = None) -> Any:
        """Return the value of a key under the architecture's name. A key without a default is required."""
        key = f"{self.checkpoint.architecture}.{key}"
        value = self.checkpoint.metadata.get(key, default)
        if value is None:
            self.refuse(f"the key {key} is missing")
        return value

    def count(self, key: str, default: int | None = None, layer: int | None = None) -> int:
        """Return a positive integer setting. With `layer`, the file may list one value for each layer."""
        value = self.setting(key, default)
        if isinstance(value, list) and layer is not None and layer < len(value):
            value = value[layer]
        if not isinstance(value, int) or value < 1:
            self.refuse(f"{key} must be a positive whole number, not {value!r:.40}")
        if value > (_MAX_BLOCKS if key == "block_count" else _MAX_COUNT):
            self.refuse(f"{key} is {value:,}, which no model has")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Return a positive setting that float32 can hold."""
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
            supported = ", ".join(GGUF_FORMATS)
            self.refuse(f"{name} has type {kind}, which is not supported. Use a file made of {supported}.")
        return FORMATS[kind]

    def weight(self, name: str, *shape: int, shard: ShardSpec | None = None) -> WeightSpec:
        """Return the spec of a tensor that must have this shape, with its `.scale` tensor if there is one."""
        self._claim(name, shape)
        return WeightSpec(self.prefix + name, shape, self.format(name), shard, self._scale(name), self._order(name))

    def unscaled(self, name: str, *shape: int) -> WeightSpec:
        """Return the spec of a tensor whose `.scale` neighbour is a weight of its own."""
        self._claim(name, shape)
        return WeightSpec(self.prefix + name, shape, self.format(name))

    def optional(self, name: str, *shape: int, shard: ShardSpec | None = None) -> WeightSpec | None:
        return self.weight(name, *shape, shard=shard) if self.has(name) else None

    def vector(self, name: str, length: int) -> WeightSpec:
        """Return the spec of a vector that a file may also store as a matrix of one row."""
        self._claim(name, (1, length) if len(self.shape(name)) == 2 else (length,))
        return WeightSpec(self.prefix + name, (length,), self.format(name))

    def table(self, name: str, *shape: int, shard: ShardSpec | None = None) -> TableSpec:
        if (weight := self.weight(name, *shape, shard=shard)).column_order:
            self.refuse(f"{name} is in activation order, which is not supported for this matrix")
        return TableSpec(**vars(weight))

    def host_table(self, name: str, *shape: int, shard: ShardSpec | None = None) -> HostTableSpec:
        """Without a `shard`, every rank of the tier pins a copy."""
        return HostTableSpec(**vars(self.table(name, *shape, shard=shard)))

    def int_table(self, name: str, *shape: int) -> TableSpec:
        """Return the spec of an I32 table. It loads as the float32 table with the same bits."""
        self._claim(name, shape)
        if (kind := self.checkpoint.tensors[name].type) != "I32":
            self.refuse(f"{name} must have type I32, not {kind}")
        return TableSpec(self.prefix + name, shape, FORMATS["F32"])

    def stack(self, stem: str, axis: ShardAxis, rows: int, columns: int) -> tuple[WeightSpec, WeightSpec | None]:
        """Return the specs of one matrix per unit of the axis, as one tall matrix, and of their scales if any."""
        name = f"{stem}.weight"
        self._claim(name, (axis.units, rows, columns))
        self._unused.discard(f"{stem}.input_scale")
        shape, shard = (axis.units * rows, columns), ShardSpec(axis, "rows", rows)
        stack = WeightSpec(self.prefix + name, shape, self.format(name), shard, column_order=self._order(name))
        return stack, self.optional(f"{stem}.scale", axis.units, shard=ShardSpec(axis, "columns", 1))

    def ignore(self, *prefixes: str) -> None:
        """Accept the tensors whose names have these prefixes, without loading them."""
        self._unused -= {name for name in self._unused if name.startswith(prefixes)}

    def _claim(self, name: str, shape: tuple[int, ...]) -> None:
        if self.shape(name) != shape:
            self.refuse(f"{name} has shape {list(self.shape(name))}, but the model's settings call for {list(shape)}")
        self._unused.discard(name)

    def _scale(self, name: str) -> str | None:
        stem, form = name.removesuffix(".weight"), self.format(name)
        # The input scale is for engines that quantise activations to the weight's type.
        self._unused.discard(f"{stem}.input_scale")
        scale = f"{stem}.scale"
        if not self.has(scale):
            return None
        if not form.scaled:
            scaled = " and ".join(each.name for each in FORMATS.values() if each.scaled)
            self.refuse(f"{scale} cannot be applied to {form.name} weights, only to {scaled}")
        if self.shape(scale) != (1,) or self.format(scale).name != "F32":
            self.refuse(f"{scale} must be one F32 number, not {self.format(scale).name} {list(self.shape(scale))}")
        self._unused.discard(scale)
        return self.prefix + scale

    def _order(self, name: str) -> str | None:
        order = f"{name.removesuffix('.weight')}.column_order"
        if self.checkpoint.container != "safetensors" or not self.has(order):
            return None
        if name.endswith(("token_embd.weight", "down_exps.weight")):
            self.refuse(f"{name} is in activation order, which is not supported for this matrix")
        *stack, _, columns = self.shape(name)
        if self.checkpoint.tensors[order] != TensorInfo((*stack, columns), "I32"):
            self.refuse(f"{order} must give the order of the {columns} columns of {name}")
        self._unused.discard(order)
        return self.prefix + order

    def refuse_unused(self) -> None:
        """A tensor that nothing reads means an unknown variant, whose output would be silently wrong."""
        if self._unused:
            family = self.checkpoint.architecture
            self.refuse(f"the tensor {min(self._unused)} belongs to a variant of {family} that is not supported")
