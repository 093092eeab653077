"""Calls `csrc/delta_rule.h`."""

from ctypes import byref

import torch
from torch import Tensor, float32, int32

from tandem.kernels.batch import Batch
from tandem.kernels.ops.delta_rule.interface import DeltaRuleOps, DeltaRuleParams, DeltaRuleState
from tandem.kernels.runtime.cpu_library import CpuLibrary, address_of, c_batch, c_struct

CDeltaRuleParams = c_struct(p="convolution rates biases norm", i="keys values size taps grouped sigmoid", d="epsilon")
CDeltaRuleState = c_struct(p="matrices committed inputs keys updates decays", i="slots longest input_ring record_ring")


class CpuDeltaRule(DeltaRuleOps, CpuLibrary):
    signatures = "delta_rule pppppbp>b"

    def delta_rule(
        self, projected: Tensor, heads: DeltaRuleParams, state: DeltaRuleState, batch: Batch, accepted: bool = False
    ) -> Tensor:
        tokens, slots, sizes = len(projected), len(state.matrices), heads.sizes
        if heads.head_dim % 32 or heads.num_v_heads % heads.num_k_heads:
            raise ValueError("The delta rule cannot run {} key heads and {} value heads of size {}.".format(*sizes))
        taps = address_of(heads.conv_weight, float32, len(heads.conv_weight), heads.channels)
        per_head = (address_of(each, float32, heads.num_v_heads) for each in (heads.decay_rates, heads.dt_bias))
        norm = address_of(heads.norm, float32, heads.head_dim)
        options = heads.grouped_output, heads.sigmoid_gate, heads.epsilon
        params = byref(CDeltaRuleParams(taps, *per_head, norm, *sizes, *options))
        fields = zip(vars(state).values(), DeltaRuleState.shapes(slots, state.longest, *sizes), strict=True)
        addresses = [address_of(each, int32 if each is state.committed else float32, *shape) for each, shape in fields]
        held = CDeltaRuleState(*addresses, slots, state.longest, state.inputs.shape[1], state.keys.shape[1])
        out = torch.zeros(tokens, heads.num_v_heads * heads.head_dim, dtype=float32)
        inputs, spans = address_of(projected, float32, tokens, heads.width), c_batch(batch, tokens)
        if not self._library.delta_rule(
            self._pool, inputs, params, byref(held), spans, batch.invariant and not accepted, out.data_ptr()
        ):
            raise IndexError("A span is outside the batch or the state, or does not follow its slot's last span.")
        return out
