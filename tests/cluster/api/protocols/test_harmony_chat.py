"""A real engine runs a tiny gpt-oss under its real template. Grammars and a budget steer its random text."""

import json

import pytest

from support.engines.engine import start_engine
from support.models import chat_templates
from support.models.gguf_files import with_keys
from support.models.tiny import tiny_model
from support.servers.api import serving

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
QUESTION = [{"role": "user", "content": "Hot?"}]
FUNCTION = {"name": "measure", "parameters": SCHEMA, "strict": True}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """The vocabulary has no tokens for Harmony's markers, so the model spells them."""
    path, keys = (
        tmp_path_factory.mktemp("gpt-oss") / "model.gguf",
        {"tokenizer.chat_template": chat_templates.source("gpt-oss")},
    )
    with_keys(tiny_model("gptoss", 0).gguf, path, keys)
    with start_engine(path, ctx_size=4096) as engine, serving(engine.plan, engine.channel) as api:
        yield api


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_call_arrives_in_all_three_apis(api, stream):
    common = dict(model="any", tool_choice="required", temperature=0)
    chat = dict(messages=QUESTION, tools=[{"type": "function", "function": FUNCTION}], reasoning_effort="none")
    responses = dict(input=QUESTION, tools=[{"type": "function", **FUNCTION}], reasoning={"effort": "none"})
    messages = dict(messages=QUESTION, tools=[{"name": "measure", "input_schema": SCHEMA}], max_tokens=300)
    messages |= dict(model="any", tool_choice={"type": "any"}, thinking={"type": "disabled"})
    if stream:
        with api.client.chat.completions.stream(**common, **chat) as events:
            first = events.get_final_completion()
        with api.client.responses.stream(**common, **responses) as events:
            second = events.get_final_response()
        with api.anthropic().messages.stream(**messages) as events:
            third = events.get_final_message()
    else:
        first = api.client.chat.completions.create(**common, **chat)
        second, third = api.client.responses.create(**common, **responses), api.anthropic().messages.create(**messages)
    (call,), (item,), (block,) = first.choices[0].message.tool_calls, second.output, third.content
    assert (first.choices[0].finish_reason, third.stop_reason) == ("tool_calls", "tool_use")
    assert call.function.name == item.name == block.name == "measure"
    for arguments in (json.loads(call.function.arguments), json.loads(item.arguments), block.input):
        assert arguments in ({"unit": "C"}, {"unit": "F"})


def test_the_budget_ends_the_analysis(api):
    messages = [*QUESTION, {"role": "assistant", "content": "", "reasoning_content": "Let me"}]
    extra = dict(continue_final_message=True, reasoning_budget_tokens=5, reasoning_budget_message=" Enough.")
    reply = api.client.chat.completions.create(model="any", messages=messages, max_tokens=60, extra_body=extra)
    message = reply.choices[0].message
    assert message.reasoning_content.endswith("Enough.") and message.content and "<|" not in message.content
