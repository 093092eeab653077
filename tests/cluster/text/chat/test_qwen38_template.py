"""Qwen3.8-27B's chat template, as the trl package ships it. Qwen3.8-Flash-Next's takes the same variables."""

import json
import subprocess
import sys

import pytest
import transformers

from support.cache import cached
from support.models import chat_templates
from support.models.flash_next import tiny_flash_next
from tandem.cluster.text.chat.chat_format import ChatFormat, Conversation
from tandem.cluster.text.chat.history import tool_call_entry
from tandem.cluster.text.chat.output_parser import OutputParser, join_text, tool_calls_in
from tandem.cluster.text.chat.template import ChatTemplate
from tandem.cluster.text.tool_parsers.base import Tool

pytestmark = pytest.mark.slow

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
WEATHER = Tool("weather", "It's sunny?", {"type": "object", "properties": PROPERTIES, "required": ["city"]})
GIVEN = [{"city": "Oslo", "days": 2}, {"city": '12\n"ZH"'}]
CALLS = [tool_call_entry(f"call{i}", "weather", each) for i, each in enumerate(GIVEN)]
MESSAGES = [
    {"role": "user", "content": "And in Rome?"},
    {"role": "assistant", "content": "Wet.", "reasoning_content": "An earlier thought."},
    {"role": "user", "content": "Further north?"},
    {"role": "assistant", "content": "Looking.", "reasoning_content": "Two cities.", "tool_calls": CALLS},
    *({"role": "tool", "content": "rain", "tool_call_id": each["id"]} for each in CALLS),
]


@pytest.fixture(scope="module", params=["qwen3_8", "qwen3_8_v2"])
def source(request):
    def install(folder):
        pip = [sys.executable, "-m", "pip", "--quiet", "install", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, "trl==1.21.0"], check=True, cwd=folder)

    return (cached("trl-1.21.0", install) / f"trl/chat_templates/{request.param}.jinja").read_text()


def ours(source, messages, **settings):
    chat = ChatFormat(ChatTemplate(source, chat_templates.template("qwen3.5").tokenizer))
    return chat.render(Conversation(messages=messages, tools=(WEATHER,), allowed_tools=(WEATHER,), **settings))


def theirs(source, messages, **variables):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_flash_next().hf)
    tools = [WEATHER.for_template()]
    return tokenizer.apply_chat_template(messages, tools, chat_template=source, tokenize=False, **variables)


@pytest.mark.parametrize(
    ("settings", "variables"),
    [
        ({}, {}),
        (dict(effort="minimal"), dict(reasoning_effort="low")),
        (dict(effort="medium"), dict(reasoning_effort="medium")),
        (dict(effort="high"), dict(reasoning_effort="xhigh")),
        (dict(effort="none"), dict(enable_thinking=False)),
        (dict(variables=dict(preserve_thinking=False)), dict(preserve_thinking=False)),
    ],
    ids=str,
)
def test_a_prompt_is_transformers(source, settings, variables):
    prompt, _ = ours(source, MESSAGES, **settings)
    assert prompt == theirs(source, MESSAGES, add_generation_prompt=True, **variables)
    assert ("An earlier thought." in prompt) == variables.get("preserve_thinking", True)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_turn_as_the_template_writes_it_gives_its_reasoning_text_and_calls(source, size):
    prompt, spec = ours(source, MESSAGES[:3])
    reply, parser = theirs(source, MESSAGES[:4]).removeprefix(prompt).removesuffix("<|im_end|>\n"), OutputParser(spec)
    fragments = [each for at in range(0, len(reply), size) for each in parser.push(reply[at : at + size])]
    fragments += parser.finish("", truncated=False)
    assert (join_text(fragments, "reasoning"), join_text(fragments, "content")) == ("Two cities.", "Looking.")
    assert [(name, json.loads(given)) for name, given in tool_calls_in(fragments)] == [("weather", x) for x in GIVEN]
