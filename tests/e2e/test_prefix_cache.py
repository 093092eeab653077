"""Tests that a real server saves its prefix cache when it is stopped, and finds it again."""

import shutil

import pytest

from support.draft_models.drafters import tiny_drafter
from support.models.tiny import tiny_model
from support.servers.server import Server

pytestmark = pytest.mark.slow


def test_prefixes_outlive_ctrl_c_and_sigterm(tmp_path):
    target = tiny_model("qwen35")
    flags = ["-m", target.gguf, "-md", tiny_drafter("dflash2", target).gguf, "--device", "cpu:0", "-c", "1k"]
    flags += ["-ctk", "f32", "--cache-disk", "cache"]
    case = target.cases[3]
    fields = {"temperature": 0, "max_tokens": len(case.tokens), "ignore_eos": True, "return_token_ids": True}
    for cached, stop in ((0, Server.press_ctrl_c), (256, Server.terminate), (256, Server.terminate)):
        with Server(*flags, cwd=tmp_path) as server:
            answer = server.post("/v1/completions", {"prompt": case.prompt, **fields})
            assert (answer["choices"][0]["token_ids"], answer["timings"]["cache_n"]) == (case.tokens, cached)
            shutil.rmtree(tmp_path / "cache")  # The next server must find what this one saves.
            assert stop(server) == 0 and not server.processes()
            assert "Saving the prefix cache" in server.output and "Warning" not in server.output, server.output
