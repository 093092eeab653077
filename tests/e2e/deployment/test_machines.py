"""Two Ray nodes in network namespaces, deployed to by `serve deploy`."""

import shutil
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.machines import nvidia
from support.machines.sealed import in_sealed_network
from support.machines.two_nodes import FIRST, SECOND, TwoNodes, environment_for_nodes
from support.models.tiny import tiny_model
from support.servers.chaos import stream_tokens
from support.servers.server import eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(2400),
    pytest.mark.skipif(sys.platform != "linux", reason="needs network namespaces"),
]

SMALL = {"ctx_size": 2048, "ubatch_size": 64}
STREAMED = 400


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3", 2)


def observed(function, *arguments):
    folder = tempfile.mkdtemp(dir="/tmp")  # The path must be short enough for Ray's sockets.
    seen = in_sealed_network(function, folder, *arguments, environment=environment_for_nodes())
    shutil.rmtree(folder)  # After a failure, Ray's logs are kept.
    return seen


@pytest.fixture(scope="module")
def tiers(model):
    return observed(serve_in_tiers, str(model.gguf), [(case.prompt, len(case.tokens)) for case in model.cases])


@pytest.fixture(scope="module")
def replicas(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpus")
    return observed(serve_in_replicas, str(model.gguf), [nvidia.computing_on_the_cpu(folder, ORDER=n) for n in "37"])


def test_a_node_that_lacks_the_file_is_named(tiers):
    assert f"Ray node {SECOND} cannot load the model" in tiers["refusal"]
    assert "first-only/model.gguf: no such file" in tiers["refusal"]


def test_a_tier_on_each_node_gives_transformers_tokens_with_a_drafter_on_the_other_node(tiers, model):
    assert tiers["both"]["shards"] == [FIRST, SECOND] and tiers["both"]["drafter"] == [FIRST]
    assert tiers["both"]["tokens"] == [case.tokens for case in model.cases]
    assert tiers["both"]["accepted"] > 0


def test_when_a_node_is_lost_the_one_device_that_is_left_gives_the_same_tokens(tiers):
    assert tiers["first"]["shards"] == [FIRST]
    assert tiers["first"]["tokens"] == tiers["both"]["tokens"]


def test_a_stream_that_was_under_way_when_the_node_was_lost_is_whole(tiers):
    stream = tiers["stream"]
    assert 0 < stream["before the loss"] < len(stream["tokens"]) == STREAMED
    assert stream["tokens"] == stream["undisturbed"]


def test_unnamed_gpus_of_two_nodes_make_a_tier_each(replicas):
    assert sorted(replicas["as tiers"]) == [FIRST, SECOND]


def test_replicas_take_a_gpu_each(replicas):
    assert sorted(replicas["nodes"]) == [[FIRST], [SECOND]]


def test_chats_spread_and_each_ones_turns_go_to_the_replica_that_holds_its_prefix(replicas):
    assert {chat[0]["replica"] for chat in replicas["chats"]} == {"0", "1"}
    for first, *later in replicas["chats"]:
        assert all(turn["replica"] == first["replica"] for turn in later)
        assert all(turn["cached"] > first["cached"] for turn in later)


def test_killing_one_replica_leaves_the_other_serving_and_a_new_one_takes_its_gpu(replicas):
    after = replicas["after the kill"]
    assert len({turn["replica"] for turn in after}) == 1
    assert [turn["tokens"] for turn in after] == [chat[-1]["tokens"] for chat in replicas["chats"]]
    assert replicas["nodes at last"] == replicas["nodes"]


def nodes_of(cluster, plan, processes):
    addresses = cluster.addresses()
    return [addresses[plan["devices"][process["device"]]["node"]] for process in processes]


def serve_in_tiers(packets, folder, model, prompts):
    cluster = TwoNodes(folder)
    layout = {"device": f"cpu:0,cpu:0@{SECOND}", "split_mode": "layer", "tensor_split": "1,1", **SMALL}
    failed = cluster.deploy(FIRST, model=shutil.copy(model, cluster.first_only / "model.gguf").as_posix(), **layout)

    def complete():
        exact = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        replies = [cluster.api.post("/v1/completions", {"prompt": p, "max_tokens": n, **exact}) for p, n in prompts]
        plan = cluster.api.get("/plan")
        return {
            "tokens": [reply["choices"][0]["token_ids"] for reply in replies],
            "accepted": sum(reply["timings"]["draft_n_accepted"] for reply in replies),
            "shards": nodes_of(cluster, plan, plan["shards"]),
            "drafter": nodes_of(cluster, plan, plan["draft"]["parts"]),
        }

    running = cluster.deploy(FIRST, model=model, model_draft=model, device_draft="cpu:0", cache_type_k="f32", **layout)
    assert running["status"] == "RUNNING", running
    both = complete()
    stream = lose_the_second_node_under_a_stream(cluster, prompts[0][0])
    return {"refusal": failed["deployments"]["Tandem"]["message"], "both": both, "stream": stream, "first": complete()}


def lose_the_second_node_under_a_stream(cluster, prompt):
    body = {"prompt": prompt, "max_tokens": STREAMED, "temperature": 0, "ignore_eos": True}
    undisturbed, heard, begun = stream_tokens(cluster.api, body), [], threading.Event()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(stream_tokens, cluster.api, body, lambda tokens: (heard.extend(tokens), begun.set()))
        begun.wait(120)
        cluster.cut_power_to_second()
        return {"before the loss": len(heard), "tokens": reply.result(), "undisturbed": undisturbed}


def serve_in_replicas(packets, folder, model, environments):
    cluster = TwoNodes(folder, 1, *environments)
    http = httpx.Client(base_url=cluster.api.url, timeout=300, trust_env=False)

    def shard_nodes(path):
        plan = cluster.api.get(path)
        return nodes_of(cluster, plan, plan["shards"])

    def nodes():
        eventually(lambda: all(http.get(f"/replicas/{index}/health").is_success for index in "01"), 600)
        return [shard_nodes(f"/replicas/{index}/plan") for index in "01"]

    def turn(chat, length):
        messages = [{"role": "system", "content": "Be brief."}]
        for at in range(2 * length - 1):
            messages.append({"role": ("user", "assistant")[at % 2], "content": f"chat {chat}, line {at}. " * 6})
        body = {"messages": messages, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        reply = http.post("/v1/chat/completions", json=body).raise_for_status()
        tokens, cached = reply.json()["choices"][0]["token_ids"], reply.json()["timings"]["cache_n"]
        return {"replica": reply.headers["x-tandem-replica"], "tokens": tokens, "cached": cached}

    running = cluster.deploy(model=model, split_mode="layer", **SMALL)
    assert running["status"] == "RUNNING", running
    seen = {"as tiers": shard_nodes("/plan")}
    running = cluster.deploy(model=model, replicas=2, **SMALL)
    assert running["status"] == "RUNNING", running
    seen["nodes"] = nodes()
    # The number of chats is odd, so that round-robin would move each one.
    seen["chats"] = list(zip(*([turn(chat, length) for chat in range(3)] for length in (1, 2, 3)), strict=True))
    victim, _ = cluster.replicas()
    victim.kill()
    seen["after the kill"] = [turn(chat, 3) for chat in range(3)]
    seen["nodes at last"] = nodes()
    return seen
