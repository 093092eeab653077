"""Compares an engine's tokens and log-probabilities with those that transformers recorded for a tiny model."""

import numpy as np

from support.engines.engine import complete, request, start_engine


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
