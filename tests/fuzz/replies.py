"""What a model may write, through the parsers of reasoning and tool calls and the stop strings, cut in any way."""

import functools
import itertools

from fuzz.conversations import KEYWORDS, MARKUP, SCHEMA, reply_of
from fuzz.mutation import parsed, spelled
from support import chat_templates
from tandem.cluster.api.generation.stop_strings import StopFilter
from tandem.cluster.api.protocols.encoding import encode
from tandem.cluster.text.chat.chat_format import Dialect
from tandem.cluster.text.chat.output_parser import ReplyParser, calls_in, joined
from tandem.cluster.text.chat.output_spec import ReplyForm
from tandem.cluster.text.tool_parsers.base import Tool
from tandem.cluster.text.tool_parsers.json_values import arguments_object

WORDS = MARKUP * 2 + KEYWORDS


@functools.cache
def _dialect(family):
    return Dialect(chat_templates.template(family))


def seeds():
    return spelled(
        {"family": family, "options": options, "cut": 3, "stop": 'x"}', "schema": SCHEMA}
        | dict.fromkeys(["text", "more text"], reply_of(family))
        for family in chat_templates.ONE_OF_EACH_SYNTAX
        for options in (1, 3, 12, 48, 65)
    )


def run(data):
    case = parsed(data, family=str, options=int, cut=int, stop=str, schema=dict, text=str, **{"more text": str})
    if case is None or case["family"] not in chat_templates.ONE_OF_EACH_SYNTAX:
        return False
    dialect = _dialect(case["family"])
    parallel, begins_reasoning, strict, cut_short, must_call, answers = (case["options"] >> at & 1 for at in range(6))
    form = ReplyForm(
        reasoning=dialect.reasoning,
        begins_reasoning=bool(begins_reasoning and dialect.reasoning),
        syntax=dialect.syntax,
        tools=(Tool("weather", None, case["schema"], bool(strict), free_form=bool(case["options"] >> 6 & 1)),),
        must_call=bool(must_call),
        parallel=bool(parallel),
        schema={} if answers else None,
    )
    text = (case["text"] + case["more text"]).encode(errors="replace").decode()[:4000]
    size = 1 + case["cut"] % 17
    parts = [text[at : at + size] for at in range(0, len(text), size)]
    assert _read(form, [text], cut_short) == _read(form, parts, cut_short), "the cuts changed what was read"
    if stop := case["stop"]:
        assert _until(stop, parts) == text.partition(stop)[0], "the text did not end at the stop string"
    return True


def _read(form, parts, cut_short):
    parser = ReplyParser(form)
    pieces = [*itertools.chain.from_iterable(map(parser.push, parts)), *parser.finish("", cut_short=bool(cut_short))]
    calls = calls_in(pieces)
    assert all(name for name, _ in calls), "arguments came before any call"
    encode([pieces, [arguments_object(arguments) for _, arguments in calls]])
    return joined(pieces, "reasoning"), joined(pieces, "content"), calls


def _until(stop, parts):
    stops, text = StopFilter((stop,)), ""
    for part in parts:
        text += stops.push(part)
        if stops.stopped:
            return text
    return text + stops.finish()
