"""Renders conversations with each family's real template."""

import json

import pytest
import transformers

from support.models import chat_templates
from support.models.chat_templates import FAMILIES
from support.models.tiny import tiny_model
from support.oracles import llama_cpp
from tandem.cluster.text.chat.chat_format import ChatFormat, Conversation
from tandem.cluster.text.chat.history import tool_call_entry
from tandem.cluster.text.chat.template import ChatTemplate
from tandem.cluster.text.tool_parsers.base import Tool

PROPERTIES = {"city": {"type": "string", "description": "<é>"}, "days": {"type": "integer"}}
WEATHER = Tool("weather", "It's sunny?", {"type": "object", "properties": PROPERTIES, "required": ["city"]})


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*cities, content="", **more):
    entries = [tool_call_entry(city, "weather", {"city": city, "days": 2}) for city in cities]
    return says("assistant", content, tool_calls=entries, **more)


def result(city):
    return says("tool", f"rain in {city}", tool_call_id=city)


def prompt(name, messages, **settings):
    template = chat_templates.template(name) if isinstance(name, str) else name
    return ChatFormat(template).render(Conversation(messages=messages, tools=(WEATHER,), **settings))[0]


@pytest.fixture(scope="module")
def theirs():
    return transformers.AutoTokenizer.from_pretrained(tiny_model("qwen3", 2).hf)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_turns_with_tools_render_as_in_transformers(name, thinking, theirs):
    cities = ["Oslo", 'Zürich "ZH"'][: 1 + FAMILIES[name].parallel]
    messages = [
        says("system", "Be brief."),
        says("user", "And in Rome?"),
        calls("Rome", reasoning_content="Look it up."),
        result("Rome"),
        says("assistant", "Wet.", reasoning_content="So."),
        says("user", "Further north? 🦙"),
        calls(*cities, reasoning_content="Again."),
        *map(result, cities),
    ]
    # transformers lacks this filter, which DeepSeek's templates use only on arguments given as a string.
    source = chat_templates.source(name).replace("| from_json", "")
    variables = dict(tools=[WEATHER.for_template()], enable_thinking=thinking, bos_token="", add_generation_prompt=True)
    expected = theirs.apply_chat_template(messages, chat_template=source, tokenize=False, **variables)
    tokenizer = chat_templates.template(name).tokenizer
    ours = tokenizer.encode(prompt(name, messages, thinking=thinking), add_special=False)
    assert tokenizer.decode(ours, keep_special=True) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_late_system_message_stays_late_and_keeps_the_prefix(name):
    before = [says("system", "One."), says("system", "Two."), says("user", "Hi"), calls("Oslo", reasoning_content="Hm")]
    earlier = prompt(name, [*before, result("Oslo")], thinking=True)
    later = prompt(name, [*before, result("Oslo"), says("system", "LATE")], thinking=True)
    prefix = earlier.partition("rain in Oslo")[0]
    assert "One.\n\nTwo." in prefix
    assert "LATE" in later.removeprefix(prefix) != later


@pytest.mark.parametrize("name", FAMILIES)
def test_parallel_calls_keep_their_results_in_order(name):
    text = prompt(name, [says("user", "Hi"), calls("Oslo", "Rome"), result("Rome"), result("Oslo")])
    assert text.count("Oslo") == text.count("Rome") == 2
    assert text.index("Rome") < text.index("rain in Rome") > text.index("rain in Oslo")


def test_content_beside_a_call_does_not_end_gemmas_turn():
    text = prompt("gemma4", [says("user", "Hi"), calls("Oslo", content="Let me see."), result("Oslo")])
    assert text.endswith("<tool_response|>")
    assert "Let me see." in text


@pytest.mark.parametrize("file", ["microsoft-Phi-3.5-mini-instruct", "mistralai-Mistral-Nemo-Instruct-2407"])
def test_other_templates_are_told_of_tools_in_plain_messages(file):
    source = (llama_cpp.source() / f"models/templates/{file}.jinja").read_text()
    template = ChatTemplate("{% set eos_token = '' %}" + source, chat_templates.template("llama3.1").tokenizer)
    text = prompt(template, [says("user", "Hi"), calls("Oslo"), result("Oslo")])
    assert json.dumps(WEATHER.parameters, ensure_ascii=False) in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>' in text
    assert "<tool_response>\nrain in Oslo\n</tool_response>" in text


@pytest.mark.parametrize(
    ("effort", "shown"), [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh"), ("none", "")]
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(effort, shown):
    source = (  # This is Qwen3.8's rule.
        "{% if enable_thinking %}{{ reasoning_effort if reasoning_effort in ('low', 'medium', 'xhigh') "
        "else raise_exception('no') }}{% endif %}"
    )
    template = ChatTemplate(source, chat_templates.template("qwen3").tokenizer)
    assert prompt(template, [says("user", "Hi")], effort=effort) == shown


def test_an_effort_turns_deepseeks_reasoning_on():
    question = [says("user", "Hi")]
    assert prompt("deepseek4", question).endswith("</think>")
    assert prompt("deepseek4", question, effort="low").endswith("<think>")
    assert prompt("deepseek4", question, effort="max").startswith("Reasoning Effort: Absolute maximum")


def test_a_level_that_a_template_passes_over_gets_no_less_effort_than_the_one_below():
    low, high, xhigh, most = (
        prompt("deepseek4-0731", [says("user", "Hi")], effort=each) for each in ("low", "high", "xhigh", "max")
    )
    assert low != high != xhigh == most
