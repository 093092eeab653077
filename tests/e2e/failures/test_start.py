"""Starts that are refused, interrupted or retried."""

import re
import socket
from contextlib import closing

import pytest

from support.models.tiny import tiny_model
from support.servers.broken_routes import environment
from support.servers.server import DRAFT, Server, eventually, free_port, tandem


def refusal(*arguments):
    done = tandem("serve", *arguments)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    assert "Loading" not in done.stdout
    assert done.stderr.startswith("tandem serve: ")
    return done.stderr


def test_a_busy_port_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is in use" in refusal("-m", tiny_model("llama").gguf, "--port", port)


def test_a_cut_off_file_is_refused(tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(tiny_model("llama").gguf.read_bytes()[:-1000])
    assert "cut.gguf" in refusal("-m", cut, "--port", free_port())


@pytest.mark.slow
def test_a_drafter_with_another_vocabulary_is_refused():
    assert "vocabular" in refusal("-m", tiny_model("llama").gguf, "-md", DRAFT, "--port", free_port())


def test_a_cluster_that_is_not_there_is_refused():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert f"cannot join Ray at {address}" in refusal(
            "-m", tiny_model("llama").gguf, "--address", address, "--port", free_port()
        )


def test_sigterm_while_ray_starts_leaves_no_process():
    with closing(Server("-m", tiny_model("llama").gguf, "--device", "cpu:0")) as server:
        eventually(lambda: len(server.processes()) >= 4)
        assert server.terminate() == 0
        assert server.processes() == []
        assert "Traceback" not in server.output


@pytest.mark.slow
def test_a_wrong_all_reduce_starts_again_without_peer_access_and_ctrl_c_ends_the_loading():
    env = environment("peer access")
    flags = ["-m", DRAFT, "--device", "cpu:0,cpu:1", "-sm", "tensor", "--spec-type", "ngram", "--spec-synth-len", "2"]
    with closing(Server(*flags, env=env)) as server:
        server.wait_for("a test all-reduce came out wrong. Starting again over shared memory")
        assert server.request("/health")[0] == 503
        assert server.get("/status")["actors"]
        assert "THE OUTPUT IS NOT THE MODEL'S" in server.output
        # Weights are read only after the all-reduce has passed its self-test.
        eventually(lambda: re.search(r"Loading shard \d on cpu:\d: [1-9]", server.output))
        assert server.press_ctrl_c() == 0
        assert server.processes() == []
        assert "Traceback" not in server.output
