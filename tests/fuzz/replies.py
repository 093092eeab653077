"""Fuzzes the output parser and the stop strings with model output that is divided in any way."""

import itertools

from fuzz.conversations import KEYWORDS, MARKUP, SCHEMA, reply_of
from fuzz.mutation import parsed, spelled
from support.models import chat_templates
from tandem.cluster.api.generation.stop_strings import StopStringFilter
from tandem.cluster.api.protocols.formatting import encode
from tandem.cluster.text.chat.output_parser import OutputParser, join_text, tool_calls_in
from tandem.cluster.text.chat.output_spec import OutputSpec
from tandem.cluster.text.tool_parsers.base import Tool
from tandem.cluster.text.tool_parsers.json_values import parse_arguments

WORDS = MARKUP * 2 + KEYWORDS


def seeds():
    return spelled(
        {"family": family, "options": options, "cut": 3, "stop": 'x"}', "schema": SCHEMA}
        | dict.fromkeys(["text", "more text"], reply_of(family))
        for family in chat_templates.ONE_PER_PARSER
        for options in (1, 3, 12, 48, 65)
    )


def run(data):
    case = parsed(data, family=str, options=int, cut=int, stop=str, schema=dict, text=str, **{"more text": str})
    if case is None or case["family"] not in chat_templates.ONE_PER_PARSER:
        return False
    chat_format = chat_templates.chat_format(case["family"])
    parallel, starts_in_reasoning, strict, truncated, must_call, answers = (
        case["options"] >> at & 1 for at in range(6)
    )
    spec = OutputSpec(
        reasoning=chat_format.reasoning,
        starts_in_reasoning=bool(starts_in_reasoning and chat_format.reasoning),
        tool_parser=chat_format.tool_parser,
        tools=(Tool("weather", None, case["schema"], bool(strict), free_form=bool(case["options"] >> 6 & 1)),),
        must_call=bool(must_call),
        parallel=bool(parallel),
        schema={} if answers else None,
    )
    text = (case["text"] + case["more text"]).encode(errors="replace").decode()[:4000]
    size = 1 + case["cut"] % 17
    parts = [text[at : at + size] for at in range(0, len(text), size)]
    assert _read(spec, [text], truncated) == _read(spec, parts, truncated), "the cuts changed what was read"
    if stop := case["stop"]:
        assert _until(stop, parts) == text.partition(stop)[0], "the text did not end at the stop string"
    return True


def _read(spec, parts, truncated):
    parser = OutputParser(spec)
    fragments = [*itertools.chain.from_iterable(map(parser.push, parts)), *parser.finish("", truncated=bool(truncated))]
    calls = tool_calls_in(fragments)
    assert all(name for name, _ in calls), "arguments came before any call"
    encode([fragments, [parse_arguments(arguments) for _, arguments in calls]])
    return join_text(fragments, "reasoning"), join_text(fragments, "content"), calls


def _until(stop, parts):
    stops, text = StopStringFilter((stop,)), ""
    for part in parts:
        text += stops.push(part)
        if stops.matched:
            return text
    return text + stops.finish()
