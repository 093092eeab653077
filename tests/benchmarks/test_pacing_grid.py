"""The draft length benchmark computes its rates correctly, and runs against a real server."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.draft_models.drafters import tiny_drafter
from support.models.tiny import tiny_model
from tandem.cluster.cli.bench import BenchError

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.insert(0, str(BENCHMARKS))

import pacing_grid  # noqa: E402


def test_tokens_are_timed_when_their_line_is_whole():
    first, second = (f"data: {json.dumps({'choices': [{'token_ids': ids}]})}\n\n".encode() for ids in ([1], [2, 3]))
    reads = [(1.0, first + second[:9]), (2.0, second[9:]), (3.0, b'data: {"choices": []}\n\ndata: [DONE]\n\n')]
    assert pacing_grid.token_times(reads) == [1, 2, 2]


def test_decode_is_timed_while_every_stream_is_in_it():
    assert pacing_grid.decode_rate([[0, 1, 2, 2, 3], [1, 2, 3, 9]]) == 5 / 2
    with pytest.raises(BenchError, match="never all decoded at once"):
        pacing_grid.decode_rate([[0, 1], [2, 3]])


def test_rounds_are_pooled_by_their_time():
    runs = [pacing_grid.Speed(10, 100, 20, 5, 1), pacing_grid.Speed(10, 300, 20, 7, 2)]
    assert pacing_grid.pooled(runs) == pytest.approx((10, 150, 20, 12, 3))


@pytest.mark.slow
def test_the_grid_runs_and_its_requests_set_the_acceptance():
    target = tiny_model("gemma4moe", 0)
    files = ["-m", target.gguf, "-md", tiny_drafter("eagle3", target).gguf, "--tandem-args=--device cpu:0"]
    sizes = "--runs 1 --rounds 2 --long-prompt 300 --long-output 100 --output-tokens 100 --streams 1 8 --chances 1 0"
    command = [sys.executable, BENCHMARKS / "pacing_grid.py", *files, *sizes.split()]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=900).stdout.splitlines()
    assert [re.split("[,:]", line)[0] for line in lines] == [
        *("never right", "never asked", "1 at once", "1 at once", "8 at once", "8 at once")
    ]
    assert not lines[0].endswith("; 0 drafted") and lines[1].endswith("; 0 drafted")
    counts = [re.search(r"([\d,]+) of ([\d,]+) accepted", line).groups() for line in lines[2:]]
    assert all(kept == drafted != "0" for kept, drafted in counts[::2])
    assert all(kept == "0" for kept, _ in counts[1::2])
