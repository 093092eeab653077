"""Tests of the choice between a CUDA graph and an eager run."""

import pytest
import torch

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.protocol.step import TokenSpan
from tandem.workers.runner.graph_runner import GraphRunner
from tandem.workers.runner.slots import PageTable


def test_an_eager_engine_captures_no_graph():
    config, page_table = EngineConfig(parallel=1, prefill_chunk=1, eager=True), PageTable(1, 64, torch.device("cpu"))
    GraphRunner(lambda inputs: pytest.fail("a forward pass was captured"), config, page_table).capture()


@pytest.mark.gpu
def test_decode_replays_the_next_larger_graph_and_prefill_runs_eagerly():
    config, calls = EngineConfig(parallel=2, prefill_chunk=8, draft_max=3), []
    page_table = PageTable(2, 64, torch.device("cuda", 0))
    runner = GraphRunner(lambda inputs: calls.append(inputs) or inputs.tokens * 2, config, page_table)
    runner.capture()
    calls.clear()
    spans = [TokenSpan(0, 0, [1, 2, 3])]
    assert runner.run(runner.prepare(spans)).tolist() == [2, 4, 6, 0] and not calls
    assert runner.run(runner.prepare(spans, prefill=True)).tolist() == [2, 4, 6] and len(calls) == 1
