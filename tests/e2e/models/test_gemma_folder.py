"""A vLLM user's command line for Gemma 4 and its EAGLE-3 drafter, on tiny folders under the same names."""

import shlex
import shutil
import socket

import numpy as np

from support.draft_models.drafters import tiny_drafter
from support.models.releases import as_released
from support.models.tiny import tiny_model
from support.servers.server import TANDEM, Server

DRAFTER = "RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3"
LINE = f"""python -m vllm.entrypoints.openai.api_server --model gemma-4-26B-A4B-it --served-model-name gemma4
--port 8000 --max-model-len 32768 --gpu-memory-utilization 0.6 --reasoning-parser gemma4 --speculative-config
'{{"model":"{DRAFTER}","draft_tensor_parallel_size":1,"num_speculative_tokens":4,"method":"eagle3"}}' --enforce-eager"""


def port_8000_if_free():
    try:
        socket.create_server(("127.0.0.1", 8000)).close()
    except OSError:
        return None  # `Server` then appends a free port, which overrides the line's.
    return 8000


def test_the_line_serves_with_tandem_in_front(tmp_path):
    """The target is a local folder, and the drafter is in the hub's cache."""
    target = tiny_model("gemma4moe")
    (tmp_path / "gemma-4-26B-A4B-it").symlink_to(as_released(target))
    snapshot = tmp_path / f"hub/models--{DRAFTER.replace('/', '--')}/snapshots/{'0' * 40}"
    shutil.copytree(tiny_drafter("eagle3", target, 1).hf, snapshot)
    offline = dict(HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1")
    with Server(command=(*TANDEM, *shlex.split(LINE)), port=port_8000_if_free(), env=offline, cwd=tmp_path) as server:
        client, case = server.client(), target.cases[3]
        assert [model.id for model in client.models.list()] == ["gemma4"]
        plan = server.get("/plan")
        assert (plan["spec_type"], plan["max_model_len"]) == ("draft-eagle3", 32768)

        body = dict(prompt=case.prompt, max_tokens=len(case.tokens), temperature=0, logprobs=1, return_token_ids=True)
        answer = server.post("/v1/completions", body | dict(model="gemma4"))
        (choice,) = answer["choices"]
        assert choice["token_ids"] == case.tokens and answer["timings"]["draft_n"] > 0
        # The KV cache is in half precision.
        assert np.median(np.abs(np.array(choice["logprobs"]["token_logprobs"]) - case.logprobs)) < 0.02

        chat = client.chat.completions.create(model="gemma4", messages=[dict(role="user", content="Hi")], max_tokens=4)
        assert chat.choices[0].message.content
