"""Gated DeltaNet, a linear attention with a recurrent state.

It is sharded by key heads. A rank also takes the value heads of its key heads, which are not adjacent in the file.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.backends.scratch import Scratch
from tandem.kernels.batch import Batch
from tandem.kernels.ops.check import Check
from tandem.kernels.ops.delta_rule.check import check_delta_rule, check_long_spans, check_sigmoid_delta_rule
from tandem.kernels.ops.delta_rule.interface import DeltaRuleParams, DeltaRuleState
from tandem.placement.schema.footprint import CacheFootprint, ShardAxis, ShardSpec
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.device import KVCache
from tandem.workers.layers.base import LoadedSublayer, Module, RowParallelLinear, Sublayer
from tandem.workers.protocol.step import max_lookup_step_tokens
from tandem.workers.weights.header import Header, TableSpec, WeightSpec
from tandem.workers.weights.loader import WeightLoader

_MIN_SHARD_UNITS = 8  # With this many, every rank of the widest tier gets a shard.


@dataclass(frozen=True)
class GatedDeltaNet(Sublayer):
    norm: WeightSpec
    in_proj: tuple[WeightSpec, ...]  # Stacked, they give the row that `DeltaRuleParams.width` describes.
    conv: TableSpec
    decay_rates: WeightSpec
    dt_bias: WeightSpec
    head_norm: WeightSpec
    out_proj: WeightSpec
    axis: ShardAxis
    k_heads: int
    v_heads: int
    head_dim: int
    epsilon: float
    grouped_output: bool  # The columns of `out_proj` list each key head's value heads together.
    sigmoid_gate: bool = False  # The output's gate is a sigmoid, and not SiLU.

    @classmethod
    def read(cls, header: Header, layer: int) -> "GatedDeltaNet":
        at, hidden_size = f"blk.{layer}.", header.hidden_size
        k_heads, v_heads, head_dim, conv_kernel = _sizes(header)
        # These files' rows are reordered when they are opened. Reordering columns could cut quantisation blocks.
        grouped_output = header.checkpoint.container == "safetensors" or header.checkpoint.architecture == "qwen3next"
        ratio = v_heads // k_heads
        # If there are enough heads, a shard unit is as many as fill whole quantisation blocks of `out_proj`.
        block = header.format(f"{at}ssm_out.weight").block
        unit = block // math.gcd(block, head_dim * (ratio if grouped_output else 1))
        unit = 1 if k_heads % unit or k_heads // unit < _MIN_SHARD_UNITS else unit
        axis = ShardAxis(f"{at}key_heads", k_heads // unit)

        # Value head h belongs to key head h % k_heads, so every tensor is made of sections of `k_heads` heads.
        def by_rows(name: str, sections: int, head_rows: int, columns: int = hidden_size) -> WeightSpec:
            shard = ShardSpec(axis, "rows", unit * head_rows, sections=sections)
            return header.weight(f"{at}{name}.weight", sections * k_heads * head_rows, columns, shard=shard)

        def stacked(merged: str, head_rows: int, **parts: int) -> list[WeightSpec]:
            parts = {merged: sum(parts.values())} if header.has(f"{at}{merged}.weight") else parts
            return [by_rows(name, sections, head_rows) for name, sections in parts.items()]

        by_v_head, by_columns = (ShardSpec(axis, "columns", unit * size, sections=ratio) for size in (1, head_dim))
        if grouped_output:
            by_columns = ShardSpec(axis, "columns", unit * ratio * head_dim)
        return cls(
            norm=header.weight(f"{at}attn_norm.weight", hidden_size),
            in_proj=(
                *stacked("attn_qkv_gate", head_dim, attn_qkv=2 + ratio, attn_gate=ratio),
                *stacked("ssm_beta_alpha", 1, ssm_beta=ratio, ssm_alpha=ratio),
            ),
            conv=TableSpec(**vars(by_rows("ssm_conv1d", 2 + ratio, head_dim, conv_kernel))),
            decay_rates=header.weight(f"{at}ssm_a", v_heads, shard=by_v_head),
            dt_bias=header.weight(f"{at}ssm_dt.bias", v_heads, shard=by_v_head),
            head_norm=header.weight(f"{at}ssm_norm.weight", head_dim),
            out_proj=header.weight(f"{at}ssm_out.weight", hidden_size, v_heads * head_dim, shard=by_columns),
            axis=axis,
            k_heads=k_heads,
            v_heads=v_heads,
            head_dim=head_dim,
            epsilon=header.epsilon,
            grouped_output=grouped_output,
        )

    def checks(self, config: EngineConfig) -> tuple[Check, ...]:
        check = Check(check_sigmoid_delta_rule if self.sigmoid_gate else check_delta_rule, (self.head_dim,))
        return (check, Check(check_long_spans, (self.head_dim,))) if max_lookup_step_tokens(config) else (check,)

    def scratch_bytes(self, scratch: Scratch) -> int:
        projected = scratch.matmul(sum(each.shape[0] for each in self.in_proj), self.out_proj.shape[0])
        return projected + scratch.delta_rule(self.k_heads, self.v_heads, self.head_dim)

    def caches(self, config: EngineConfig) -> tuple[CacheFootprint, ...]:
        saved = max_lookup_step_tokens(config), sum(each.shape[0] for each in self.in_proj)
        shapes = [*self.state_shapes(config, self.k_heads, self.v_heads), saved]
        return (CacheFootprint(self.axis, 0, state_bytes=4 * sum(map(math.prod, shapes)) // self.axis.units),)

    def state_shapes(self, config: EngineConfig, k_heads: int, v_heads: int) -> list[tuple[int, ...]]:
        slots, max_span = config.parallel, 1 + config.draft_max
        return DeltaRuleState.shapes(slots, max_span, k_heads, v_heads, self.head_dim, self.conv.shape[1])

    def load(self, loader: WeightLoader, kv_cache: KVCache) -> LoadedSublayer:
        module = LoadedGatedDeltaNet(self, loader, kv_cache) if loader.columns(self.decay_rates) else None
        return LoadedSublayer(loader.vector(self.norm), (module,))


class LoadedGatedDeltaNet(Module):
    def __init__(self, spec: GatedDeltaNet, loader: WeightLoader, kv_cache: KVCache) -> None:
        self.kernels, decay_rates = loader.kernels, loader.vector(spec.decay_rates)
        k_heads, v_heads = len(decay_rates) * spec.k_heads // spec.v_heads, len(decay_rates)
        self.params = DeltaRuleParams(
            num_k_heads=k_heads,
            num_v_heads=v_heads,
            head_dim=spec.head_dim,
            conv_weight=loader.table(spec.conv).T.contiguous(),
            decay_rates=decay_rates,
            dt_bias=loader.vector(spec.dt_bias),
            norm=loader.vector(spec.head_norm),
            epsilon=spec.epsilon,
            grouped_output=spec.grouped_output,
            sigmoid_gate=spec.sigmoid_gate,
        )
        self.in_proj, self.out_proj = loader.matrix(*spec.in_proj), RowParallelLinear(spec.out_proj, loader)
        matrices, committed, *rings = map(kv_cache.add_state, spec.state_shapes(kv_cache.config, k_heads, v_heads))
        self.state = DeltaRuleState(matrices, committed.view(torch.int32), *rings)
        # This holds the projected inputs of the latest step with a long span, whichever slots it had.
        self.saved = decay_rates.new_zeros(max_lookup_step_tokens(kv_cache.config), self.params.width)
        if len(self.saved):
            kv_cache.replays.append(self._replay)

    def _replay(self, batch: Batch) -> None:
        self.kernels.delta_rule(self.saved, self.params, self.state, batch, accepted=True)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.out_proj(self._attend(x, batch), batch.invariant)

    def in_blocks(self, x: Tensor, batch: Batch, tokens: int) -> Iterator[Tensor]:
        return self.out_proj.in_blocks(self._attend(x, batch), tokens)

    def _attend(self, x: Tensor, batch: Batch) -> Tensor:
        projected = self.kernels.linear(x, self.in_proj, batch.invariant)
        if batch.invariant and batch.longest > self.state.longest:
            self.saved[: len(projected)] = projected
        return self.kernels.delta_rule(projected, self.params, self.state, batch)


def _sizes(header: Header) -> tuple[int, int, int, int]:
    names = "group_count", "time_step_rank", "state_size", "conv_kernel", "inner_size"
    k_heads, v_heads, head_dim, conv_kernel, inner_size = (header.count(f"ssm.{name}") for name in names)
    if v_heads % k_heads:
        header.refuse(f"{v_heads} linear value heads cannot share {k_heads} key heads")
    if head_dim % 32 or head_dim > 256 or inner_size != v_heads * head_dim:
        header.refuse(
            "linear keys and values must have one head size, a multiple of 32 up to 256; "
            f"theirs are {head_dim} and {inner_size / v_heads:g}"
        )
    if conv_kernel < 2:
        header.refuse(f"ssm.conv_kernel must be at least 2, not {conv_kernel}")
    return k_heads, v_heads, head_dim, conv_kernel
