import argparse
import json

import pytest

from tandem.cluster.cli import bench


def run(*flags):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.run(parser.parse_args(flags))


def event(text="", ids=None, predicted=None, total=None):
    chunk = {"choices": [{"text": text} | ({} if ids is None else {"token_ids": ids})]}
    chunk |= {"timings": {"predicted_n": predicted}} if predicted else {}
    chunk |= {"usage": {"completion_tokens": total}} if total else {}
    return b"data: %b\n\n" % json.dumps(chunk).encode()


# Each has three tokens at 0.5 s, and six more by 2.5 s.
STREAMS = {
    "ids": [(0.1, b":\n\n"), (0.5, event(ids=[1, 2, 3])), (1, event("a", [4])), (2.5, event(ids=[5] * 5, total=9))],
    "timings": [(0.5, event(predicted=3)), (1, event(predicted=4)), (2.5, event(predicted=9, total=9))],
    "bytes cut anywhere": [
        (0.2, event(ids=[])),
        (0.5, event(ids=[1]) + event(ids=[2, 3]) + event(ids=[4])[:9]),
        (1, event(ids=[4])[9:]),
        (2.5, event(ids=[5] * 5)),
        (3, b'data: {"choices": [], "usage": {"completion_tokens": 9}}\r\n\r\ndata: [DONE]\r\n\r\n'),
    ],
}


@pytest.mark.parametrize("reads", STREAMS.values(), ids=STREAMS)
def test_rates_count_tokens_not_chunks_or_text(reads):
    def result(name, streams):
        return bench.summarise(bench.Workload(name, 100, 9, streams, 1), [bench.trace(reads)] * streams)

    decode = result("decode", 1)
    assert (decode.tokens_per_second, decode.first_token_ms, decode.p99_gap_ms) == (6 / 2, 500, 1500)
    assert result("prefill", 1).tokens_per_second == 100 / 0.5
    assert result("streams", 4).tokens_per_second == 4 * 9 / 2.5


def test_it_sends_the_work_it_reports(live, capsys):
    metrics = live.service.metrics
    prompt, generated = metrics.prompt_tokens, metrics.generated_tokens
    sizes = ["--prompt-tokens=10", "--output-tokens=40", "--streams=3", "--runs=2"]
    assert run("--url", f"{live.url}/v1/", "--json", *sizes) == 0
    results = json.loads(capsys.readouterr().out)
    assert [(each["workload"]["name"], each["workload"]["prompt_tokens"]) for each in results] == [
        ("decode", 10),
        ("prefill", 510),
        ("streams", 10),
    ]
    assert results[0]["draft_n_accepted"] > 0
    assert metrics.prompt_tokens - prompt == 8 + 2 * (10 + 510 + 3 * 10)
    assert metrics.generated_tokens - generated == 4 + 2 * (40 + 1 + 3 * 40)


@pytest.mark.parametrize(("prompt", "reason"), [(500, "got 12"), (600, "maximum context length is 512")])
def test_work_that_does_not_fit_gives_an_error_not_a_figure(live, capsys, prompt, reason):
    assert run("--url", live.url, "--only=decode", f"--prompt-tokens={prompt}") == 1
    out, error = capsys.readouterr()
    assert not out
    assert reason in error
