"""Computes the distribution that transformers would sample from, and tests samples against it."""

import torch
from scipy.stats import chisquare
from transformers.generation import logits_process as hf


def transformers_chances(
    logits, history, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0, temperature_last=False
):
    rules = [hf.RepetitionPenaltyLogitsProcessor(repetition_penalty)]
    rules += [hf.TopKLogitsWarper(top_k)] if top_k else []
    rules += [hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)]
    rules.insert(len(rules) if temperature_last else 1, hf.TemperatureLogitsWarper(temperature))
    return hf.LogitsProcessorList(rules)(torch.tensor([history]), logits[None].clone())[0].double().softmax(0)


def chance_of_fit(draws, chances):
    """Return the p-value of a chi-squared test that pools rare outcomes, or 0 if an impossible one was drawn."""
    seen, expected = torch.tensor(draws).bincount(minlength=len(chances)).double(), chances * len(draws)
    if seen[chances == 0].any():
        return 0.0
    rare = (expected > 0) & (expected < 5)
    seen, expected = (torch.cat([each[expected >= 5], each[rare].sum()[None]]) for each in (seen, expected))
    return chisquare(seen[expected > 0], expected[expected > 0]).pvalue
