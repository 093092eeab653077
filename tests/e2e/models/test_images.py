"""The real server takes images under a tensor split with a drafter, and their request survives a shard's death."""

import pytest

from support.engines.images import data_url
from support.models.vision import MAX_TOKENS, MIN_TOKENS, vision_model
from support.servers.chaos import actor_process
from support.servers.server import Server

pytestmark = pytest.mark.slow


def test_a_request_with_images_survives_a_shards_death():
    model, files = vision_model("qwen35"), iter(vision_model("qwen35").pictures)
    parts = [
        part if "text" in part else {"type": "image_url", "image_url": {"url": data_url(next(files))}}
        for part in model.parts
    ]
    flags = (
        "-m",
        model.gguf.name,
        "--mmproj",
        model.mmproj.name,
        "--device",
        "cpu:0,cpu:1",
        "-sm",
        "tensor",
        "-ctk",
        "f32",
    )
    flags += "--spec-type", "ngram", "--image-min-tokens", MIN_TOKENS, "--image-max-tokens", MAX_TOKENS
    flags += "--hang-timeout", 120
    ask = dict(model="m", messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=200, logprobs=True)
    with Server(*flags, cwd=model.gguf.parent) as server:
        assert server.get("/status")["images"] == {"max_tokens": MAX_TOKENS}
        client = server.client()
        whole = client.chat.completions.create(**ask).choices[0]
        shard, pieces = actor_process(server, "shard 1 on cpu:1"), []
        for chunk in client.chat.completions.create(**ask, stream=True):
            pieces += filter(None, [chunk.choices[0].delta.content])
            if len(pieces) == 1 and shard:
                shard = shard.kill()
        assert actor_process(server, "shard 1 on cpu:1") and "restart" in server.output.lower()
    assert [each.logprob for each in whole.logprobs.content[:16]] == pytest.approx(model.case.logprobs, abs=1e-3)
    assert "".join(pieces) == whole.message.content
