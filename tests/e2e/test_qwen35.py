"""The tiny qwen35 under a tensor split, with drafters that read its features, behind a real server."""

import pytest

from support.drafters import tiny_drafter, with_mtp
from support.server import Server
from support.tiny import tiny_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("flags", "shared_head", "draft_devices"),
    [
        ("-md {dflash2} --shared-head mirror", "mirror", 1),
        ("-md {dflash2} --shared-head copy --split-mode-draft layer", "copy", 2),
        ("--spec-type draft-mtp", None, 0),
    ],
)
def test_a_server_gives_transformers_tokens_and_does_not_prefill_a_prompt_twice(flags, shared_head, draft_devices):
    target = tiny_model("qwen35")
    flags = [word.format(dflash2=tiny_drafter("dflash2", target).gguf) for word in flags.split()]
    flags += ["-m", with_mtp(target).gguf, "--device", "cpu:0,cpu:1", "-sm", "tensor", "-ts", "1,1", "-c", "1k"]
    case = target.cases[3]
    fields = {"temperature": 0, "max_tokens": len(case.tokens), "ignore_eos": True, "return_token_ids": True}
    with Server(*flags, "-ctk", "f32", "--spec-draft-n-min", 3, "--spec-draft-n-max", 3) as server:
        draft = server.get("/plan")["draft"] or {}
        assert (draft.get("shared_head"), len(draft.get("devices", ()))) == (shared_head, draft_devices)
        for cached in (0, 256):
            answer = server.post("/v1/completions", {"prompt": case.prompt, **fields})
            assert answer["choices"][0]["token_ids"] == case.tokens
            assert answer["timings"]["cache_n"] == cached
            assert answer["timings"]["draft_n"] > 20
