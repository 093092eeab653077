"""Compares an engine's tokens and log-probabilities with those that transformers recorded for a tiny model."""

import numpy as np

from support.engine import complete, request, start_engine


def assert_matches_transformers(model, path, kind="cpu", **layout):
    with start_engine(path, kind=kind, **layout) as engine:
        assert len(engine.plan.shards) == layout["devices"]
        completions = complete(engine, [request(case.prompt, len(case.tokens), logprobs=5) for case in model.cases])
    for case, completion in zip(model.cases, completions, strict=True):
        assert completion.tokens == case.tokens
        errors = np.abs(np.array([each.top_logprobs for each in completion.logprobs]) - case.top_logprobs)
        # In half precision, a near tie between two experts may go the other way.
        assert errors.max() < 1e-3 if kind == "cpu" else np.median(errors) < 0.02
