"""Compares an engine's tokens and log-probabilities with those that transformers recorded for a tiny model."""

import numpy as np
import torch

from support.engines.engine import complete, plan_for, request, start_engine
from support.engines.loading import load_rank
from support.kernels.emulator import EmulatedKernels
from tandem.kernels.batch import Batch
from tandem.workers.models.registry import describe
from tandem.workers.sources.opening import open_checkpoint


def assert_matches_transformers(model, path, kind="cpu", **layout):
    with start_engine(path, kind=kind, **layout) as engine:
        assert len(engine.plan.shards) == layout["devices"]
        completions = complete(engine, [request(case.prompt, len(case.tokens), logprobs=5) for case in model.cases])
    mismatches = []
    for case, completion in zip(model.cases, completions, strict=True):
        errors = np.abs(np.array([each.top_logprobs for each in completion.logprobs]) - case.top_logprobs)
        if completion.tokens != case.tokens or not (errors.max() < 1e-3 if kind == "cpu" else np.median(errors) < 0.02):
            mismatches.append((len(case.prompt), completion.tokens, case.tokens, errors.max()))
    # In half precision, a near tie between two experts may go the other way and change the rest of a case.
    # transformers does the same in one of qwen3moe's cases if its weights are rounded to half precision.
    may_differ = kind == "cuda" and any(each in model.gguf.parent.name for each in ("moe", "qwen3next", "gptoss"))
    assert len(mismatches) <= may_differ, mismatches


def emulated_logprob_error(model, steps=3):
    """Run a prefill and a few decode steps through the CUDA kernels in the emulator, and return the largest error."""
    plan, case, errors = plan_for(model.gguf, kind="cuda"), model.cases[1], []
    rank = load_rank(describe(open_checkpoint(model.gguf)), plan, plan.shards[0], EmulatedKernels())
    text, page_table, start = torch.tensor(case.prompt + case.tokens).int(), torch.arange(16).int()[None], 0
    for step in range(steps):
        positions, tokens = torch.arange(start, stop := len(case.prompt) + step).int(), text[start:stop]
        batch = Batch(
            positions, 0 * positions, torch.tensor([[0, len(tokens)]]).int(), page_table, len(tokens), step > 0
        )
        logprobs = rank.logits(rank.forward(rank.embed(tokens), batch, tokens=tokens)[-1:]).log_softmax(1)[0]
        errors.append((logprobs[case.top_tokens[step]] - torch.tensor(case.top_logprobs[step])).abs().max())
        start = stop
    return float(torch.stack(errors).max())
