"""Checks gpt-oss's tokenizer, prompts and replies against OpenAI's own package, over the real vocabulary."""

import base64
import json
import random
import types

import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support.models import chat_templates
from support.oracles import harmony, llama_cpp
from tandem.cluster.text.chat.chat_format import Conversation
from tandem.cluster.text.chat.dialects import chat_format_for, output_parser_for
from tandem.cluster.text.chat.history import tool_call_entry
from tandem.cluster.text.chat.output_parser import join_text, tool_calls_in
from tandem.cluster.text.chat.template import ChatTemplate
from tandem.cluster.text.tokenizer.tokenizer import load_tokenizer
from tandem.cluster.text.tool_parsers.base import Tool

pytestmark = pytest.mark.external

PROPERTIES = {
    "city": {"type": "string", "description": "Where, as in Zürich."},
    "days": {"type": "integer"},
    "unit": {"type": "string", "enum": ["C", "F"]},
    "tags": {"type": "array", "items": {"type": "string"}},
}
TOOLS = (Tool("forecast", "Gives the\nweather.", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),)
QUESTION = {"role": "user", "content": "北京 or Oslo? 🦙"}


@pytest.fixture(scope="module")
def tokenizer():
    """Build the keys that a GGUF has. As in transformers' conversion, each way to join two tokens is a merge."""
    letters, lines = bytes_to_unicode(), harmony.ranks().read_text().splitlines()
    tokens = ["".join(map(letters.get, base64.b64decode(line.split()[0]))) for line in lines]
    ranks, merges = {token: rank for rank, token in enumerate(tokens)}, []
    for token in tokens:
        pairs = [(token[:cut], token[cut:]) for cut in range(1, len(token))]
        merges += sorted(
            (pair for pair in pairs if set(pair) <= ranks.keys()), key=lambda pair: [*map(ranks.get, pair)]
        )
    control = [harmony.encoding().decode([token]) for token in range(len(tokens), 200018)]
    keys = dict(model="gpt2", pre="gpt-4o", tokens=tokens + control, merges=[" ".join(pair) for pair in merges])
    keys |= dict(token_type=[1] * len(tokens) + [3] * len(control), eos_token_id=200002)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return load_tokenizer(types.SimpleNamespace(container="gguf", path="gpt-oss.gguf", metadata=metadata))


@pytest.fixture(scope="module")
def chat_format(tokenizer):
    return chat_format_for(ChatTemplate(chat_templates.source("gpt-oss"), tokenizer))


def says(channel, text, recipient=None, content_type=None):
    message = harmony.library().Message.from_role_and_content(harmony.library().Role.ASSISTANT, text)
    message = message.with_channel(channel).with_recipient(recipient) if recipient else message.with_channel(channel)
    return message.with_content_type(content_type) if content_type else message


def test_token_ids_and_stop_tokens_are_openais(tokenizer):
    texts = [text for text, _ in llama_cpp.tokenizer_cases("llama-bpe")]
    texts += [(llama_cpp.source() / name).read_text() for name in ("README.md", "src/llama-vocab.cpp")]
    for text in [*texts, "getHTTPResponse();\n// I'M done/\n/x WE'LL 12345.678 naïve e\u0301"]:
        assert tokenizer.encode(text, add_special=True) == harmony.encoding().encode(text, allowed_special="all")
    end_of_text = harmony.encoding().encode("<|endoftext|>", allowed_special="all")
    assert tokenizer.stop_tokens == {*harmony.encoding().stop_tokens_for_assistant_actions(), *end_of_text}


@pytest.mark.parametrize("effort", ["low", "high"])
def test_a_prompt_with_tools_and_a_call_is_openais(tokenizer, chat_format, effort):
    """The template quotes a tool's result as JSON, and puts a space in the arguments, so OpenAI's side does too."""
    lib, (tool,) = harmony.library(), TOOLS
    call = tool_call_entry("1", "forecast", {"city": "Oslo"})
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    messages += [{"role": "assistant", "content": "Hello.", "reasoning_content": "Dropped."}, QUESTION]
    messages += [{"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": "rain"}]
    ours, _ = chat_format.render(Conversation(messages=messages, tools=TOOLS, allowed_tools=TOOLS, effort=effort))
    system = lib.SystemContent.new().with_reasoning_effort(lib.ReasoningEffort[effort.upper()])
    described = lib.ToolDescription.new(tool.name, tool.description, tool.parameters)
    developer = lib.DeveloperContent.new().with_instructions("Be brief.").with_function_tools([described])
    user = lib.Message.from_role_and_content(lib.Role.USER, QUESTION["content"])
    result = lib.Message.from_author_and_content(lib.Author.new(lib.Role.TOOL, "functions.forecast"), '"rain"')
    theirs = [
        lib.Message.from_role_and_content(lib.Role.SYSTEM, system.with_conversation_start_date("%Y-%m-%d")),
        lib.Message.from_role_and_content(lib.Role.DEVELOPER, developer),
        *(user, says("final", "Hello."), user, says("analysis", "Look.")),
        says("commentary", '{"city": "Oslo"}', "functions.forecast", "json"),
        result.with_channel("commentary").with_recipient("assistant"),
    ]
    conversation = lib.Conversation.from_messages(theirs)
    expected = harmony.encoding().render_conversation_for_completion(conversation, lib.Role.ASSISTANT)
    assert tokenizer.decode(ids := tokenizer.encode(ours, add_special=False), keep_special=True) == (
        harmony.encoding().decode(expected)
    )
    assert ids == expected


def test_replies_are_read_token_by_token_as_openais_parser_reads_them(tokenizer, chat_format):
    draw, encoding = random.Random(0), harmony.encoding()
    _, spec = chat_format.render(Conversation(messages=[QUESTION], tools=TOOLS, allowed_tools=TOOLS))
    words = ["Oslo", " é", "🦙", "\n", "```", "`", '"', "\\", "<", "<|", " to=functions.forecast", "{", "final", " "]

    def prose():
        return f"a{''.join(draw.choices(words, k=8))}z"

    for _ in range(200):
        messages = [says("analysis", prose()) for _ in range(draw.randint(0, 2))]
        messages += [says("commentary", prose())] * draw.randint(0, 1)
        arguments, kind = json.dumps({"city": prose(), "days": 2}), draw.choice([None, "json", "<|constrain|>json"])
        messages.append(
            draw.choice([says("final", prose()), says("commentary", arguments, "functions.forecast", kind)])
        )
        tokens = [token for message in messages for token in encoding.render(message)][2:-1]
        theirs = encoding.parse_messages_from_completion_tokens(tokens, harmony.library().Role.ASSISTANT)
        parser, detokenizer = output_parser_for(spec), tokenizer.detokenizer(shown=chat_format.marker_tokens)
        ours = [each for token in tokens for each in parser.push(detokenizer.push([token]))]
        ours += parser.finish("", truncated=False)
        for fragments, channels in (("reasoning", ["analysis"]), ("content", ["commentary", "final"])):
            texts = [each.content[0].text for each in theirs if each.channel in channels and not each.recipient]
            assert join_text(ours, fragments) == "\n\n".join(texts)
        calls = [(each.recipient, json.loads(each.content[0].text)) for each in theirs if each.recipient]
        assert [(f"functions.{name}", json.loads(given)) for name, given in tool_calls_in(ours)] == calls
