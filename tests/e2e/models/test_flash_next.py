"""The tiny Qwen3.8-Flash-Next with its MTP file, on a pair of devices behind a real server."""

import pytest

from support.models.flash_next import tiny_flash_next
from support.servers.server import Server

pytestmark = pytest.mark.slow


def test_a_server_with_mtp_gives_transformers_tokens_before_and_after_a_prefix_hit():
    model = tiny_flash_next()
    flags = ["-m", model.gguf, "-md", tiny_flash_next("mtp-model").gguf, "--device", "cpu:0,cpu:1", "-sm", "tensor"]
    flags += ["-c", "1k", "-ctk", "f32", "--spec-draft-n-min", 3, "--spec-draft-n-max", 3]
    with Server(*flags) as server:
        assert server.get("/plan")["spec_type"] == "draft-mtp"
        for case, cached in ((model.cases[1], 0), (model.cases[3], 0), (model.cases[3], 256)):
            fields = {"temperature": 0, "max_tokens": len(case.tokens), "ignore_eos": True, "return_token_ids": True}
            answer = server.post("/v1/completions", {"prompt": case.prompt, **fields})
            assert answer["choices"][0]["token_ids"] == case.tokens
            assert answer["timings"]["draft_n"] > 20 and answer["timings"]["cache_n"] == cached
