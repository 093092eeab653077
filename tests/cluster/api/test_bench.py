import argparse
import json

import aiohttp
import msgspec
import pytest
from msgspec.structs import replace

from support.engines.footprints import dense, small_drafter
from tandem.cluster.cli import bench
from tandem.cluster.cli.bench_report import ServerInfo, report
from tandem.placement.planner.planner import make_plan
from tandem.placement.schema.devices import GIB, Bandwidth, DeviceBudget, pcie_rate
from tandem.placement.schema.options import PlanOptions
from tandem.placement.schema.plan import EngineConfig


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


@pytest.mark.parametrize(("peer_access", "words"), [(True, "is available"), (False, "is missing")])
def test_a_report_names_gpus_and_links_but_no_host_path_or_uuid(peer_access, words):
    card = dict(bandwidth=Bandwidth(448e9, pcie_rate(4, 8)), gpu_model="NVIDIA GeForce RTX 5060 Ti")
    budgets = [
        DeviceBudget(f"cuda:{ordinal}@secret-{host}", 15 * GIB, f"secret-{host}{ordinal}", f"secret-{host}", **card)
        for host in "ab"
        for ordinal in range(2)
    ]
    options = PlanOptions(EngineConfig(parallel=4, prefill_chunk=256, cache_disk="/secret/cache"), "draft-simple")
    plan = replace(
        make_plan(dense(path="/secret/model.gguf"), small_drafter(), budgets, options), sharded_draft="secret"
    )
    assert "secret" in "".join(plan.reasons)
    server = ServerInfo(msgspec.to_builtins(plan), {"model": "secret", "peer_access": peer_access}, "1.2.3")
    page = report("the figures", 0, server)
    assert "secret" not in page and "gguf" not in page
    assert "| cuda:1 on machine 2 | NVIDIA GeForce RTX 5060 Ti | 15.00 GiB | 448 GB/s | PCIe at 15.8 GB/s |" in page
    assert f"Peer access between the GPUs {words}" in page and "spans 2 machines" in page


def test_a_report_on_another_kind_of_server_has_only_figures(live, capsys, monkeypatch):
    get = aiohttp.ClientSession.get
    monkeypatch.setattr(aiohttp.ClientSession, "get", lambda self, url: get(self, url.replace("/plan", "/absent")))
    assert run("--url", live.url, "--report", "--only=prefill", "--prefill-tokens=8", "--runs=1") == 0
    page = capsys.readouterr().out
    assert "only figures" in page and "prefill, 8 in" in page and "## Plan" not in page
