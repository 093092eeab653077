"""Compares a backend's gated delta rule with the reference."""

import torch
from torch import Tensor

from tandem.kernels.batch import Batch, to_device
from tandem.kernels.ops.check import make_batch, require_close, require_invariant
from tandem.kernels.ops.delta_rule.interface import DeltaRuleOps, DeltaRuleParams, DeltaRuleState
from tandem.kernels.ops.delta_rule.reference import ReferenceDeltaRule

_REFERENCE = ReferenceDeltaRule()


def check_delta_rule(
    kernels: DeltaRuleOps,
    size: int = 128,
    keys: int = 2,
    values: int = 4,
    longest: int = 4,
    prompt: int = 34,
    grouped_output: bool = False,
    sigmoid_gate: bool = False,
) -> None:
    """Run two slots through prefill, drafts that are partly, wholly or not accepted, and a new sequence."""
    channels = (2 * keys + values) * size
    rates, biases = -torch.empty(values).uniform_(-3, 1).exp(), torch.randn(values)
    taps, norm = torch.randn(4, channels) / 2, torch.randn(size)
    heads = DeltaRuleParams(keys, values, size, taps, rates, biases, norm, 1e-6, grouped_output, sigmoid_gate)
    our_heads, no_pages = to_device(heads, kernels.device), torch.zeros(2, 0, dtype=torch.int32)
    state, our_state, plain_state = (DeltaRuleState.zeros(each, 2, longest) for each in (heads, our_heads, our_heads))

    def ours(projected: Tensor, batch: Batch, state: DeltaRuleState) -> Tensor:
        return kernels.delta_rule(projected.to(kernels.device), our_heads, state, to_device(batch, kernels.device))

    some = (longest + 1) // 2
    steps = [
        (False, [(1, 0, prompt), (0, 0, 1)]),
        (False, [(0, 1, 1), (1, prompt, 2)]),
        (True, [(1, prompt + 2, longest), (0, 2, longest)]),
        (True, [(0, 2 + some, some), (1, prompt + 2 + longest, longest)]),
        (False, [(0, 0, 2), (1, prompt + 2 + longest + some, 1)]),
        (True, [(0, 2, longest)]),
        (True, [(0, 3, 1)]),
    ]
    for invariant, spans in steps:
        batch = make_batch(spans, no_pages, invariant)
        projected = torch.randn(len(batch.slots), heads.width)
        if invariant:  # Decoding token by token from the same state must give the same bits.
            for copy, original in zip(vars(plain_state).values(), vars(our_state).values(), strict=True):
                copy.copy_(original)
            slot, start, count = spans[0]
            for row in range(count):
                alone = ours(projected[[row, row]], make_batch([(slot, start + row, 1)], no_pages, True), plain_state)
        out = ours(projected, batch, our_state)
        require_close("the delta rule", out[:-1], _REFERENCE.delta_rule(projected, heads, state, batch)[:-1])
        require_close("the recurrent state", our_state.matrices, state.matrices)
        if invariant:
            require_invariant("the delta rule", alone[0], out[count - 1])


def check_sigmoid_delta_rule(kernels: DeltaRuleOps, size: int = 128) -> None:
    check_delta_rule(kernels, size, sigmoid_gate=True)
