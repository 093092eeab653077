"""The tiny DeepSeek-V4 in ds4's dialect, on a pair of devices behind a real server."""

import pytest

from support.draft_models.deepseek_drafters import deepseek_drafter
from support.models.deepseek import tiny_deepseek
from support.servers.server import Server

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("drafter", ["mtp", "dspark"])
def test_a_server_with_a_drafter_gives_transformers_tokens(drafter):
    model = tiny_deepseek("ds4")
    flags = ["-m", model.gguf, "-md", deepseek_drafter(drafter, "ds4"), "--device", "cpu:0,cpu:1", "-sm", "tensor"]
    flags += ["-c", "1k", "-ctk", "f32", "--spec-draft-n-min", 3, "--spec-draft-n-max", 3]
    with Server(*flags, env={"TANDEM_KERNELS": "reference"}) as server:  # The compiled ones round to 8 bits.
        assert server.get("/plan")["spec_type"] == f"draft-{drafter}"
        for case in model.cases[1:3]:
            fields = {"temperature": 0, "max_tokens": len(case.tokens), "ignore_eos": True, "return_token_ids": True}
            answer = server.post("/v1/completions", {"prompt": case.prompt, **fields})
            assert answer["choices"][0]["token_ids"] == case.tokens
            assert answer["timings"]["draft_n"] > 20
