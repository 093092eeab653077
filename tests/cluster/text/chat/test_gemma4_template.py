"""The template for Ollama's Gemma 4 files, against Google's."""

from types import SimpleNamespace

import pytest

from support.models import chat_templates
from tandem.cluster.text.chat.chat_format import ChatFormat, Conversation
from tandem.cluster.text.chat.history import tool_call_entry
from tandem.cluster.text.chat.template import load_template
from tandem.cluster.text.tool_parsers.base import Tool

PLACE = {"type": "object", "properties": {"x": {"type": "number", "nullable": True}}, "required": ["x"]}
PROPERTIES = {
    "unit": {"type": "string", "enum": ["C", "F"], "description": "The <é> unit."},
    "Days": {"type": "array", "items": {"type": "integer", "minimum": 1}},
    "places": {"type": "array", "items": PLACE},
    "place": PLACE,
    "type": {"type": "boolean"},
    "either": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "free": {"type": "object"},
}
TOOLS = (
    Tool("weather", "Is it sunny?", {"type": "object", "properties": PROPERTIES, "required": ["unit", "place"]}),
    Tool("time", "", {"type": "object", "properties": {}}),
)
ARGUMENTS = {"unit": 'a "C"', "place": {"x": 0.5}, "Days": [1, 2], "type": False}
CALLS = [tool_call_entry("a", "weather", ARGUMENTS), tool_call_entry("b", "time", {})]
MESSAGES = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "Hello\n"},
    {"role": "assistant", "content": "Hi.", "reasoning_content": "A greeting."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "a", "content": "rain"},
    {"role": "tool", "tool_call_id": "b", "content": "noon"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Thanks."},
]


def load(**metadata):
    checkpoint = SimpleNamespace(container="gguf", metadata=metadata, path="blob")
    return load_template(checkpoint, chat_templates.template("gemma4").tokenizer)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("tools", [(), TOOLS], ids=["plain", "tools"])
def test_prompts_equal_those_of_googles_template(tools, thinking):
    ours, theirs = ChatFormat(load(**{"ollama.renderer": "gemma4"})), chat_templates.chat_format("gemma4")
    for start, stop in [(0, 2), (1, 2), (1, 4), (0, 7), (0, 9)]:
        conversation = Conversation(messages=MESSAGES[start:stop], tools=tools, thinking=thinking)
        # Google's revision of July 2026, which Ollama follows, also opens the thoughts after a tool's result.
        opening = "<|channel>thought\n" * (thinking and stop == 7)
        assert ours.render(conversation)[0] == theirs.render(conversation)[0] + opening
    assert type(ours.tool_parser) is type(theirs.tool_parser) and ours.reasoning == theirs.reasoning


def test_a_files_own_template_comes_first_and_other_renderers_have_none():
    assert load(**{"ollama.renderer": "gemma4", "tokenizer.chat_template": "own"}).source == "own"
    assert load(**{"ollama.renderer": "qwen3.5"}) is None


def test_e2b_and_e4b_get_no_empty_thought_as_in_ollamas_renderer_for_them():
    small = load(**{"ollama.renderer": "gemma4", "gemma4.embedding_length_per_layer_input": 256})
    assert small.render(MESSAGES[1:2], enable_thinking=False).endswith("Hello<turn|>\n<|turn>model\n")
