"""The CPU's sampling, compared with the reference."""

import pytest
import torch

from support.kernels.cpu_kernels import each_target
from tandem.kernels.backends.cpu import CpuKernels
from tandem.kernels.ops.sampling.interface import SamplerState
from tandem.kernels.ops.sampling.reference import ReferenceSampling

ROWS = 60


def state_of(
    size, temperature=1.0, top_p=1.0, min_p=0.0, presence=0.0, frequency=0.0, repetition=1.0, top_k=0, windows=(0, 0),
    temperature_last=0,
):  # fmt: skip
    return SamplerState(
        torch.tensor([[0, 1, 0, 0, 0, 1], [temperature, top_p, min_p, presence, frequency, repetition]]).float(),
        torch.tensor([[0] * 7, [top_k, 10, -123456789, 987654321, *windows, temperature_last]], dtype=torch.int32),
        torch.randint(min(size, 20), (2, ROWS), dtype=torch.int32),
    )


@each_target
@pytest.mark.parametrize("size", [7, 1003])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"temperature": 1e-30},
        {"temperature": 0, "repetition": 1.5},
        {"temperature": 2, "top_k": 5},
        {"top_k": 5000},
        {"top_p": 0.0},
        {"top_p": 0.6},
        {"temperature": 3, "top_p": 0.95},
        {"temperature": 2, "top_k": 40, "top_p": 0.7},
        {"min_p": 0.2},
        {"presence": 1.5},
        {"temperature": 0, "repetition": 1.5, "frequency": 0.5, "windows": (5, 0)},
        {"temperature": 0, "repetition": 1.5, "frequency": 0.5, "windows": (20, 7)},
        {"temperature": 3, "top_p": 0.7, "min_p": 0.1, "temperature_last": 1},
        {"frequency": -0.7, "repetition": 0.8},
    ],
    ids=str,
)
def test_draws_the_tokens_that_the_reference_draws(target, size, settings):
    torch.manual_seed(0)
    logits = (torch.randn(ROWS, size) * 16).round() / 8  # Coarse values give ties.
    logits[:, :20] += 3
    logits[:, 3] = -torch.inf
    slots, positions = (torch.arange(ROWS) % 8 > 0).int(), torch.arange(-1, ROWS - 1, dtype=torch.int32)
    state, original = state_of(size, **settings), logits.clone()
    drawn = CpuKernels(2, target).sample(logits, slots, positions, state)
    assert drawn.tolist() == ReferenceSampling().sample(logits, slots, positions, state).tolist()
    assert torch.equal(logits, original)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_p": 0.5}, {"top_k": 3}], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_logits_still_give_a_token(settings, value):
    logits, ones = torch.zeros(2, 50), torch.ones(2, dtype=torch.int32)
    logits[0], logits[1, ::3] = value, value
    assert all(0 <= token < 50 for token in CpuKernels(1).sample(logits, ones, ones, state_of(50, **settings)))


def test_a_slot_outside_the_state_is_refused():
    twos = torch.full([1], 2, dtype=torch.int32)
    with pytest.raises(IndexError, match="slot"):
        CpuKernels(1).sample(torch.zeros(1, 5), twos, twos, state_of(5))
