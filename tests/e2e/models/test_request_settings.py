"""The flags for samplers, the reasoning budget, embeddings and RoPE reach a real server's replica and actors."""

import pytest

from support.models.tiny import tiny_model
from support.servers.server import Server

pytestmark = pytest.mark.slow


def test_a_pasted_line_sets_the_defaults_and_the_plan():
    flags = [
        *("llama-server", "-m", tiny_model("qwen3", 2).gguf, "-dev", "none", "-c", 1024, "--pooling", "mean"),
        *("--chat-template", "{% for m in messages %}{{ m.content }}{% endfor %}{# </think> #}<think>\n"),
        *("--reasoning-budget", 3, "--reasoning-budget-message", " Enough.\n", "--temp", 0),
        *("--samplers", "dry;top_k;temperature", "--dry-multiplier", 4, "--dry-sequence-breaker", r"\n"),
        *("--rope-scaling", '{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}'),
    ]
    with Server(*flags) as server, server.client() as client:
        params = server.get("/props")["default_generation_settings"]["params"]
        assert (params["dry_multiplier"], params["dry_sequence_breakers"]) == (4, ["\n"])
        assert server.get("/plan")["limits"]["rope"]["factor"] == 4
        chat = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "ba"}], max_tokens=40)
        message = chat.choices[0].message
        assert message.reasoning_content.endswith("Enough.") and message.content
        (entry,) = client.embeddings.create(model="m", input="ba").data
        assert sum(value**2 for value in entry.embedding) == pytest.approx(1, abs=1e-5)
        assert server.post("/completion", {"prompt": "ba", "n_predict": 3})["tokens_predicted"] == 3
