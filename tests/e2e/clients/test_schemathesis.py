"""schemathesis, on the description that a real server gives of itself."""

import os
import subprocess
import sys

import pytest

from support.models.tiny import tiny_model
from support.servers.server import Server

pytestmark = pytest.mark.slow

KEY = "a-key"
# Left out are the two checks that the description alone settles what is accepted. It cannot: token ids must be the
# model's, a prompt must fit, and "0.5" is taken for 0.5.
LEFT_OUT = "positive_data_acceptance,negative_data_rejection"


@pytest.mark.timeout(3600)
def test_it_finds_no_server_error_and_no_answer_that_is_not_described(tmp_path):
    model = ["-m", tiny_model("qwen3", 2).gguf, "--device", "cpu:0", "--spec-type", "ngram", "--n-predict", 4]
    with Server(*model, "-c", "8k", "--max-model-len", 256, "-np", 16, api_key=KEY) as server:
        options = ["--checks", "all", "--exclude-checks", LEFT_OUT, "--continue-on-failure", "--seed", "1"]
        options += ["--max-examples", "100", "--request-timeout", "300", "--suppress-health-check", "all", "--no-color"]
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
        done = subprocess.run(
            [*command, f"{server.url}/openapi.json", "--header", f"Authorization: Bearer {KEY}", *options],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=os.environ | {"NO_PROXY": "*"},
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        status = server.get("/status")
        assert status["tokens"]["generated"] > 100
        assert not any(status["restarts"].values())
