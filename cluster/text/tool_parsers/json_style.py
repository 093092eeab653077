"""Calls that are JSON objects: Llama 3's bare ones, and the tagged ones of Qwen2.5, Qwen3 and Hermes."""

from collections.abc import Sequence
from typing import Any

from tandem.cluster.text.grammar.builder import Rules, either, literal
from tandem.cluster.text.grammar.json_schema import Schema, plain_members, standing_alone
from tandem.cluster.text.tool_parsers.base import CallSyntax, Listener, Tool, schema_to_fit
from tandem.cluster.text.tool_parsers.json_values import ValueReader, fitted_arguments, python_literal, quoted
from tandem.cluster.text.tool_parsers.scanner import Malformed, Reading, Scanner, discard

_ARGUMENT_KEYS = ("arguments", "parameters")


class TaggedJson(CallSyntax):
    opener, closer = "<tool_call>", "</tool_call>"
    block_start, closers = "{", (closer,)

    def read(self, scanner: Scanner, listener: Listener, bare: bool) -> Reading[None]:
        yield from _read_object(scanner, listener, self.closer, offered_only=bare, needs_arguments=bare)

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        def body(tool: Tool) -> str:
            schema = standing_alone(_arguments_schema(tool), tool.parameters)
            head = f'\n{{"name": {quoted(tool.name)}, "arguments": '
            return f"{literal(head)} {rules.json(schema, exact=tool.strict, tight=True)}"

        call = rules.add(either(map(body, tools)) + literal("}\n" + self.closer))
        return f'{call} ("\\n" {literal(self.opener)} {call})*' if parallel else call

    def write(self, name: str, arguments: str) -> str:
        return f'{self.opener}\n{{"name": {quoted(name)}, "arguments": {arguments}}}\n{self.closer}'


class BareJson(CallSyntax):
    """Only a tool's name tells a call from an answer in JSON. These models are trained to make one call a turn."""

    block_start, closers = "{", (";", ",")

    def read(self, scanner: Scanner, listener: Listener, bare: bool) -> Reading[None]:
        yield from _read_object(scanner, listener, "", offered_only=True, needs_arguments=bare)
        yield from scanner.skip_all(*self.closers)

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        def call(tool: Tool) -> str:
            properties = {"name": {"const": tool.name}, "parameters": _arguments_schema(tool)}
            schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
            return rules.json(standing_alone(schema | {"type": "object"}, tool.parameters), exact=tool.strict)

        return either(map(call, tools))


def _arguments_schema(tool: Tool) -> Schema:
    """A model is not left to invent parameters, unless the schema invites it."""
    listed = "properties" in tool.parameters and plain_members(tool.parameters, tool.parameters) is not None
    closed: dict[str, Any] = {"additionalProperties": False} if listed else {}
    return closed | tool.parameters | {"type": "object"}


def _read_object(
    scanner: Scanner, listener: Listener, closer: str, *, offered_only: bool, needs_arguments: bool
) -> Reading[None]:
    reader = ValueReader(scanner, closer)
    named = argued = False
    schema: Schema | None = None
    early: list[str] = []  # arguments that come before the name
    yield from scanner.expect("{")
    while (yield from reader.has_more("}")):
        if named and argued and (yield from scanner.peek("<")):  # The last brace is often forgotten.
            break
        key = yield from reader.key()
        if key == "name" and not named:
            name = yield from reader.text()
            if offered_only and name not in listener.tools:
                raise Malformed
            listener.begin_call(name)
            schema = schema_to_fit(listener, name)
            listener.add_arguments(fitted_arguments("".join(early), schema))
            named = True
        elif key in _ARGUMENT_KEYS and not argued:
            sink = listener.add_arguments if named else early.append
            yield from scanner.skip()
            if (yield from scanner.peek('"')):  # JSON in a string, as the API has it
                text = yield from reader.text()
                sink(fitted_arguments(python_literal(text) or text, schema))
            else:
                yield from reader.value(sink, schema=schema)
            argued = True
        elif offered_only and not named and key != "type":
            raise Malformed
        else:
            yield from reader.value(discard)
    if not named or (needs_arguments and not argued):
        raise Malformed
    if not argued:
        listener.add_arguments("{}")
    listener.end_call()
