"""Tests of pipeline parallelism, with several steps in flight over real tiers."""

import msgspec
import pytest

from support.draft_models.drafters import with_mtp
from support.engines.engine import complete, request, start_engine
from support.models.tiny import tiny_model
from tandem.workers.protocol.messages import EngineOutputs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("kind", DEVICES)
def test_a_batch_runs_as_microbatches_over_three_tiers(kind):
    model = tiny_model("llama")
    cases = model.cases[:3] * 2
    with start_engine(model.gguf, kind=kind, devices=3, split_mode="layer", limits=dict(parallel=6)) as engine:
        for index, case in enumerate(cases):
            engine.channel.send(msgspec.structs.replace(request(case.prompt, 40), id=index))
        replies, sizes = [[] for _ in cases], []
        while sum(map(len, replies)) < 40 * len(cases):
            outputs = engine.channel.receive(EngineOutputs).outputs
            sizes.append(len(outputs))
            for output in outputs:
                replies[output.id] += output.tokens
    assert [reply[:16] for reply in replies] == [case.tokens for case in cases]
    assert sizes.count(2) > 80


@pytest.mark.slow
@pytest.mark.parametrize("kind", DEVICES)
def test_a_recurrent_model_with_a_sharded_drafter_matches_transformers_in_two_tiers_of_two(kind):
    """The last tier's ranks must all see the steps and draft requests in the same order."""
    model = tiny_model("qwen35")
    layout = dict(devices=4, split_mode="auto", tensor_parallel_size=2, limits=dict(parallel=8, prefill_chunk=50))
    with start_engine(with_mtp(model).gguf, kind=kind, mtp=True, **layout) as engine:
        cases = [*model.cases, *model.cases[:3] * 2]
        completions = complete(engine, [request(case.prompt) for case in cases])
    assert [each.tokens for each in completions] == [case.tokens for case in cases]
    assert all(each.drafted for each in completions)
