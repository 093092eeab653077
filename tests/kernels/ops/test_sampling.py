"""The reference's sampling, compared with transformers' and llama.cpp's rules."""

import pytest
import torch

from support.oracles.distribution import chance_of_fit, transformers_chances
from tandem.kernels.ops.sampling.interface import SamplerState
from tandem.kernels.ops.sampling.reference import ReferenceSampling, penalise

LOGITS = 1.5 * torch.randn(60, generator=torch.Generator().manual_seed(0))
HISTORY = LOGITS.topk(3).indices.tolist()


def draws(count, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0, temperature_last=False):
    """Return sampled tokens. Half of them differ in seed, and half in position."""
    half = count // 2
    integers = torch.tensor([[top_k, 0, seed, 7, 0, 0, temperature_last] for seed in range(half)], dtype=torch.int32)
    reals = torch.tensor([temperature, top_p, min_p, 0, 0, repetition_penalty]).expand(half, 6)
    state = SamplerState(reals, integers, torch.tensor(HISTORY * half, dtype=torch.int32).expand(half, -1))
    slots = torch.tensor([*range(half), *[0] * half])
    positions = torch.tensor([*[2] * half, *range(3, 3 + half)])
    return ReferenceSampling().sample(LOGITS.expand(count, -1), slots, positions, state).tolist()


@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"top_k": 7},
        {"top_p": 0.7},
        {"min_p": 0.1},
        {"temperature": 1.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.5},
        {"temperature": 2.5, "top_k": 40, "top_p": 0.8, "min_p": 0.05, "temperature_last": True},
    ],
    ids=str,
)
def test_draws_follow_transformers_distribution(rule):
    assert chance_of_fit(draws(4000, **rule), transformers_chances(LOGITS, HISTORY, **rule)) > 0.001


def test_the_distribution_test_fails_on_a_planted_bias():
    assert chance_of_fit(draws(4000, temperature=1.15), transformers_chances(LOGITS, HISTORY)) < 1e-6


@pytest.mark.parametrize(
    ("presence", "frequency", "expected"), [(0, 0, 0), (1.1, 0, 1), (0.9, 0, 0), (0, 0.6, 1), (0, 0.4, 0)]
)
def test_presence_and_frequency_count_generated_tokens_only(presence, frequency, expected):
    """Token 1 is in the prompt, and trails token 0, which was generated twice, by 1."""
    state = SamplerState(
        torch.tensor([[0, 1, 0, presence, frequency, 1.0]]),
        torch.tensor([[0, 2, 0, 0, 0, 0, 0]]),
        torch.tensor([[1, 1, 0, 0, 0]]),
    )
    assert (
        ReferenceSampling().sample(torch.tensor([[3.0, 2.0, 0.0]]), torch.tensor([0]), torch.tensor([3]), state).item()
        == expected
    )


@pytest.mark.parametrize(
    ("window", "expected"), [(1, [4, 4, 1.25]), (3, [4, 1.25, 1]), (4, [1.25, 1.25, 1]), (64, [1.25, 1.25, 1])]
)
def test_penalties_cover_a_window_of_the_latest_tokens(window, expected):
    """llama.cpp gives logit / repetition - count * frequency - presence, for the tokens in the window."""
    state = SamplerState(
        torch.tensor([[0, 1, 0, 0.5, 0.25, 2]]),
        torch.tensor([[0, 0, 0, 0, window, window, 1]]),
        torch.tensor([[0, 1, 2, 2, 0]]),
    )
    assert penalise(torch.full([3], 4.0), 0, 0, 3, state).tolist() == expected
