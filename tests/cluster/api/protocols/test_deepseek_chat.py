"""Checks DeepSeek-V4's real vocabulary and template, through the API, against its makers' encoder and parser."""

import json

import msgspec
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engines.engine import plan_for
from support.models.deepseek import tiny_deepseek
from support.oracles import deepseek_text, llama_cpp
from support.oracles.deepseek_text import recipe
from support.servers.api import serving

pytestmark = pytest.mark.external

DSML, END = "\uff5cDSML\uff5c", "<\uff5cend\u2581of\u2581sentence\uff5c>"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "number"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "<天気>, é", "parameters": PARAMETERS}}
    for name in ("forecast", "tides")
]


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    """DeepSeek's encoder sorts a turn's calls by id."""
    return {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


SYSTEM, QUESTION = says("system", "Be brief."), says("user", "北京 or Zürich, in 2027? 🦙")
ANSWER = says("assistant", "Wet.", reasoning_content="So.")
CALLS = [call("forecast", city='Zürich "ZH"\n', days=1.5), call("tides", city="12", near={"é": [1, None, True]})]
CALLING = [
    says("assistant", "Let me see.", reasoning_content="Look it up.", tool_calls=CALLS),
    says("tool", "low", tool_call_id="tides"),
    says("tool", "rain", tool_call_id="forecast"),
]
SCHEMA = PARAMETERS | {"required": ["city", "days"], "additionalProperties": False}
REQUESTS = {
    "a question": dict(messages=[QUESTION]),
    "turns": dict(messages=[SYSTEM, says("system", "And kind."), QUESTION, ANSWER, QUESTION, says("user", "Well?")]),
    "results": dict(messages=[SYSTEM, QUESTION, *CALLING], tools=TOOLS),
    "a turn after calls": dict(messages=[SYSTEM, QUESTION, *CALLING, ANSWER, QUESTION], tools=TOOLS),
    "a schema": dict(
        messages=[SYSTEM, QUESTION],
        response_format={"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}},
    ),
}


@pytest.fixture(scope="module")
def api():
    plan = plan_for(tiny_deepseek().gguf, ctx_size=2048)
    with serving(msgspec.structs.replace(plan, model=str(deepseek_text.vocabulary()))) as api:
        yield api


@pytest.fixture(scope="module")
def oracle():
    return tokenizers.Tokenizer.from_file(str(deepseek_text.tokenizer_json()))


def converted(body):
    return recipe().ChatCompletionRequest(body | {"model": "DeepSeek-V4-Pro"}).convert(recipe().ConversionOptions())


def test_ids_are_those_of_the_releases_tokenizer(api, oracle):
    ours = api.service.model.tokenizer
    assert ours.stop_tokens == {oracle.token_to_id(END)}
    pieces = st.sampled_from([*" \n\r\t.'_-1", "12345", "北京", "カナ", "한", "e\u0301", "word", "</think>", DSML, END])

    @settings(derandomize=True, deadline=None, database=None, max_examples=1000)
    @given(st.lists(pieces | st.text(max_size=3)).map("".join))
    def agree(text):
        tokens = ours.encode(text, add_special=True)
        assert tokens == oracle.encode(text).ids
        assert ours.decode(tokens, keep_special=True) == text

    agree()
    for text, _ in llama_cpp.tokenizer_cases("deepseek-llm"):
        agree.hypothesis.inner_test(text)


@pytest.mark.parametrize("effort", ["none", "low", "high", "max"])
@pytest.mark.parametrize("name", REQUESTS)
def test_the_prompt_is_the_one_that_deepseeks_encoder_makes(name, effort, api, script, oracle):
    body = REQUESTS[name] | {"reasoning_effort": effort}
    expected = recipe().DeepseekV4Encoding().render_conversation(converted(body).conversation).prompt
    with api.client.chat.completions.create(model="tiny", stream=True, **body):
        prompt = script.hear().prompt
    assert oracle.decode(prompt, skip_special_tokens=False) == expected
    assert prompt == oracle.encode(expected).ids


def their_turn(body, turn):
    """Return the model's turn as DeepSeek's encoder writes it."""
    before, after = (
        recipe().DeepseekV4Encoding().render_conversation(converted(body | {"messages": each}).conversation).prompt
        for each in (body["messages"], body["messages"] + turn)
    )
    assert after.startswith(before)
    return after.removeprefix(before).partition(END)[0]


def their_reading(body, text):
    theirs, request = recipe(), converted(body)
    chunks = theirs.ChatCompletionRequest.chunk_generator(request, "id", "model")
    processor = theirs.StreamProcessor(chunks, request.parsing_options)
    response, chunk = theirs.ChatCompletionResponse("id", "model", 0, 0, 0), theirs.InferenceChunk
    for heard in (chunk.ready(), chunk.text(text), chunk.finish(theirs.InferenceFinishReason.Stop)):
        for each in processor.push(heard):
            response.accumulate(each)
    return json.loads(response.to_json())["choices"][0]


def gist(choice):
    message = choice["message"]
    functions = [each["function"] for each in message.get("tool_calls") or ()]
    calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
    return choice["finish_reason"], message.get("reasoning_content") or "", message["content"] or "", calls


@pytest.mark.parametrize("effort", ["none", "low"])
@pytest.mark.parametrize(
    "turn",
    [[ANSWER, QUESTION], CALLING, [CALLING[0] | {"content": "", "tool_calls": [call("tides")]}, CALLING[1]]],
    ids=["an answer", "two calls", "a call without arguments"],
)
def test_a_reply_is_parsed_as_by_deepseeks_parser(turn, effort, api, script, oracle):
    body = dict(messages=[SYSTEM, QUESTION], tools=TOOLS, reasoning_effort=effort)
    text = their_turn(body, turn)
    with api.client.chat.completions.stream(model="tiny", **body) as stream:
        request = script.hear()
        for token in oracle.encode(text).ids:
            script.say(request, [token])
        script.say(request, oracle.encode(END).ids, finish="stop")
        ours = gist(stream.get_final_completion().choices[0].model_dump())
    assert ours == gist(their_reading(body, text))
    assert (bool(ours[1]), len(ours[3])) == (effort != "none", len(turn[0].get("tool_calls", ())))
