"""Gated DeltaNet, split by key heads. Each takes its value heads along, which the file keeps far apart."""

import math
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.delta_rule.check import check_delta_rule
from tandem.kernels.ops.delta_rule.interface import DeltaRuleParams, DeltaRuleState
from tandem.placement.schema.footprint import CacheFootprint, ShardAxis, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.models.architecture import Forward
from tandem.workers.weights.header import Header, TableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_FEWEST_UNITS = 8  # so that every rank of the widest tier has a share


@dataclass(frozen=True)
class GatedDeltaNet:
    norm: WeightSpec
    projections: tuple[WeightSpec, ...]  # stacked, they give the row that `DeltaRuleParams.width` describes
    convolution: TableSpec
    rates: WeightSpec
    biases: WeightSpec
    head_norm: WeightSpec
    output: WeightSpec
    axis: ShardAxis
    keys: int
    values: int
    size: int
    epsilon: float

    @classmethod
    def read(cls, header: Header, layer: int) -> "GatedDeltaNet":
        at, width = f"blk.{layer}.", header.count("embedding_length")
        keys, values, size, taps = _sizes(header)
        # Where they can, ranks take enough heads at a time to fill whole blocks of the output's columns.
        block = header.format(f"{at}ssm_out.weight").block
        together = block // math.gcd(block, size)
        together = 1 if keys % together or keys // together < _FEWEST_UNITS else together
        axis, share = ShardAxis(f"{at}key_heads", keys // together), values // keys

        # Value head h goes with key head h % keys, so every tensor is sections of one head for each key head.
        def by_rows(name: str, sections: int, head: int, columns: int = width) -> WeightSpec:
            cut = ShardSpec(axis, "rows", together * head, sections=sections)
            return header.parameter(f"{at}{name}.weight", sections * keys * head, columns, shard=cut)

        def stacked(merged: str, head: int, **parts: int) -> list[WeightSpec]:
            parts = {merged: sum(parts.values())} if header.has(f"{at}{merged}.weight") else parts
            return [by_rows(name, sections, head) for name, sections in parts.items()]

        by_value, by_output = (ShardSpec(axis, "columns", together * head, sections=share) for head in (1, size))
        return cls(
            norm=header.parameter(f"{at}attn_norm.weight", width),
            projections=(
                *stacked("attn_qkv_gate", size, attn_qkv=2 + share, attn_gate=share),
                *stacked("ssm_beta_alpha", 1, ssm_beta=share, ssm_alpha=share),
            ),
            convolution=TableSpec(**vars(by_rows("ssm_conv1d", 2 + share, size, taps))),
            rates=header.parameter(f"{at}ssm_a", values, shard=by_value),
            biases=header.parameter(f"{at}ssm_dt.bias", values, shard=by_value),
            head_norm=header.parameter(f"{at}ssm_norm.weight", size),
            output=header.parameter(f"{at}ssm_out.weight", width, values * size, shard=by_output),
            axis=axis,
            keys=keys,
            values=values,
            size=size,
            epsilon=header.number("attention.layer_norm_rms_epsilon"),
        )

    @property
    def weights(self) -> tuple[WeightSpec, ...]:
        return self.norm, *self.projections, self.convolution, self.rates, self.biases, self.head_norm, self.output

    def checks(self, limits: EngineConfig) -> tuple[Check, ...]:
        return (Check(check_delta_rule, (self.size,)),)

    def scratch_bytes(self, scratch: Scratch) -> int:
        projected = sum(each.shape[0] for each in self.projections)
        return scratch.matmul(projected, self.norm.shape[0]) + scratch.delta_rule(self.keys, self.values, self.size)

    def caches(self, limits: EngineConfig) -> tuple[CacheFootprint, ...]:
        shapes = DeltaRuleState.shapes(*_slots(limits), self.keys, self.values, self.size, self.convolution.shape[1])
        return (CacheFootprint(self.axis, 0, state_bytes=4 * sum(map(math.prod, shapes)) // self.axis.units),)

    def load(self, loader: WeightLoader) -> Forward | None:
        if not loader.columns(self.rates):
            return None
        kernels, rates = loader.kernels, loader.vector(self.rates)
        heads = DeltaRuleParams(
            num_k_heads=len(rates) * self.keys // self.values,
            num_v_heads=len(rates),
            head_dim=self.size,
            conv_weight=loader.table(self.convolution).T.contiguous(),
            decay_rates=rates,
            dt_bias=loader.vector(self.biases),
            norm=loader.vector(self.head_norm),
            epsilon=self.epsilon,
        )
        inputs, project = loader.matrix(*self.projections), loader.projection(self.output)
        state = DeltaRuleState.zeros(heads, *_slots(loader.engine_config))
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


def _slots(limits: EngineConfig) -> tuple[int, int]:
    """How many there are, and the most rows that one has in a decode step."""
    return limits.parallel, 1 + limits.draft_max
