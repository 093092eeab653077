"""Two ranks give transformers' tokens on each fallback, which is reached by breaking whatever precedes it."""

import ctypes
from contextlib import closing

import pytest

from support.draft_models.drafters import tiny_drafter
from support.models.tiny import tiny_model
from support.servers.broken_routes import environment
from support.servers.server import Server
from tandem.cluster.cli.doctor.collectives import nccl_transports

ROUTES = ["peer access", "shared memory", "/dev/shm", "/dev/shm without cuMem", "sockets"]
CPUS, GPU = "cpu:0,cpu:1", "cuda:0,cuda:0"
on_both = pytest.mark.parametrize(
    "devices", [pytest.param(CPUS, marks=pytest.mark.slow), pytest.param(GPU, marks=pytest.mark.gpu)]
)


def server_with(broken, devices, *flags, variant=0, **variables):
    usual = "-m", tiny_model("qwen3", variant).gguf, "--device", devices, "-sm", "tensor", "-ts", "1,1", "-c", "1k"
    usual += ("-ctk", "f32") if devices == CPUS else ("-np", 1)  # Each further slot adds graphs to capture.
    return Server(*usual, *flags, env=environment(*broken) | variables)


def assert_right_tokens(server, variant=0):
    case = tiny_model("qwen3", variant).cases[0]
    body = {"prompt": case.prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    answer = server.post("/v1/completions", body)
    assert answer["choices"][0]["token_ids"] == case.tokens[:8]
    return answer


def failure_of(server):
    with closing(server):
        assert server.process.wait(400) == 1
        assert "Traceback" not in server.output
        return server.output


def nccl_log(folder):
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{folder}/nccl.%p"}


def transports_of(server, folder):
    pids = [actor["pid"] for actor in server.get("/status")["actors"]]
    return nccl_transports("".join((folder / f"nccl.{pid}").read_text() for pid in pids))


@on_both
def test_sockets_serve_after_a_wrong_sum_an_error_a_crash_and_a_hang(devices, tmp_path):
    with server_with(ROUTES[:4], devices, **nccl_log(tmp_path)) as server:
        assert_right_tokens(server)
        assert "came out wrong. Starting again over shared memory." in server.output
        assert "Starting again over /dev/shm." in server.output
        assert "Starting again over /dev/shm without cuMem." in server.output
        assert "did not finish in 2 s. Starting again over sockets." in server.output
        assert server.get("/status")["route"] == "sockets"
        assert devices == CPUS or transports_of(server, tmp_path) == ("sockets",)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 2, 3])
def test_nccl_uses_shared_memory_on_each_route_that_allows_it(count, tmp_path):
    version = ctypes.c_int()
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))  # torch has loaded it.
    if version.value < 23000:
        pytest.skip("before NCCL 2.30, ranks on one GPU can use only sockets")
    variables = nccl_log(tmp_path) | {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "2"}
    with server_with([*ROUTES[:count], "NCCL's peer transport"], GPU, **variables) as server:
        assert_right_tokens(server)
        assert server.get("/status")["route"] == ROUTES[count]
        assert transports_of(server, tmp_path) == ("shared memory",)


@pytest.mark.gpu
def test_the_low_latency_all_reduce_uses_pinned_memory_when_peer_memory_is_refused():
    with server_with(["peer memory"], GPU, TANDEM_TUNE="1") as server:
        assert_right_tokens(server)
        assert server.get("/status")["low_latency_all_reduce"] == "pinned host memory"


@on_both
def test_a_low_latency_all_reduce_that_crashes_is_dropped(devices):
    with server_with(["low-latency all-reduce"], devices) as server:
        assert_right_tokens(server)
        status = server.get("/status")
        assert (status["route"], status["low_latency_all_reduce"]) == ("shared memory", None)


@on_both
@pytest.mark.parametrize("broken", ["IPC refuses", "IPC zeroes", "nothing"])
def test_a_drafter_gets_a_copy_of_the_head_if_it_cannot_borrow_it(devices, broken):
    """`auto` borrows only if that leaves more context. So the head is tied, and the drafter is beside the last rank."""
    flags = "-md", tiny_drafter("dflash2", tiny_model("qwen3", 1)).gguf, "--spec-draft-n-min", 3
    flags += ("--device-draft", "cpu:1") if devices == CPUS else ("--device-memory", "2200MiB,2800MiB")
    with server_with([broken], devices, *flags, "-sm", "layer", "-ts", "1,2", variant=1) as server:
        assert assert_right_tokens(server, 1)["timings"]["draft_n"] > 0
        plan = server.get("/plan")
        assert len(plan["shards"]) == 2
        assert plan["draft"]["shared_head"] == ("mirror" if broken == "nothing" else "copy")
        assert ("Planning again with --shared-head copy" in server.output) == (broken != "nothing")


@pytest.mark.slow
def test_a_mirror_that_was_asked_for_is_refused_if_it_cannot_work():
    drafter = tiny_drafter("dflash2", tiny_model("qwen3")).gguf
    output = failure_of(server_with(["IPC zeroes"], CPUS, "-md", drafter, "--shared-head", "mirror"))
    assert "the borrower read wrong bytes. --shared-head copy and --draft-inline" in output


@on_both
def test_a_hang_while_loading_ends_with_its_cause(devices):
    output = failure_of(server_with(["loading"], devices))
    assert "loading has made no progress for 45 s; it is spinning" in output
    assert "_endless_kernel (broken_routes.py" in output
