"""Any output that a grammar allows parses to what was asked for, and the grammar allows the family's own markup."""

import json
import random

import jsonschema
import pytest
import torch

from support.models import chat_templates
from support.models.chat_templates import ALL_FAMILIES, FAMILIES, ONE_PER_PARSER
from tandem.cluster.text.chat.chat_format import Conversation
from tandem.cluster.text.chat.dialects import output_parser_for
from tandem.cluster.text.chat.output_parser import OutputParser, join_text, tool_calls_in
from tandem.cluster.text.chat.output_spec import build_grammar
from tandem.cluster.text.grammar.json_schema import SchemaError
from tandem.cluster.text.tool_parsers.base import Tool
from tandem.workers.engine.grammar import GrammarCompiler
from tandem.workers.protocol.messages import GrammarVocab, Request


def closed(required, **properties):
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


TEXT = {"type": "string"}
BOOKING = closed(
    ["city", "nights", "room"],
    city=TEXT,
    code={"type": "string", "pattern": "^[A-Z]{2}$"},
    guests={"type": "array", "items": {"$ref": "#/$defs/guest"}},
    nights={"type": "integer", "minimum": 1, "maximum": 30},
    note={"anyOf": [TEXT, {"type": "null"}]},
    room={"enum": ["single", "single-sea", "7"]},
) | {"$defs": {"guest": closed(["name"], child={"$ref": "#/$defs/guest"}, name=TEXT, vip={"type": "boolean"})}}
TOOLS = {"book": Tool("book", "Books.", BOOKING, strict=True), "book_all": Tool("book_all", "", strict=True)}
ANSWER = closed(["say"], say=TEXT, n={"type": "number"})
STAY = {
    "city": 'Zü "rich"\n',
    "guests": [{"child": {"name": "B"}, "name": "A"}],
    "nights": 3,
    "note": None,
    "room": "7",
}


def prepared(name, tools=None, **settings):
    tools = tools or tuple(TOOLS.values())
    template = chat_templates.template(name)
    chat_format, tokenizer = chat_templates.chat_format(name), template.tokenizer
    question = [{"role": "user", "content": "?"}]
    _, spec = chat_format.render(
        Conversation(messages=question, tools=tools, allowed_tools=tools, thinking=True, **settings)
    )
    grammars, pieces = GrammarCompiler(tokenizer.size), tokenizer.visible_pieces(chat_format.marker_tokens)
    grammars.set_vocab(GrammarVocab(pieces, sorted(tokenizer.stop_tokens)))
    asked = Request(id=0, prompt=[0], max_tokens=1, stop_tokens=tokenizer.stop_tokens, grammar=build_grammar(spec))
    return spec, pieces, lambda: grammars.matcher(asked)


def allowed(guide, size):
    logits = torch.zeros(1, size)
    guide.apply_mask(logits, [])
    return logits[0].isfinite().nonzero()[:, 0].tolist()


def wander(name, guide, fragments, draw):
    """Sample an output. The sampling favours tags, because free text would otherwise never end."""
    tokenizer = chat_templates.template(name).tokenizer
    lures = [
        *ALL_FAMILIES[name].markers,
        "</parameter>",
        "</\uff5cDSML\uff5cparameter>",
        "<\uff5cDSML\uff5ctool_calls>",
    ]
    lures += ["<|end|><|start|>assistant"] * (name == "gpt-oss")
    lures = [tokenizer.encode(each, add_special=False) for each in [*lures, '"', "}", "]", ",", "\n", "{", "null"]]
    text, planned = b"", []
    while True:
        options = allowed(guide, len(fragments))
        planned = planned or (list(draw.choice(lures)) if draw.random() < 0.7 else [])
        token, planned = (planned[0], planned[1:]) if planned and planned[0] in options else (draw.choice(options), [])
        assert guide.advance([token]) is None
        if token in tokenizer.stop_tokens:
            return text.decode()
        text += fragments[token]


@pytest.mark.parametrize("settings", [{"must_call": True}, {"schema": ANSWER}, {}], ids=["forced", "schema", "strict"])
@pytest.mark.parametrize("name", [*ONE_PER_PARSER, "gpt-oss"])
def test_random_replies_under_the_grammar_are_valid(name, settings):
    (spec, fragments, new_guide), draw = prepared(name, **settings), random.Random(0)
    for _ in range(5):
        text = wander(name, new_guide(), fragments, draw)
        read = output_parser_for(spec).finish(text, truncated=False)
        for tool, arguments in tool_calls_in(read):
            jsonschema.validate(json.loads(arguments), TOOLS[tool].parameters)
        if tool_calls_in(read):
            assert not settings or not join_text(read, "content"), text
        elif settings:
            assert not spec.must_call, text
            jsonschema.validate(json.loads(join_text(read, "content")), ANSWER)


@pytest.mark.parametrize("settings", [{"must_call": True}, {"schema": ANSWER}, {}], ids=["forced", "schema", "strict"])
@pytest.mark.parametrize("name", ONE_PER_PARSER)
def test_the_templates_own_markup_passes_and_a_wrong_value_does_not(name, settings):
    spec, fragments, new_guide = prepared(name, **settings)

    def passes(*calls, content=""):
        *tokens, stop = chat_templates.reply_tokens(
            name, [each.for_template() for each in spec.tools], "So.", content, calls
        )
        guide = new_guide()
        return guide.advance(tokens) is None and stop in allowed(guide, len(fragments))

    # Gemma's template spells null as Python does.
    stay = {key: value for key, value in STAY.items() if value is not None or name != "gemma4"}
    assert passes(*[("book", stay), ("book_all", {})][: 1 + FAMILIES[name].parallel])
    if settings:
        assert passes(content='{"say": "<b>"}') == (not spec.must_call)
    assert passes(content="Hello.") == (not settings)
    for wrong in [{"nights": 31}, {"room": "suite"}, {"guests": [{}]}, {"pets": 1}]:
        assert not passes(("book", stay | wrong))
    assert not passes(("cancel", {}))


@pytest.mark.parametrize("name", ONE_PER_PARSER)
@pytest.mark.parametrize(
    "parameters",
    [
        closed(["tags"], tags={"type": "array", "uniqueItems": True}),
        closed(["at"], at={"type": "string", "format": "colour"}),
        closed(["pattern"], pattern={"type": "string", "pattern": "^(?!a)"}),
    ],
)
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(name, parameters):
    with pytest.raises(SchemaError, match=r"uniqueItems|colour|look-around"):
        prepared(name, (Tool("f", "", parameters, strict=True),), must_call=True)
    spec, fragments, new_guide = prepared(name, (Tool("f", "", parameters),), must_call=True, parallel=False)
    text = wander(name, new_guide(), fragments, random.Random(0))
    ((_, arguments),) = tool_calls_in(OutputParser(spec).finish(text, truncated=False))
    assert list(json.loads(arguments)) == parameters["required"]


def test_zods_record_is_enforced_and_a_constant_that_looks_like_one_is_kept():
    names = {"propertyNames": TEXT}
    record = {"type": "object", "additionalProperties": {"const": names}} | names
    _, _, new_guide = prepared("qwen3", schema=record)
    for value, valid in [(names, True), ({}, False)]:
        *tokens, _ = chat_templates.reply_tokens("qwen3", None, "So.", json.dumps({"a": value}))
        assert (new_guide().advance(tokens) is None) == valid


@pytest.mark.parametrize("settings", [{"must_call": True}, {"schema": ANSWER}, {}], ids=["forced", "schema", "strict"])
def test_harmonys_own_markup_passes_and_a_wrong_value_does_not(settings):
    (_, fragments, new_guide), tokenizer = prepared("gpt-oss", **settings), chat_templates.template("gpt-oss").tokenizer

    def passes(text):
        guide, tokens = new_guide(), tokenizer.encode(text, add_special=False)
        return guide.advance(tokens) is None and tokenizer.stop_tokens <= set(allowed(guide, len(fragments)))

    thought, preamble = (
        f"<|channel|>{each}<|message|>So.<|end|><|start|>assistant" for each in ("analysis", "commentary")
    )
    header = "<|channel|>commentary to=functions.book <|constrain|>json<|message|>"
    assert passes(thought + header + json.dumps(STAY, ensure_ascii=False, separators=(",", ":")))
    assert passes(" to=functions.book_all<|channel|>commentary json<|message|>{}")
    assert not passes(thought + header + json.dumps(STAY | {"nights": 31}, ensure_ascii=False))
    assert not passes(thought + "<|channel|>commentary to=functions.other<|message|>{}") and not passes(thought)
    assert passes(thought + '<|channel|>final <|constrain|>json<|message|>{"say": ""}') == ("schema" in settings)
    assert passes(f"{thought}{preamble}<|channel|>final<|message|>Hello.") == (not settings)
