"""Gated DeltaNet, split by key heads. Each takes its value heads along, which the file keeps far apart."""

import math
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.check import Check, check_delta_rule
from tandem.kernels.interface import Batch, DeltaHeads, DeltaState
from tandem.kernels.scratch import Scratch
from tandem.placement.footprint import Axis, Cache, Cut
from tandem.placement.plan import Limits
from tandem.workers.models.architecture import Forward
from tandem.workers.models.header import Header, Parameter, Table
from tandem.workers.models.loader import Loader

_FEWEST_UNITS = 8  # so that every rank of the widest tier has a share


@dataclass(frozen=True)
class DeltaNet:
    norm: Parameter
    projections: tuple[Parameter, ...]  # stacked, they give the row that `DeltaHeads.width` describes
    convolution: Table
    rates: Parameter
    biases: Parameter
    head_norm: Parameter
    output: Parameter
    axis: Axis
    keys: int
    values: int
    size: int
    epsilon: float

    @classmethod
    def read(cls, header: Header, layer: int) -> "DeltaNet":
        at, width = f"blk.{layer}.", header.count("embedding_length")
        keys, values, size, taps = _sizes(header)
        # Where they can, ranks take enough heads at a time to fill whole blocks of the output's columns.
        block = header.format(f"{at}ssm_out.weight").block
        together = block // math.gcd(block, size)
        together = 1 if keys % together or keys // together < _FEWEST_UNITS else together
        axis, share = Axis(f"{at}key_heads", keys // together), values // keys

        # Value head h goes with key head h % keys, so every tensor is sections of one head for each key head.
        def by_rows(name: str, sections: int, head: int, columns: int = width) -> Parameter:
            cut = Cut(axis, "rows", together * head, sections=sections)
            return header.parameter(f"{at}{name}.weight", sections * keys * head, columns, cut=cut)

        def stacked(merged: str, head: int, **parts: int) -> list[Parameter]:
            parts = {merged: sum(parts.values())} if header.has(f"{at}{merged}.weight") else parts
            return [by_rows(name, sections, head) for name, sections in parts.items()]

        by_value, by_output = (Cut(axis, "columns", together * head, sections=share) for head in (1, size))
        return cls(
            norm=header.parameter(f"{at}attn_norm.weight", width),
            projections=(
                *stacked("attn_qkv_gate", size, attn_qkv=2 + share, attn_gate=share),
                *stacked("ssm_beta_alpha", 1, ssm_beta=share, ssm_alpha=share),
            ),
            convolution=Table(**vars(by_rows("ssm_conv1d", 2 + share, size, taps))),
            rates=header.parameter(f"{at}ssm_a", values, cut=by_value),
            biases=header.parameter(f"{at}ssm_dt.bias", values, cut=by_value),
            head_norm=header.parameter(f"{at}ssm_norm.weight", size),
            output=header.parameter(f"{at}ssm_out.weight", width, values * size, cut=by_output),
            axis=axis,
            keys=keys,
            values=values,
            size=size,
            epsilon=header.number("attention.layer_norm_rms_epsilon"),
        )

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.norm, *self.projections, self.convolution, self.rates, self.biases, self.head_norm, self.output

    def checks(self, limits: Limits) -> tuple[Check, ...]:
        return (Check(check_delta_rule, (self.size,)),)

    def scratch_bytes(self, scratch: Scratch) -> int:
        projected = sum(each.shape[0] for each in self.projections)
        return scratch.product(projected, self.norm.shape[0]) + scratch.delta_rule(self.keys, self.values, self.size)

    def caches(self, limits: Limits) -> tuple[Cache, ...]:
        shapes = DeltaState.shapes(*_slots(limits), self.keys, self.values, self.size, self.convolution.shape[1])
        return (Cache(self.axis, 0, state_bytes=4 * sum(map(math.prod, shapes)) // self.axis.units),)

    def load(self, loader: Loader) -> Forward | None:
        if not loader.columns(self.rates):
            return None
        kernels, rates = loader.kernels, loader.vector(self.rates)
        heads = DeltaHeads(
            keys=len(rates) * self.keys // self.values,
            values=len(rates),
            size=self.size,
            convolution=loader.table(self.convolution).T.contiguous(),
            rates=rates,
            biases=loader.vector(self.biases),
            norm=loader.vector(self.head_norm),
            epsilon=self.epsilon,
        )
        inputs, project = loader.matrix(*self.projections), loader.projection(self.output)
        state = DeltaState.zeros(heads, *_slots(loader.limits))
        loader.slot_states += vars(state).values()

        def forward(x: Tensor, batch: Batch) -> Tensor:
            projected = kernels.linear(x, inputs, batch.invariant)
            return project(kernels.delta_rule(projected, heads, state, batch), batch.invariant)

        return forward


def _sizes(header: Header) -> tuple[int, int, int, int]:
    names = "group_count", "time_step_rank", "state_size", "conv_kernel", "inner_size"
    keys, values, size, taps, inner = (header.count(f"ssm.{name}") for name in names)
    if values % keys:
        header.refuse(f"{values} linear value heads cannot share {keys} key heads")
    if size % 32 or size > 256 or inner != values * size:
        header.refuse(
            "linear keys and values must have one head size, a multiple of 32 up to 256; "
            f"theirs are {size} and {inner / values:g}"
        )
    if taps < 2:
        header.refuse(f"ssm.conv_kernel must be at least 2, not {taps}")
    return keys, values, size, taps


def _slots(limits: Limits) -> tuple[int, int]:
    """How many there are, and the most rows that one has in a decode step."""
    return limits.parallel, 1 + limits.draft_max
