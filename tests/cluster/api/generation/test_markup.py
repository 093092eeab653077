"""Output in each family's markup, as its template writes it, is parsed the same however it is divided."""

import functools
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.models import chat_templates
from support.models.chat_templates import FAMILIES, ONE_PER_PARSER
from support.servers.api import model_with
from tandem.cluster.api.generation.job import Job
from tandem.cluster.api.generation.output_processor import OutputProcessor
from tandem.cluster.text.chat.chat_format import Conversation
from tandem.cluster.text.chat.output_parser import OutputParser, join_text, tool_calls_in
from tandem.cluster.text.tool_parsers.base import Tool
from tandem.workers.protocol.messages import Request, RequestOutput

TYPES = {"text": "string", "count": "number", "flag": "boolean", "list": "array", "map": "object"}
PROPERTIES = {key: {"type": kind} for key, kind in TYPES.items()} | {"maybe": {"type": ["integer", "null"]}}
TOOLS = (Tool("write", "Writes.", {"type": "object", "properties": PROPERTIES}), Tool("fs.list-all", "Lists."))

FRAGMENTS = ["ba", "é", "☃", "🦙", " ", "\n", '"', "\\", "<", "</", "{", "}", "]", ",", ":", "12", "true", "<tool"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)
prose = texts.map(str.strip)
leaves = texts | st.integers(-99, 99) | st.booleans() | st.none() | st.just(-1.5e-7)
nested = leaves | st.lists(leaves, max_size=2) | st.dictionaries(st.sampled_from(["a", "b_c"]), leaves)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": texts,
        "count": st.integers(-99, 99) | st.just(0.25),
        "flag": st.booleans(),
        "list": st.lists(nested, max_size=3),
        "map": st.dictionaries(st.sampled_from(["k", "é"]), nested),
        "maybe": st.none() | st.integers(0, 9),
    },
)
calls = st.tuples(st.just("write"), arguments) | st.just(("fs.list-all", {}))


def spec_of(name, **settings):
    question = [{"role": "user", "content": "?"}]
    conversation = Conversation(messages=question, tools=TOOLS, allowed_tools=TOOLS, thinking=True, **settings)
    return chat_templates.chat_format(name).render(conversation)[1]


@functools.cache
def served_model(name):
    return model_with(chat_templates.template(name))


def hear(name, tokens, cuts=(), stops=(), **settings):
    model = served_model(name)
    job = Job(
        requests=[Request(id=0, prompt=[], max_tokens=1)], stop_strings=stops, output_spec=spec_of(name, **settings)
    )
    tokenizer, choice = model.tokenizer, OutputProcessor(0, job, model)
    ending, fragments, count = "stop" if tokens[-1] in tokenizer.stop_tokens else "length", [], 0
    for start, end in itertools.pairwise(sorted({0, len(tokens), *cuts})):
        delta = choice.process([RequestOutput(0, tokens[start:end], finish=ending if end == len(tokens) else None)])
        fragments, count = fragments + delta.fragments, count + len(delta.tokens)
        if delta.finish:
            break
    return *taken_apart(fragments), delta.finish, count, choice.reasoning_tokens


def taken_apart(fragments):
    return join_text(fragments, "reasoning"), join_text(fragments, "content"), tool_calls_in(fragments)


def read(name, *chunks, truncated=False):
    parser = OutputParser(spec_of(name))
    fragments = [piece for chunk in chunks for piece in parser.push(chunk)]
    return taken_apart(fragments + parser.finish("", truncated=truncated))


def reply_tokens(name, *parts):
    return chat_templates.reply_tokens(name, [tool.for_template() for tool in TOOLS], *parts)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(reasoning=prose, content=prose, made=st.lists(calls, max_size=3), data=st.data())
def test_any_cut_gives_back_what_the_template_wrote(name, reasoning, content, made, data):
    family = FAMILIES[name]
    made = made if family.parallel else made[:1]
    reasoning = reasoning if family.reasons and (made or name != "gemma4") else ""  # The templates leave these out.
    content = "" if made and name.startswith(("llama", "gemma")) else content
    tokens = reply_tokens(name, reasoning, content, made)

    whole = hear(name, tokens)
    assert whole[:2] == (reasoning, content)
    assert [(tool, json.loads(given)) for tool, given in whole[2]] == made
    assert whole[3:5] == ("tool_calls" if made else "stop", len(tokens))
    assert hear(name, tokens, data.draw(st.sets(st.integers(0, len(tokens))))) == whole
    text = chat_templates.template(name).tokenizer.decode(tokens[:-1], keep_special=True)
    assert read(name, *text) == read(name, text) == whole[:3]  # Markers may also be spelled out, in any tokens.


@pytest.mark.parametrize("name", ONE_PER_PARSER)
def test_a_reply_truncated_anywhere_is_a_prefix_and_leaks_no_markup(name):
    made = [("write", {"text": "ba\n", "list": [1, "x"]}), ("fs.list-all", {})][: 1 + FAMILIES[name].parallel]
    tokens = reply_tokens(name, "So.", "" if name in ("llama3.1", "gemma4") else "Here.", made)
    reasoning, content, whole_calls, *_ = hear(name, tokens)
    for length in range(1, len(tokens)):
        *parts, short_calls, finish, _, _ = hear(name, tokens[:length])
        assert finish == "length"
        assert reasoning.startswith(parts[0].removesuffix("<").rstrip())
        assert content.startswith(parts[1].removesuffix("<").rstrip()) or (name == "llama3.1" and not short_calls)
        assert [tool for tool, _ in short_calls] == [tool for tool, _ in whole_calls[: len(short_calls)]]
        assert not any("</" in given or "|" in given for _, given in short_calls)


@pytest.mark.parametrize("name", ONE_PER_PARSER)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_garbled_reply_is_read_the_same_however_it_is_cut(name, data):
    tokens = reply_tokens(name, "So.", "", [("write", {"text": "é", "map": {"k": [1]}})])[:-1]
    for _ in range(3):
        start, length, to = (data.draw(st.integers(0, most)) for most in (len(tokens), 12, len(tokens)))
        moved = tokens[start : start + length]
        tokens = tokens[:start] + tokens[start + length :] if to % 2 else tokens[:to] + moved + tokens[to:]
    text, truncated = (
        chat_templates.template(name).tokenizer.decode(tokens, keep_special=True),
        data.draw(st.booleans()),
    )
    assert read(name, *text, truncated=truncated) == read(name, text, truncated=truncated)


XML_CALL = "<tool_call>\n<function=write>\n<parameter=text>\n{}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3", '<tool_call>{"arguments": {"n":1}, "name": "write"}</tool_call>', ("", "", [("write", '{"n": 1}')])),
        ("qwen3", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>', ("", "", [("f", '{"n": 1}')])),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "\n"}\n</tool_call>', ("", "", [("f", '{"a": "\\n"}')])),
        ("qwen3", 'A\n<tool_call>{"name": "f"}</tool_call>\nB\n', ("", "A\nB", [("f", "{}")])),
        ("qwen3", "<tool_call>no call</tool_call>!\n", ("", "<tool_call>no call</tool_call>!\n", [])),
        ("qwen3", " Write <think> to think.", ("", " Write <think> to think.", [])),
        ("qwen3", "<think>Use <tool_call>.</think>No.", ("Use <tool_call>.", "No.", [])),
        ("qwen3.5", "Hm.\n" + XML_CALL.format("007"), ("Hm.", "", [("write", '{"text": "007"}')])),
        ("qwen3.5", XML_CALL.format("a</parameter> b"), ("", "", [("write", '{"text": "a</parameter> b"}')])),
        ("llama3.1", '{"name": "Ada", "parameters": {}}', ("", '{"name": "Ada", "parameters": {}}', [])),
        ("llama3.1", '{"type": "function", "name": "write"}; {"name": "write"}', ("", "", [("write", "{}")] * 2)),
    ],
)
def test_non_canonical_markup_is_parsed(name, text, expected):
    assert read(name, *text) == expected


@pytest.mark.parametrize("name", ONE_PER_PARSER)
def test_a_long_argument_is_passed_on_while_it_is_written(name):
    text = chat_templates.template(name).tokenizer.decode(
        reply_tokens(name, "", "", [("write", {"text": "ab"})]), keep_special=True
    )
    assert tool_calls_in(OutputParser(spec_of(name)).push(text[: text.index("ab") + 1])) == [("write", '{"text": "a')]


@pytest.mark.parametrize("name", ONE_PER_PARSER[1:])
def test_without_parallel_calls_the_first_ends_the_reply(name):
    tokens = reply_tokens(name, "", "", [("fs.list-all", {}), ("write", {})])
    _, _, made, finish, count, _ = hear(name, tokens, parallel=False)
    assert (made, finish) == ([("fs.list-all", "{}")], "tool_calls")
    assert "write" not in chat_templates.template(name).tokenizer.decode(tokens[:count])


def test_stop_strings_do_not_apply_to_reasoning_and_arguments():
    heard = hear("qwen3", reply_tokens("qwen3", "a.b", "c", [("write", {"text": "d.e"})]), stops=(".", "cc"))
    assert heard[:4] == ("a.b", "c", [("write", '{"text": "d.e"}')], "tool_calls")
    assert hear("qwen3", reply_tokens("qwen3", "a.b", "c.d"), stops=(".",))[:4] == ("a.b", "c", [], "stop")
