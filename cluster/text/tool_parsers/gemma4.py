"""Gemma 4's tool calls. They resemble JSON, but keys are bare, and strings lie unescaped between quote tokens."""

import re
from collections.abc import Sequence
from typing import Any

from tandem.cluster.text.grammar import json_schema
from tandem.cluster.text.grammar.builder import GrammarBuilder, any_of, literal
from tandem.cluster.text.tool_parsers.base import CallListener, Tool, ToolParser, coercion_schema
from tandem.cluster.text.tool_parsers.json_values import ValueReader, escaping, quoted
from tandem.cluster.text.tool_parsers.scanner import Malformed, Parsing, Scanner, Sink, discard

_QUOTE = '<|"|>'
_BARE_KEY = re.compile(r"[\w.$-]+")
_MAX_DEPTH = 16  # Deeper values are written as JSON.


class Gemma4ToolParser(ToolParser):
    start_tag, end_tag = "<|tool_call>", "<tool_call|>"
    block_start, end_tags = "call:", (end_tag,)
    inner_markers = (_QUOTE,)

    def read(self, scanner: Scanner, listener: CallListener, bare: bool) -> Parsing[None]:
        yield from scanner.expect(self.block_start)
        parts: list[str] = []
        if (yield from scanner.read_until(parts.append, "{", "\n", "<")) != "{":
            raise Malformed
        name = "".join(parts).strip()
        listener.begin_call(name)
        keys = json_schema.property_names(listener.tools.get(name, Tool(name)).parameters)
        values = _ValueReader(scanner, None if listener.constrained else keys)
        yield from values.value(listener.add_arguments, schema=coercion_schema(listener, name))
        listener.end_call()

    def grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        bodies = (f'"call:" {literal(tool.name)} {_ValueGrammar(builder, tool).arguments()}' for tool in tools)
        call = builder.add(any_of(bodies) + literal(self.end_tag))
        return f"{call} ({literal(self.start_tag)} {call})*" if parallel else call


class _ValueReader(ValueReader):
    """Reads Gemma's values. If it is given the tool's `keys`, it repairs a missing or repeated quote token."""

    quotes = (*ValueReader.quotes, _QUOTE)

    def __init__(self, scanner: Scanner, keys: set[str] | None) -> None:
        super().__init__(scanner, Gemma4ToolParser.end_tag)
        self._keys = None if keys is None else tuple(f",{key}:" for key in keys)

    def _inside_string(self, sink: Sink, quote: str) -> Parsing[None]:
        if quote != _QUOTE:
            yield from super()._inside_string(sink, quote)
        elif self._keys is None:
            yield from self._scanner.read_through(escaping(sink), _QUOTE)
        else:
            yield from self._read_repairing(escaping(sink), self._keys)

    def _read_repairing(self, sink: Sink, keys: tuple[str, ...]) -> Parsing[None]:
        scanner = self._scanner
        while (found := (yield from scanner.read_until(sink, _QUOTE, ",", "}" + Gemma4ToolParser.end_tag))) != _QUOTE:
            if found is None:
                raise Malformed
            if found == "," and not (yield from scanner.peek(*keys)):
                sink((yield from scanner.read(1)))
            elif (held := (yield from self._text_before_closing_quote())) is None:
                return
            else:
                sink(held)
        while (yield from scanner.accept(_QUOTE)):
            pass

    def _text_before_closing_quote(self) -> Parsing[str | None]:
        """Decide whether text that looks like the call's structure is still part of the string.

        It is if the next quote token closes a string. Return that text, or None if the string has ended.
        """
        scanner, start = self._scanner, self._scanner.position
        if (yield from scanner.read_until(discard, _QUOTE)):
            held = scanner.text_since(start)
            yield from scanner.accept(_QUOTE)
            yield from scanner.skip()
            may_open = held.rstrip().endswith((":", "[", ","))
            if not may_open or (yield from scanner.peek(",", "}", "]")):
                scanner.rewind(start + len(held))
                return held
        elif scanner.truncated or Gemma4ToolParser.end_tag not in scanner.text_since(start):
            raise Malformed
        scanner.rewind(start)
        return None


class _ValueGrammar:
    """The grammar of a tool's arguments.

    Simple strings, objects and arrays use Gemma's notation. Other values are JSON, which the reader also accepts.
    """

    def __init__(self, builder: GrammarBuilder, tool: Tool) -> None:
        self._builder, self._root, self._exact = builder, tool.parameters, tool.strict
        self._known: dict[int, str] = {}  # Rules are keyed by `id(schema)`, because references may form a cycle.

    def arguments(self) -> str:
        props = json_schema.simple_properties(self._root, self._root)
        return self._json({"type": "object", "allOf": [self._root]}) if props is None else self._object(props, 0)

    def _value(self, schema: Any, depth: int) -> str:
        if id(schema) not in self._known:
            name = self._known[id(schema)] = self._builder.reserve()
            own = self._native_rule(schema, depth) if depth < _MAX_DEPTH else None
            self._builder.define(name, own or self._json({"allOf": [schema]}))
        return self._known[id(schema)]

    def _native_rule(self, schema: Any, depth: int) -> str | None:
        options = json_schema.alternatives(schema, self._root)
        others = [each for each in options if each != {"type": "null"}]
        if strings := json_schema.simple_strings(schema, self._root, _QUOTE[0]):
            if strings.choices is None:
                body = f"{literal(_QUOTE)} {self._builder.text_through(_QUOTE)}"
            else:
                body = any_of(literal(_QUOTE + choice + _QUOTE) for choice in strings.choices)
        elif len(others) != 1:
            return None
        elif (props := json_schema.simple_properties(others[0], self._root)) is not None:
            body = self._object(props, depth)
        elif others[0].keys() == {"type", "items"} and others[0]["type"] == "array":
            item = self._value(others[0]["items"], depth + 1)
            body = f'"[" ({item} ("," {item})*)? "]"'
        else:
            return None
        return body if others == options else f'{body} | "null"'

    def _object(self, props: list[json_schema.Property], depth: int) -> str:
        """Return the rule for an object, with keys in the template's order.

        The rule is built from the last key, because a key needs a comma only if another came before it.
        """
        first = later = '""'
        for prop in sorted(props, key=lambda prop: prop.key.lower(), reverse=True):
            key = prop.key if _BARE_KEY.fullmatch(prop.key) else quoted(prop.key)
            pair = f"{literal(key + ':')} {self._value(prop.schema, depth + 1)}"
            first = self._builder.add(f"{pair} {later}" + ("" if prop.required else f" | {first}"))
            later = self._builder.add(f'("," {pair}){"" if prop.required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _json(self, schema: dict[str, Any]) -> str:
        return self._builder.json(json_schema.self_contained(schema, self._root), exact=self._exact, compact=True)
