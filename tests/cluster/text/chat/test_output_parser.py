"""A malformed call is read as the call that was meant, and text that only looks like a call stays text."""

import itertools
import json
import random

import pytest

from support.models import chat_templates
from support.models.chat_templates import ONE_PER_PARSER
from tandem.cluster.text.chat.chat_format import Conversation
from tandem.cluster.text.chat.output_parser import OutputParser, join_text, tool_calls_in
from tandem.cluster.text.tool_parsers.base import Tool
from tandem.cluster.text.tool_parsers.scanner import Scanner

TEXT = {"type": "string"}
SAVE = Tool("save", "Saves.", {"type": "object", "properties": {"path": TEXT, "tags": {"type": "array"}, "text": TEXT}})
GIVEN = {"path": "a.txt", "text": "hi"}
CALL = [("save", GIVEN)]

DSML = "\uff5cDSML\uff5c"
WRAPPERS = {
    "llama3.1": ("", ""),
    "qwen3": ("<tool_call>", "</tool_call>"),
    "qwen3.5": ("<tool_call>", "</tool_call>"),
    "gemma4": ("<|tool_call>", "<tool_call|>"),
    "deepseek4": (f"<{DSML}tool_calls>", f"</{DSML}tool_calls>"),
}
INNER_CLOSERS = {"qwen3.5": ("</parameter>", "</function>"), "deepseek4": (f"</{DSML}parameter>", f"</{DSML}invoke>")}
THOUGHTS = {  # These follow the prompt when thinking is on.
    "qwen3": ("<think>\n", "</think>"),
    "qwen3.5": ("", "</think>"),
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "deepseek4": ("", "</think>"),
}


def written(name, arguments=GIVEN, tool="save"):
    """Return one call as the family's own template writes it."""
    tokens = chat_templates.reply_tokens(name, [SAVE.for_template()], "", "", [(tool, arguments)])
    text = chat_templates.template(name).tokenizer.decode(tokens[:-1], keep_special=True)
    return text[text.index(WRAPPERS[name][0]) :]


def block(name, **options):
    start_tag, end_tag = WRAPPERS[name]
    return written(name, **options).removeprefix(start_tag).removesuffix(end_tag).strip()


def parser_of(name, tools=(SAVE,), thinking=False):
    conversation = Conversation(
        messages=[{"role": "user", "content": "?"}], tools=tools, allowed_tools=tools, thinking=thinking
    )
    return OutputParser(chat_templates.chat_format(name).render(conversation)[1])


def read(name, text, truncated=False, **settings):
    """Parse the text whole, by single characters and by five characters. All three results must agree."""
    results = []
    for size in (len(text), 1, 5):
        parser = parser_of(name, **settings)
        fragments = [piece for at in range(0, len(text), size) for piece in parser.push(text[at : at + size])]
        fragments += parser.finish("", truncated=truncated)
        results.append((join_text(fragments, "reasoning"), join_text(fragments, "content"), tool_calls_in(fragments)))
    assert results[0] == results[1] == results[2]
    reasoning, content, calls = results[0]
    return reasoning, content, [(tool, given if truncated else json.loads(given)) for tool, given in calls]


@pytest.mark.parametrize("name", INNER_CLOSERS)
@pytest.mark.parametrize("copies", list(itertools.product(range(3), repeat=4)), ids=str)
def test_any_closing_tag_may_be_missing_or_repeated(name, copies):
    parameter_end, call_end = INNER_CLOSERS[name]
    first, second, _ = written(name).replace("\n" + parameter_end, parameter_end).split(parameter_end)
    ends = [("\n" if name == "qwen3.5" else "") + parameter_end] * 2 + ["\n" + call_end, "\n" + WRAPPERS[name][1]]
    a, b, c, d = (end * min(n, 1) + ("\n" + end.strip()) * (n - 1) for end, n in zip(ends, copies, strict=True))
    text = first + a + second + b + c + d
    if any(copies[1:]):
        assert read(name, text) == ("", "", CALL)
        assert read(name, f"{text}\n{written(name)}") == ("", "", CALL * 2)
    else:  # Nothing shows that the last value is whole.
        assert tool_calls_in(parser_of(name).finish(text, truncated=False)) == [("save", json.dumps(GIVEN)[:-2])]


@pytest.mark.parametrize("name", ONE_PER_PARSER)
@pytest.mark.parametrize(
    "value",
    [
        "End it with </parameter> or </function>.",
        "It ends in </parameter></function> as a rule.",
        "It ends in </parameter>",
        "<parameter>x</parameter>",
        "a\n</function>\n</tool_call>",
        "a\n</function>\n</tool_call>\nUse <function=save> and <parameter=path>.",
        f"a\n</{DSML}invoke>\n</{DSML}tool_calls>\nb",
        "a\n<parameter=other>\nb\n<parameter=path>\nc",
        "f(a,path:1,tags:",
        "}<tool_call|> ends it",
        "\n",
        "",
    ],
)
def test_tags_in_a_value_are_text(name, value):
    given = {"path": "a", "text": value}
    assert read(name, written(name, given) + "\n" + written(name)) == ("", "", [("save", given), *CALL])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "qwen3.5",
            "<tool_call><function=save><parameter=path>a.txt</parameter><parameter=text>hi</parameter></function>",
        ),
        (
            "qwen3.5",
            "<function=save>\n<parameter=path>a.txt</parameter>\n</parameter>\n<parameter=text>hi</function></tool_call>",
        ),
        (
            "qwen3.5",
            "<function=save>\n<parameter=path>\na.txt</parameter>\n<parameter=text>\nhi</parameter></function>",
        ),
        ("gemma4", '<|tool_call>call:save{path:<|"|>a.txt,text:<|"|>hi<|"|>}<tool_call|>'),
        ("gemma4", '<|tool_call>call:save{path:<|"|>a.txt<|"|><|"|>,text:<|"|>hi}<tool_call|><tool_call|>'),
        ("gemma4", '<|tool_call>call:save{path:<|"|>a.txt<|"|>,text:<|"|>hi<|"|><tool_call|>'),
        ("qwen3", '<tool_call>{"name": "save", "arguments": {"path": "a.txt", "text": "hi"\n</tool_call>'),
        ("qwen3", '<tool_call>{"name": "save", "arguments": {"path": "a.txt", "text": "hi"}}}</tool_call></tool_call>'),
        ("qwen3", "<tool_call>{'name': 'save', 'arguments': {'path': 'a.txt', 'text': 'h\\x69'}}</tool_call>"),
        ("qwen3", "<tool_call>{\"name\": \"save\", \"arguments\": \"{'path': 'a.txt', 'text': 'hi'}\"}</tool_call>"),
    ],
)
def test_other_malformed_calls_are_repaired(name, text):
    assert read(name, text) == ("", "", CALL)


def test_a_windows_path_in_json_keeps_its_backslash():
    text = '<tool_call>{"name": "save", "arguments": {"path": "C:\\users\\u00e9"}}</tool_call>'
    assert read("qwen3", text) == ("", "", [("save", {"path": "C:\\usersé"})])


@pytest.mark.parametrize("name", ONE_PER_PARSER)
@pytest.mark.parametrize("closed", [False, True])
def test_a_block_without_its_start_tag_is_a_call(name, closed):
    text = f"Saving.\n\n{block(name)}\n" + WRAPPERS[name][1] * closed
    assert read(name, text) == ("", "Saving.", CALL)
    after = "Done." if WRAPPERS[name][0] else ""
    text = f"```\nx\n```\n{block(name)}\n{block(name)}\n{after}"
    assert read(name, text) == ("", f"```\nx\n```\n{after}".strip(), CALL * 2)


@pytest.mark.parametrize("copies", [1, 2])
def test_llamas_json_inside_prose_is_an_example(copies):
    text = "Here is an example:\n" + (written("llama3.1") + "\n") * copies + "You could send that."
    assert read("llama3.1", text) == ("", text, [])
    assert read("llama3.1", text + "\n" + written("llama3.1")) == ("", text, CALL)


@pytest.mark.parametrize("name", ONE_PER_PARSER)
def test_text_after_a_call_without_its_end_tag_is_kept(name):
    assert read(name, written(name).removesuffix(WRAPPERS[name][1]) + "\nDone.") == ("", "Done.", CALL)


@pytest.mark.parametrize("name", ONE_PER_PARSER)
def test_a_mention_stays_whole_in_the_content(name):
    start_tag, end_tag = WRAPPERS[name]
    for text in [
        "Write <function=save> to begin.",
        f"Write {start_tag}<function=save> to begin.",
        f"Write {start_tag} and then {end_tag} around it.",
        f"{start_tag} is the tag.",
        f"{start_tag} opens a call and {end_tag} closes it.",
        f"The format is:\n{start_tag}\nyour call\n{end_tag}\nOK?",
        f"Write `x {written(name)} y` or `{written(name)}` or ``a ` {written(name)} ``.",
        f"1. ```\n{block(name)}\n```",
        f"- ```xml\n  {written(name)}\n  more\n  ```\nOr:\n```\n{written(name)}\nmore```",
        f"So:\n```\n{written(name, {'text': '```'})}\nor\n{written(name)}\n```\n" * 20 + "See?",
        f"Write {block(name)} to save.",
        f"So:\n```xml\n{block(name)}\n```",
        f"So:\n````\n```\n{block(name)}\n````\nSee?",
        f"So:\n~~~\n{written(name)}\n~~~",
        f"Write `{written(name)}` to save.",
        f"So:\n{block(name, tool='other')}\n{end_tag}",
        f"So:\n{block(name).partition('hi')[0]}",
        'So:\n{"name": "save"}',
    ]:
        assert read(name, text) == ("", text, [])
    for text in (written(name), block(name)):
        assert read(name, text, tools=()) == ("", text, [])


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_fence_left_open_does_not_hide_the_last_calls(name):
    assert read(name, f"```\nx\n{written(name)}{written(name)}") == ("", "```\nx", CALL * 2)


@pytest.mark.parametrize("name", THOUGHTS)
@pytest.mark.parametrize(
    "before", ["I will edit `a.txt`", "``a`b``", "A ` b ", "```\nx\n", "```py\nx```\n", "```\nx```", "```\nx\n```"]
)
@pytest.mark.parametrize("after", ["OK", "See `b`.", "Then:\n```\ny\n```", "```py\ny\n```"])
def test_code_that_does_not_enclose_a_call_does_not_hide_it(name, before, after):
    assert read(name, f"{before}{written(name)}\n{after}") == ("", before + after, CALL)


@pytest.mark.parametrize("name", INNER_CLOSERS)
def test_a_parameter_tag_inside_an_unclosed_value(name):
    end_tag = INNER_CLOSERS[name][0]
    given = {"path": "a.txt", "mode": "w"}
    unclosed = written(name, given).replace("\n" + end_tag, end_tag).replace(end_tag, "", 1)
    assert read(name, unclosed) == ("", "", [("save", given)])
    tag = written(name).partition("a.txt")[0].strip().rpartition("\n")[2]
    for text in (f"See:\n{tag}\nx", f"See:\n{tag}\nx\n{end_tag}\nend", f"See:\n{tag}\nx\n{end_tag}"):
        given = {"text": text, "path": "doc.md"}
        assert read(name, written(name, given)) == ("", "", [("save", given)])


@pytest.mark.parametrize("gap", ["", "\n"])
def test_an_end_tag_on_the_values_line_may_be_repeated(gap):
    assert read("qwen3.5", written("qwen3.5").replace("a.txt\n", "a.txt</parameter>" + gap)) == ("", "", CALL)


@pytest.mark.parametrize("name", ONE_PER_PARSER)
def test_values_are_coerced_to_the_schema_in_every_markup(name):
    for given, meant in [
        ({"path": 42, "tags": "['a', 'b']"}, {"path": "42", "tags": ["a", "b"]}),
        ({"path": "['a']", "tags": '["a"]'}, {"path": "['a']", "tags": ["a"]}),
        ({"tags": "a, b", "other": 42}, {"tags": "a, b", "other": 42}),
    ]:
        assert read(name, written(name, given)) == ("", "", [("save", meant)])
    either = (Tool("save", "", {"type": "object", "additionalProperties": {"type": ["string", "integer", "array"]}}),)
    given = {"a": 42, "b": "['a']", "c": ["a"]}
    assert read(name, written(name, given), tools=either) == ("", "", [("save", given)])
    begun = written(name, {"text": "word " * 50 + "end"}).partition("end")[0]
    assert join_text(parser_of(name).push(begun), "arguments").count("word") == 50


@pytest.mark.parametrize(
    "body", ['"arguments": {"path": 1.10}, "name": "save"', '"name": "save", "arguments": "{\\"path\\": 1.10}"']
)
def test_early_or_quoted_arguments_are_coerced_too(body):
    assert read("qwen3", f"<tool_call>{{{body}}}</tool_call>") == ("", "", [("save", {"path": "1.10"})])


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_call_ends_the_reasoning(name):
    start, end = THOUGHTS[name]
    for call in (written(name), block(name), written(name) + end):
        assert read(name, f"{start}Hm.\n\n{call}", thinking=True) == ("Hm.", "", CALL)
    assert read(name, f"{start}Hm.{written(name)}\nDone.", thinking=True) == ("Hm.", "Done.", CALL)
    cut = read(name, f"{start}Hm.{written(name).partition('.txt')[0]}", thinking=True, truncated=True)
    assert cut == ("Hm.", "", [("save", '{"path": "a')])


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_mentioned_or_tentative_call_stays_in_the_reasoning(name):
    (start, end), start_tag = THOUGHTS[name], WRAPPERS[name][0]
    for thought in [
        f"A {start_tag} block is not needed.",
        f"It begins {written(name).partition('.txt')[0]} and so on.",
        f"I could write {written(name)} but I will not.",
        f"I could write\n{block(name)}\nbut no {start_tag} is needed.",
    ]:
        assert read(name, f"{start}{thought}{end}Done.", thinking=True) == (thought, "Done.", [])
    assert read(name, start + written(name) + end + written(name), thinking=True) == (written(name), "", CALL)


@pytest.mark.parametrize("name", THOUGHTS)
@pytest.mark.parametrize("tools", [(), (SAVE,)])
def test_a_reasoning_block_at_the_start_is_never_content(name, tools):
    start, end = THOUGHTS[name][0] or "<think>", THOUGHTS[name][1]
    assert read(name, f"{start}{end}Done.", tools=tools) == ("", "Done.", [])
    assert read(name, f"\n{start}Hm.{end}\n\nDone.", tools=tools) == ("Hm.", "Done.", [])
    assert read(name, f"{end}{start}{end}Done.", tools=tools, thinking=True) == ("", "Done.", [])


NULL, LIST = {"type": "null"}, {"type": "array"}
DEFINITIONS = {"id": {"oneOf": [TEXT, NULL]}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, TEXT]}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"oneOf": [TEXT, NULL]}, "42", "42"),
        ({"oneOf": [TEXT, NULL]}, "null", None),
        ({"oneOf": [TEXT, {"type": "number"}]}, "42", 42),
        ({"anyOf": [TEXT, {"type": "integer"}], "minLength": 1}, "4.5", "4.5"),
        ({"allOf": [{"minLength": 1}, {"$ref": "#/$defs/id"}]}, "42", "42"),
        ({"$ref": "#/$defs/id", "maxLength": 9}, "true", "true"),
        ({"$ref": "#/$defs/id/oneOf/0"}, "42", "42"),
        ({"$ref": "#/$defs/loop"}, "42", "42"),
        ({"type": ["string", "integer"], "allOf": [TEXT]}, "42", "42"),
        ({"oneOf": [{"const": "1"}, {"const": "2"}]}, "1", "1"),
        ({"anyOf": [TEXT, {}]}, "42", 42),
        (LIST, "['a', 'b']", ["a", "b"]),
        ({"oneOf": [{"type": "object"}, NULL]}, "{'a': (True, None, -1.5)}", {"a": [True, None, -1.5]}),
        (LIST, "[print('run')]", "[print('run')]"),
        (LIST, "['\\ud83d', 1e999, {1}]", "['\\ud83d', 1e999, {1}]"),
        (LIST, "[" * 999, "[" * 999),
        (TEXT, "['a']", "['a']"),
        ({"anyOf": [TEXT, LIST]}, "['a']", "['a']"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_the_schema_gives_the_type_where_the_markup_does_not(schema, text, value):
    plain = {"properties": {"key": schema}}
    for root in (plain, {"oneOf": [{"properties": {}}, {"allOf": [plain]}]}, {"additionalProperties": schema}):
        tools = (Tool("save", "", root | {"type": "object", "$defs": DEFINITIONS}),)
        for name in INNER_CLOSERS:
            call = written(name, {"key": text}).replace(' string="true"', "")
            assert read(name, call, tools=tools) == ("", "", [("save", {"key": value})])


@pytest.mark.parametrize("name", ONE_PER_PARSER)
def test_a_damaged_call_is_read_as_the_well_formed_one(name):
    draw, (start_tag, end_tag) = random.Random(13), WRAPPERS[name]
    words = ["a", "é🦙", "42", " ", "\n", '"', "'", "\\", "<", "}", ",", "```", "x </function> y", "x </parameter> y"]

    def damaged(given):
        text = written(name, given)
        if "tags" in given and draw.random() < 0.5:
            spelled = '[<|"|>x<|"|>,1]' if name == "gemma4" else '["x", 1]'
            assert spelled in text
            text = text.replace(spelled, repr(given["tags"]))
        bare = draw.random() < 0.4
        if name in INNER_CLOSERS:
            tag = INNER_CLOSERS[name][0]
            whole = ("\n" if name == "qwen3.5" else "") + tag + "\n"
            *parts, last = text.split(whole)
            text = "".join(part + draw.choice([whole, "\n", f"{whole}{tag}\n"]) for part in parts) + last
        text = text.removesuffix(end_tag) + end_tag * draw.randrange(3)
        return text.removeprefix(start_tag).lstrip() if bare else text

    for _ in range(150):
        values = {key: "".join(draw.choices(words, k=draw.randrange(5))) for key in GIVEN} | {"tags": ["x", 1]}
        calls = [{key: values[key] for key in draw.sample(sorted(values), draw.randrange(4))} for _ in range(2)]
        calls, thinking = calls[: draw.randint(1, 2)], name in THOUGHTS and draw.random() < 0.5
        lead = THOUGHTS[name][0] + "Hm.\n" if thinking else "Saving.\n\n"
        text = lead + "\n".join(map(damaged, calls))
        expected = ("Hm.", "") if thinking else ("", "Saving.")
        assert read(name, text, thinking=thinking) == (*expected, [("save", given) for given in calls]), text


@pytest.mark.parametrize("name", ONE_PER_PARSER)
@pytest.mark.parametrize("thinking", [False, True])
def test_false_starts_are_reread_a_bounded_number_of_times(name, thinking, monkeypatch):
    reread, rewind = [], Scanner.rewind
    monkeypatch.setattr(Scanner, "rewind", lambda self, to: (reread.append(self.position - to), rewind(self, to)))
    call, draw = written(name), random.Random(13)
    cuts = [sorted(draw.sample(range(len(call)), 2)) for _ in range(4)]
    units = [call[:end] for _, end in cuts] + ["\n" + block(name)[:end] for _, end in cuts]
    for unit in [
        *units,
        *(call[start:end] for start, end in cuts),
        "\n" + block(name).partition("hi")[0],
        call + "x",
        "`" + call,
        f"```\n{call}\nx\n```\n",
        f"`x {call} y` ",
        "\n<parameter=other>\nx",
    ]:
        for lead in ("", call.partition("hi")[0]):
            text = THOUGHTS.get(name, [""])[0] * thinking + lead + unit * 150
            reread.clear()
            parser_of(name, thinking=thinking).finish(text, truncated=False)
            assert sum(reread) < 30 * len(text), unit
