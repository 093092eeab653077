"""Tool calls that are JSON objects."""

from collections.abc import Sequence
from typing import Any

from tandem.cluster.text.grammar.builder import GrammarBuilder, any_of, literal
from tandem.cluster.text.grammar.json_schema import Schema, self_contained, simple_properties
from tandem.cluster.text.tool_parsers.base import CallListener, Tool, ToolParser, coercion_schema
from tandem.cluster.text.tool_parsers.json_values import ValueReader, coerce_arguments, python_literal, quoted
from tandem.cluster.text.tool_parsers.scanner import Malformed, Parsing, Scanner, Sink, discard

_ARGUMENT_KEYS = ("arguments", "parameters")


class HermesToolParser(ToolParser):
    """Parses JSON between `<tool_call>` tags, as Hermes, Qwen2.5 and Qwen3 write it."""

    start_tag, end_tag = "<tool_call>", "</tool_call>"
    block_start, end_tags = "{", (end_tag,)

    def read(self, scanner: Scanner, listener: CallListener, bare: bool) -> Parsing[None]:
        yield from _read_object(scanner, listener, self.end_tag, offered_only=bare, needs_arguments=bare)

    def grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        def body(tool: Tool) -> str:
            schema = self_contained(arguments_schema(tool), tool.parameters)
            head = f'\n{{"name": {quoted(tool.name)}, "arguments": '
            return f"{literal(head)} {builder.json(schema, exact=tool.strict, compact=True)}"

        call = builder.add(any_of(map(body, tools)) + literal("}\n" + self.end_tag))
        return f'{call} ("\\n" {literal(self.start_tag)} {call})*' if parallel else call

    def write(self, name: str, arguments: str) -> str:
        return f'{self.start_tag}\n{{"name": {quoted(name)}, "arguments": {arguments}}}\n{self.end_tag}'


class Llama3ToolParser(ToolParser):
    """Parses Llama 3's calls, which have no tags.

    Only a tool's name tells a call from content in JSON. These models are trained to make one call in each turn.
    """

    block_start, end_tags = "{", (";", ",")

    def read(self, scanner: Scanner, listener: CallListener, bare: bool) -> Parsing[None]:
        yield from _read_object(scanner, listener, "", offered_only=True, needs_arguments=bare)
        yield from scanner.skip_all(*self.end_tags)

    def grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        def call(tool: Tool) -> str:
            properties = {"name": {"const": tool.name}, "parameters": arguments_schema(tool)}
            schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
            return builder.json(self_contained(schema | {"type": "object"}, tool.parameters), exact=tool.strict)

        return any_of(map(call, tools))


def arguments_schema(tool: Tool) -> Schema:
    """Return the schema of the arguments. It forbids unlisted parameters unless the tool's schema allows them."""
    listed = "properties" in tool.parameters and simple_properties(tool.parameters, tool.parameters) is not None
    closed: dict[str, Any] = {"additionalProperties": False} if listed else {}
    return closed | tool.parameters | {"type": "object"}


def read_arguments(scanner: Scanner, reader: ValueReader, sink: Sink, schema: Schema | None) -> Parsing[None]:
    yield from scanner.skip()
    if (yield from scanner.peek_marker('"')):  # The arguments are JSON in a string, as in OpenAI's API.
        text = yield from reader.text()
        sink(coerce_arguments(python_literal(text) or text, schema))
    else:
        yield from reader.value(sink, schema=schema)


def _read_object(
    scanner: Scanner, listener: CallListener, end_tag: str, *, offered_only: bool, needs_arguments: bool
) -> Parsing[None]:
    reader = ValueReader(scanner, end_tag)
    has_name = has_arguments = False
    schema: Schema | None = None
    early: list[str] = []  # These arguments came before the name.
    yield from scanner.expect("{")
    while (yield from reader.has_more("}")):
        if has_name and has_arguments and (yield from scanner.peek_marker("<")):  # Models often forget the last brace.
            break
        key = yield from reader.key()
        if key == "name" and not has_name:
            name = yield from reader.text()
            if offered_only and name not in listener.tools:
                raise Malformed
            listener.begin_call(name)
            schema = coercion_schema(listener, name)
            listener.add_arguments(coerce_arguments("".join(early), schema))
            has_name = True
        elif key in _ARGUMENT_KEYS and not has_arguments:
            yield from read_arguments(scanner, reader, listener.add_arguments if has_name else early.append, schema)
            has_arguments = True
        elif offered_only and not has_name and key != "type":
            raise Malformed
        else:
            yield from reader.value(discard)
    if not has_name or (needs_arguments and not has_arguments):
        raise Malformed
    if not has_arguments:
        listener.add_arguments("{}")
    listener.end_call()
