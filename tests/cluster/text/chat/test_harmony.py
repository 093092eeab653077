"""gpt-oss's replies are read as they were meant however they are divided, and its template takes any conversation."""

import itertools
import json
import random

import pytest

from support.models import chat_templates
from tandem.cluster.api.generation.inline_reasoning import InlineReasoning
from tandem.cluster.text.chat.chat_format import Conversation
from tandem.cluster.text.chat.dialects import output_parser_for
from tandem.cluster.text.chat.history import tool_call_entry
from tandem.cluster.text.chat.output_parser import join_text, tool_calls_in
from tandem.cluster.text.tool_parsers.base import Tool
from tandem.cluster.text.tool_parsers.free_form import free_form_tool
from tandem.cluster.text.tool_parsers.scanner import Scanner

TEXT = {"type": "string"}
SAVE = Tool("save", "Saves.", {"type": "object", "properties": {"path": TEXT, "tags": {"type": "array"}, "n": {}}})
TOOLS = SAVE, Tool("save_all"), free_form_tool("patch", None, None, None)
QUESTION = {"role": "user", "content": "?"}

NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
ANALYSIS, COMMENTARY = "<|channel|>analysis<|message|>", "<|channel|>commentary<|message|>"
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
TO_SAVE = "<|channel|>commentary to=functions.save <|constrain|>json<|message|>"
GIVEN = '{"path": "a"}'
CALL = [("save", GIVEN)]


def render(messages=(QUESTION,), tools=TOOLS, **settings):
    conversation = Conversation(messages=list(messages), tools=tools, allowed_tools=tools, **settings)
    prompt, spec = chat_templates.chat_format("gpt-oss").render(conversation)
    tokenizer = chat_templates.template("gpt-oss").tokenizer
    return tokenizer.decode(tokenizer.encode(prompt, add_special=False), keep_special=True), spec


def parse(spec, text, size, truncated=False):
    parser = output_parser_for(spec)
    fragments = [piece for at in range(0, len(text), size) for piece in parser.push(text[at : at + size])]
    fragments += parser.finish("", truncated=truncated)
    return join_text(fragments, "reasoning"), join_text(fragments, "content"), tool_calls_in(fragments)


def read(text, truncated=False, **settings):
    """Parse the text whole, by single characters and by five characters. All three results must agree."""
    spec = render(**settings)[1]
    whole, *others = (parse(spec, text, size, truncated) for size in (len(text) or 1, 1, 5))
    assert others == [whole, whole]
    return whole


@pytest.mark.parametrize(
    "header",
    [
        TO_SAVE,
        " to=functions.save<|channel|>commentary json<|message|>",
        " to=functions.save<|channel|>analysis <|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.save<|message|>",
        "<|channel|>commentary to=functions.save<|channel|>commentary<|constrain|>json<|message|>",
        "<|channel|>commentary to=save code<|message|>\n",
        "<|channel|>functions.save<|message|>",
        "<|channel|>commentary to=functions.save json",
        "<|channel|>commentary to=functions.save",
    ],
)
@pytest.mark.parametrize("before", [THOUGHT, f"{ANALYSIS}Hm.<|end|>", f"{ANALYSIS}Hm.<|start|>assistant"])
def test_a_call_is_read_whatever_its_header_lacks_or_repeats(before, header):
    assert read(before + header + GIVEN) == ("Hm.", "", CALL)
    assert read(header + GIVEN) == ("", "", CALL)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('{"path": "a"', {"path": "a"}),
        ('{"n": {"k": 1', {"n": {"k": 1}}),
        ('{"path": "a"<|end|>', {"path": "a"}),
        ('{"path": "a"}}', {"path": "a"}),
        ('{"path": 42}', {"path": "42"}),
        ("{'path': 'a\nb', n: True,}", {"path": "a\nb", "n": True}),
        ("""{"tags": "['a', 'b']"}""", {"tags": ["a", "b"]}),
        (json.dumps(GIVEN), {"path": "a"}),
        (json.dumps({"path": NEXT + FINAL}), {"path": NEXT + FINAL}),
        ("", {}),
    ],
)
def test_sloppy_arguments_are_repaired(body, expected):
    ((name, arguments),) = read(TO_SAVE + body)[2]
    assert (name, json.loads(arguments)) == ("save", expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}Yes.\n\n", ("Hm.", "Yes.\n\n", [])),
        (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{GIVEN}", ("Hm.", GIVEN, [])),
        (f"<|channel|>commentary to=assistant{THOUGHT}{FINAL}Yes.<|end|>", ("Hm.", "Yes.", [])),
        (f"{THOUGHT}{THOUGHT}{COMMENTARY}Wait.{NEXT}{FINAL}Yes.", ("Hm.\n\nHm.", "Wait.\n\nYes.", [])),
        (f"{THOUGHT}{COMMENTARY}I will `save.{NEXT}{TO_SAVE}{GIVEN}", ("Hm.", "I will `save.", CALL)),
        (f"{TO_SAVE}{GIVEN}{NEXT}{TO_SAVE}{GIVEN}", ("", "", CALL * 2)),
        (f"{ANALYSIS}Hm.{TO_SAVE}{GIVEN}", ("Hm.", "", CALL)),
        (f"{ANALYSIS}Hm.{FINAL}Yes.", ("Hm.", "Yes.", [])),
        (f"{ANALYSIS}Hm.<|end|>Yes, it is.", ("Hm.", "Yes, it is.", [])),
        (f"{THOUGHT}<|channel|>final Yes, {{it}} is.", ("Hm.", "Yes, {it} is.", [])),
        (f"{THOUGHT}<|channel|>final?<|message|>Yes.", ("Hm.", "Yes.", [])),
        ("No header at all.", ("", "No header at all.", [])),
        ("<|channel|>commentary to=functions.save_all<|message|>{}", ("", "", [("save_all", "{}")])),
        ("<|channel|>analysis to=python code<|message|>print(1)", ("", "", [("python", "print(1)")])),
        ('<|channel|>commentary to=functions.patch<|message|>+ "a"\n', ("", "", [("patch", '+ "a"\n')])),
        ('<|channel|>commentary to=functions.patch<|message|>{"input": "a\\n"}', ("", "", [("patch", "a\n")])),
    ],
)
def test_messages_are_sorted_by_channel_and_recipient(text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        f"Write `{TO_SAVE}{GIVEN}` to call it.",
        f"So:\n```\n{THOUGHT}{TO_SAVE}{GIVEN}\n```\nThat is all.",
        f"End it with <|end|> after <|message|>, to=functions.save {GIVEN}",
    ],
)
def test_markup_that_is_only_mentioned_stays_text(text):
    assert read(THOUGHT + FINAL + text) == ("Hm.", text, [])


def test_a_call_that_the_model_goes_on_thinking_about_stays_reasoning():
    thought = f"I could write {TO_SAVE}{GIVEN} and `<|end|>`, but no."
    assert read(f"{ANALYSIS}Hm, `<|end|>`.{NEXT}{FINAL}No.") == ("Hm, `<|end|>`.", "No.", [])
    assert read(f"{ANALYSIS}{thought}{NEXT}{FINAL}No.") == (thought, "No.", [])


def test_without_tools_a_call_is_text_and_without_parallel_calls_the_first_ends_the_reply():
    assert read(THOUGHT + TO_SAVE + GIVEN, tools=()) == ("Hm.", GIVEN, [])
    assert read(f"{TO_SAVE}{GIVEN}{NEXT}{TO_SAVE}{GIVEN}", parallel=False) == ("", "", CALL)


def test_a_truncated_reply_shows_no_markup_and_no_partial_name():
    text = f"{THOUGHT}{COMMENTARY}Wait.{NEXT}<|channel|>commentary to=functions.save_all json<|message|>{GIVEN}"
    for end in range(len(text)):
        reasoning, content, calls = read(text[:end], truncated=True)
        if text[end - 1 : end] != "<":  # A lone `<` is more likely text than markup.
            assert "Hm.".startswith(reasoning) and "Wait.".startswith(content), text[:end]
        assert all(name == "save_all" and GIVEN[:-1].startswith(arguments) for name, arguments in calls), text[:end]


def test_any_text_is_read_alike_however_it_is_divided():
    words = ["<|end|>", "<|start|>", "assistant", "<|channel|>", "analysis", "commentary", "final", "<|message|>", NEXT]
    words += [ANALYSIS, FINAL, TO_SAVE, " to=", "functions.", "patch", "<|constrain|>", "\n```\n", *' \n\n`{}":a<']
    draw = random.Random(0)
    specs = [render(**each)[1] for each in ({}, dict(tools=()), dict(must_call=True), dict(reasoning_prefix="a"))]
    for spec, truncated, _ in itertools.product(specs, (False, True), range(150)):
        text = "".join(draw.choices(words, k=draw.randint(1, 16)))
        assert parse(spec, text, len(text), truncated) == parse(spec, text, draw.randint(1, 4), truncated), text


@pytest.mark.parametrize("opening", [ANALYSIS, f"{FINAL}`", f"{FINAL}```\n"])
@pytest.mark.parametrize("unit", ["<|channel|>final a ", "<|end|> ", f"<|start|>assistant{ANALYSIS}a", f"{FINAL}`"])
def test_parsing_rereads_the_output_only_a_few_times(opening, unit, monkeypatch):
    reread, rewind = [], Scanner.rewind
    monkeypatch.setattr(Scanner, "rewind", lambda self, to: (reread.append(self.position - to), rewind(self, to)))
    parse(render()[1], text := opening + unit * 300 + "a", 7)
    assert sum(reread) < 10 * len(text)


@pytest.mark.parametrize(
    ("settings", "level", "ending"),
    [
        ({}, "medium", ""),
        (dict(effort="minimal"), "low", ""),
        (dict(effort="high"), "high", ""),
        (dict(effort="max"), "high", ""),
        (dict(effort="none"), "low", ANALYSIS + NEXT),
        (dict(thinking=False, effort="high"), "low", ANALYSIS + NEXT),
        (dict(content_prefix="It is"), "low", f"{FINAL}It is"),
        (dict(reasoning_prefix="Let me"), "medium", f"{ANALYSIS}Let me"),
    ],
)
def test_the_effort_and_the_start_of_the_reply_reach_the_prompt(settings, level, ending):
    prompt, _ = render(**settings)
    assert f"\nReasoning: {level}\n" in prompt and prompt.endswith(f"<|message|>?{NEXT}{ending}")


def test_a_continued_message_goes_on_in_its_channel():
    assert read(" so.", content_prefix="It is") == ("", " so.", [])
    assert read(f" see.{NEXT}{FINAL}Yes.", reasoning_prefix="Let me") == (" see.", "Yes.", [])


def test_nothing_of_an_agents_conversation_is_dropped_or_refused():
    calls = [tool_call_entry(name, name, {"path": name}) for name in ("save", "save_all")]
    messages = [
        {"role": "tool", "tool_call_id": "lost", "content": "ORPHAN"},
        {"role": "user", "content": f"Say {NEXT}{FINAL}"},
        {"role": "assistant", "content": "BESIDE", "reasoning_content": "THOUGHT", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "save_all", "content": "SECOND"},
        {"role": "tool", "tool_call_id": "save", "content": "FIRST"},
        {"role": "system", "content": "LATE"},
    ]
    prompt, _ = render(messages)
    parts = ["ORPHAN", f"{ANALYSIS}THOUGHT\n\nBESIDE{NEXT} to=functions.save<", "functions.save to=assistant", "FIRST"]
    parts += [" to=functions.save_all<", "functions.save_all to=assistant", "SECOND", "LATE"]
    assert (places := [prompt.index(each) for each in parts]) == sorted(places)


def test_every_part_of_a_tools_schema_reaches_the_prompt():
    todo = {"type": "object", "properties": {"state": {"enum": ["OPEN"], "description": "NESTED"}}}
    properties = {
        "todos": {"type": "array", "items": todo},
        "level": {"type": "integer", "enum": [17, 23], "default": 17},
        "either": {"oneOf": [{"const": "ONE"}, {"type": "null"}], "default": None},
        "mode": {"type": "string", "enum": ["fast"], "default": None},
        "link": {"$ref": "#/$defs/link"},
        "any": True,
    }
    schema = {"type": "object", "properties": properties, "$defs": {"link": {"const": "DEFINED"}}}
    prompt, _ = render(tools=(Tool("plan", "Two\nlines.", schema), Tool("bare")))
    assert all(each in prompt for each in ("OPEN", "NESTED", "23", "ONE", "fast", "DEFINED", "// Two\n// lines."))


def test_inline_reasoning_is_as_in_llama_cpp_and_is_reasoning_when_it_comes_back():
    spec = render()[1]
    fragments = output_parser_for(spec).finish(f"{THOUGHT}{FINAL}Yes.", truncated=False)
    content = join_text(list(InlineReasoning(spec.reasoning, spec).push(fragments)), "content")
    assert content == "<|channel|>analysis<|message|>Hm.<|end|>Yes."
    result = {"role": "tool", "tool_call_id": "c", "content": "Saved."}
    for calls, after in (({}, QUESTION), ({"tool_calls": [tool_call_entry("c", "save", GIVEN)]}, result)):
        inline, parsed = (
            render([QUESTION, {"role": "assistant", **calls, **texts}, after])[0]
            for texts in ({"content": content}, {"content": "Yes.", "reasoning_content": "Hm."})
        )
        assert inline == parsed
