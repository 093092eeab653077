"""`tandem serve --replicas`, on the embedded cluster."""

import pytest

from support.models.tiny import tiny_model
from support.servers.server import Endpoint, Server, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def test_each_replica_has_its_own_device_behind_one_port_and_key_and_sigterm_lets_a_stream_finish():
    model = tiny_model("qwen3", 2)
    flags = ["-m", model.gguf, "--device", "cpu:0,cpu:1", "--replicas", 2, "-c", 1024, "-ctk", "f32"]
    with Server(*flags, api_key="key") as server:
        eventually(lambda: all(server.request(f"/replicas/{index}/health")[0] == 200 for index in "01"))
        assert [server.get(f"/replicas/{index}/plan")["tiers"][0]["devices"] for index in "01"] == [
            ["cpu:0"],
            ["cpu:1"],
        ]
        assert Endpoint(server.port).request("/v1/models")[0] == 401
        case, fields = model.cases[1], {"ignore_eos": True, "return_token_ids": True}
        chunks = server.client().completions.create(
            model="any", prompt=case.prompt, max_tokens=900, temperature=0, stream=True, extra_body=fields
        )
        assert server.terminate() == 0
        tokens = [token for chunk in chunks for token in chunk.choices[0].token_ids]
        assert (len(tokens), tokens[: len(case.tokens)]) == (900, case.tokens)
        eventually(lambda: server.processes() == [])
