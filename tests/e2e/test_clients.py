"""People's own clients against `tandem serve`, with real weights and a drafter."""

import json
import subprocess
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from support import guidellm
from support.server import DRAFT, Server

pytestmark = pytest.mark.conformance

KEY = "a-key"
ASK = dict(model="any", messages=[{"role": "user", "content": "What is the capital of France?"}], max_tokens=60)
GREEDY = {"temperature": 0}


class Capital(pydantic.BaseModel):
    city: Literal["Oslo", "Paris", "Rome"]


@pytest.fixture(scope="module")
def server():
    with Server("-m", DRAFT, "--spec-type", "ngram", "--device", "cpu:0", "-c", "2k", api_key=KEY) as running:
        yield running


def test_openais_client_gets_json_and_calls(server):
    client = server.client()
    (choice,) = client.chat.completions.parse(response_format=Capital, **ASK, **GREEDY).choices
    assert choice.message.parsed == Capital(city="Paris")
    with client.responses.stream(model="any", input=ASK["messages"], text_format=Capital, **GREEDY) as stream:
        assert stream.get_final_response().output_parsed == Capital(city="Paris")
    fields = dict(tools=[openai.pydantic_function_tool(Capital)], tool_choice="required", parallel_tool_calls=False)
    with client.chat.completions.stream(**fields, **ASK, **GREEDY) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == Capital(city="Paris")


def test_anthropics_client_gets_text_json_and_calls(server):
    client, ask = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0), ASK | {"extra_body": GREEDY}
    with client.messages.stream(**ask) as stream:
        assert "Paris" in stream.get_final_text()
    assert client.messages.parse(output_format=Capital, **ask).parsed_output == Capital(city="Paris")
    tools = [{"name": "answer", "input_schema": Capital.model_json_schema()}]
    (block,) = client.messages.create(tools=tools, tool_choice={"type": "tool", "name": "answer"}, **ask).content
    assert (block.name, block.input) == ("answer", {"city": "Paris"})


@pytest.mark.timeout(1200)
def test_guidellm_completes_a_run(server, tmp_path):
    options = {
        "backend": f"openai_http,target={server.url},api_key={KEY}",
        "profile": "concurrent,streams=2",
        "constraint": "max_requests,count=6",
        "data": "synthetic_text,prompt_tokens=32,output_tokens=8",
        "output": "json,path=report.json",
    }
    flags = [word for name, value in options.items() for word in (f"--{name}", f"kind={value}")]
    subprocess.run([*guidellm.command(), "run", *flags], check=True, cwd=tmp_path)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"], requests["incomplete"]) == (6, [], [])
    assert {each["output_tokens"] for each in requests["successful"]} == {8}
