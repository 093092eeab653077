"""The official clients run against `tandem serve`, with real weights and a drafter.

This model does not reason, and calls a tool only when forced to.
`tests/cluster/api/protocols/test_clients.py` has those cases.
"""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import jsonschema
import openai
import pydantic
import pytest

from support.oracles import guidellm, monitoring
from support.servers.server import DRAFT, Server, eventually

pytestmark = pytest.mark.external

KEY = "a-key"
ASK = dict(model="any", messages=[{"role": "user", "content": "What is the capital of France?"}], max_tokens=60)
GREEDY = {"temperature": 0}

TWO_CITIES = [{"role": "user", "content": "What is the weather in Paris and in Oslo?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Paris", "Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Weather in a city", "parameters": CITY}
BOTH = [{"city": "Paris"}, {"city": "Oslo"}]
RESULT = "17 degrees"

# This is ChatML, which the model was trained on, with a variable for requests to set.
TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ opening }}"""


class Capital(pydantic.BaseModel):
    city: Literal["Oslo", "Paris", "Rome"]


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=8)
    age: int = pydantic.Field(ge=0, le=30)
    kind: Literal["cat", "dog"] | None


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = tmp_path_factory.mktemp("clients") / "chat.jinja"
    template.write_text(TEMPLATE)
    flags = ["-m", DRAFT, "--spec-type", "ngram", "--draft-min", 3, "--draft-max", 3, "--device", "cpu:0", "-c", "2k"]
    with Server(*flags, "--chat-template-file", template, api_key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


def test_openais_client_gets_json_and_calls(client):
    (choice,) = client.chat.completions.parse(response_format=Capital, **ASK, **GREEDY).choices
    assert choice.message.parsed == Capital(city="Paris")
    with client.responses.stream(model="any", input=ASK["messages"], text_format=Capital, **GREEDY) as stream:
        assert stream.get_final_response().output_parsed == Capital(city="Paris")
    fields = dict(tools=[openai.pydantic_function_tool(Capital)], tool_choice="required", parallel_tool_calls=False)
    with client.chat.completions.stream(**fields, **ASK, **GREEDY) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == Capital(city="Paris")


def test_anthropics_client_gets_text_json_and_calls(claude):
    ask = ASK | {"extra_body": GREEDY}
    with claude.messages.stream(**ask) as stream:
        assert "Paris" in stream.get_final_text()
    assert claude.messages.parse(output_format=Capital, **ask).parsed_output == Capital(city="Paris")
    tools = [{"name": "answer", "input_schema": Capital.model_json_schema()}]
    (block,) = claude.messages.create(tools=tools, tool_choice={"type": "tool", "name": "answer"}, **ask).content
    assert (block.name, block.input) == ("answer", {"city": "Paris"})


def test_chat_makes_parallel_calls_streamed_or_not_and_reads_their_results(client):
    fields = dict(model="any", tools=[{"type": "function", "function": WEATHER}], max_tokens=90, **GREEDY)
    (whole,) = client.chat.completions.create(messages=TWO_CITIES, tool_choice="required", **fields).choices
    with client.chat.completions.stream(messages=TWO_CITIES, tool_choice="required", **fields) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == BOTH

    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in streamed.message.tool_calls]
    answer = client.chat.completions.create(messages=[*TWO_CITIES, streamed.message, *results], **fields)
    assert RESULT in answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens > 0


def test_responses_makes_parallel_calls_and_reads_their_results(client):
    fields = dict(model="any", tools=[{"type": "function", **WEATHER}], max_output_tokens=90, store=False, **GREEDY)
    with client.responses.stream(input=TWO_CITIES, tool_choice="required", **fields) as stream:
        calls = stream.get_final_response().output
    assert [json.loads(call.arguments) for call in calls] == BOTH
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]
    assert RESULT in client.responses.create(input=[*TWO_CITIES, *calls, *results], **fields).output_text


def test_messages_makes_parallel_calls_and_reads_their_results(claude):
    def fields(billed):
        tools = [{"name": "weather", "description": WEATHER["description"], "input_schema": CITY}]
        return dict(model="any", tools=tools, system=f"x-anthropic-billing-header: cch={billed};")

    more = dict(max_tokens=90, extra_body=GREEDY)
    with claude.messages.stream(messages=TWO_CITIES, tool_choice={"type": "any"}, **fields(1), **more) as stream:
        called = stream.get_final_message()
    assert (called.stop_reason, [block.input for block in called.content]) == ("tool_use", BOTH)

    results = [{"type": "tool_result", "tool_use_id": block.id, "content": RESULT} for block in called.content]
    turns = [*TWO_CITIES, {"role": "assistant", "content": called.content}, {"role": "user", "content": results}]
    answer = claude.messages.create(messages=turns, **fields(2), **more)
    assert RESULT in answer.content[0].text
    counted, usage = claude.messages.count_tokens(messages=turns, **fields(3)), answer.usage
    assert 0 < usage.cache_read_input_tokens == counted.input_tokens - usage.input_tokens


@pytest.mark.filterwarnings("ignore:deprecated")  # The client warns about /v1/completions.
def test_a_developers_message_in_parts_and_a_variable_reach_the_template(client):
    parts = [{"type": "text", "text": text} for text in ("Be brief.", "Be kind.")]
    messages = [{"role": "developer", "content": parts}, *ASK["messages"]]
    variables = {"chat_template_kwargs": {"opening": "The capital of Norway is"}}
    chat = client.chat.completions.create(model="any", messages=messages, max_tokens=4, extra_body=variables, **GREEDY)
    assert chat.choices[0].message.content.startswith(" Oslo")
    turns = [
        "system\nBe brief.\nBe kind.",
        "user\nWhat is the capital of France?",
        "assistant\nThe capital of Norway is",
    ]
    prompt = "<|im_end|>\n".join(f"<|im_start|>{turn}" for turn in turns)
    plain = client.completions.create(model="any", prompt=prompt, max_tokens=4, **GREEDY)
    assert (plain.choices[0].text, plain.usage) == (chat.choices[0].message.content, chat.usage)


def test_several_choices_streamed_equal_the_unstreamed_ones_with_their_usage(client):
    fields = dict(model="any", messages=[{"role": "user", "content": "Tell a story."}], n=3, seed=1, max_tokens=12)
    whole = client.chat.completions.create(**fields)
    *chunks, last = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **fields)
    deltas = [choice for chunk in chunks for choice in chunk.choices]
    texts = ["".join(each.delta.content or "" for each in deltas if each.index == index) for index in range(3)]
    assert texts == [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_logit_bias_bans_one_token_and_forces_another(server, client):
    (paris,), (rome,) = (server.post("/tokenize", {"content": city})["tokens"] for city in (" Paris", " Rome"))
    fields = ASK | GREEDY | {"max_tokens": 8}
    assert " Paris" in client.chat.completions.create(**fields).choices[0].message.content
    assert " Paris" not in client.chat.completions.create(logit_bias={paris: -100}, **fields).choices[0].message.content
    assert client.chat.completions.create(logit_bias={rome: 100}, **fields).choices[0].message.content == " Rome" * 8


def test_json_object_is_an_object(client):
    example = [{"role": "user", "content": "And of Italy?"}, {"role": "assistant", "content": '{"city": "Rome"}'}]
    fields = ASK | GREEDY | {"messages": [*example, *ASK["messages"]], "response_format": {"type": "json_object"}}
    assert list(json.loads(client.chat.completions.create(**fields).choices[0].message.content).values()) == ["Paris"]


@pytest.mark.timeout(1200)
def test_a_hundred_sampled_and_drafted_requests_all_validate(client):
    schema = Pet.model_json_schema()
    messages = [{"role": "user", "content": 'Invent a pet, like {"name": "Rex", "age": 3, "kind": "dog"}.'}]
    fields = dict(model="any", messages=messages, max_tokens=300, temperature=1)
    fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda seed: client.chat.completions.create(seed=seed, **fields), range(100)))
    texts = [answer.choices[0].message.content for answer in answers]
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    accepted = sum(answer.timings["draft_n_accepted"] for answer in answers)
    print(f"{len(set(texts))} different answers, with {accepted} accepted drafts")
    assert len(set(texts)) > 10
    assert accepted > 100


def test_mistakes_raise_the_clients_own_errors(client, claude):
    too_long = ASK | {"messages": [{"role": "user", "content": "word " * 3000}], "stream": True}
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**too_long)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 2047"):
        claude.messages.create(**too_long)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").chat.completions.create(**ASK)
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(**ASK)


def test_a_client_that_leaves_frees_its_sequences(server, client):
    def cancelled():
        return monitoring.samples(server.text("/metrics")).get(("tandem_requests_total", (("finish", "cancelled"),)), 0)

    before, endless = cancelled(), ASK | {"max_tokens": 900, "extra_body": {"ignore_eos": True}}
    with client.chat.completions.create(stream=True, n=2, **endless) as stream:
        next(stream)
        eventually(lambda: server.get("/status")["load"]["running"] == 2)
    eventually(lambda: server.get("/status")["load"]["cache_tokens_used"] == 0)
    assert cancelled() == before + 2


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
