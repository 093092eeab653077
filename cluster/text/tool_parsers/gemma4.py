"""Gemma 4's calls, which are like JSON with bare keys and with strings that are fenced rather than escaped."""

import re
from collections.abc import Sequence
from typing import Any

from tandem.cluster.text.grammar.builder import Rules, either, literal
from tandem.cluster.text.grammar.json_schema import (
    Member,
    alternatives,
    plain_members,
    plain_strings,
    property_names,
    standing_alone,
)
from tandem.cluster.text.tool_parsers.base import CallSyntax, Listener, Tool, schema_to_fit
from tandem.cluster.text.tool_parsers.json_values import ValueReader, escaping, quoted
from tandem.cluster.text.tool_parsers.scanner import Malformed, Reading, Scanner, Sink, discard

_FENCE = '<|"|>'
_BARE_KEY = re.compile(r"[\w.$-]+")
_DEEPEST = 16  # Below this, values are written as JSON.


class GemmaCalls(CallSyntax):
    opener, closer = "<|tool_call>", "<tool_call|>"
    block_start, closers = "call:", (closer,)
    inner_markers = (_FENCE,)

    def read(self, scanner: Scanner, listener: Listener, bare: bool) -> Reading[None]:
        yield from scanner.expect(self.block_start)
        parts: list[str] = []
        if (yield from scanner.pass_on(parts.append, "{", "\n", "<")) != "{":
            raise Malformed
        name = "".join(parts).strip()
        listener.begin_call(name)
        keys = property_names(listener.tools.get(name, Tool(name)).parameters)
        values = _GemmaValues(scanner, None if listener.constrained else keys)
        yield from values.value(listener.add_arguments, schema=schema_to_fit(listener, name))
        listener.end_call()

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        bodies = (f'"call:" {literal(tool.name)} {_Values(rules, tool).arguments()}' for tool in tools)
        call = rules.add(either(bodies) + literal(self.closer))
        return f"{call} ({literal(self.opener)} {call})*" if parallel else call


class _GemmaValues(ValueReader):
    """Between two fences, text is not escaped. With the tool's `keys`, a missing or repeated fence is mended."""

    quotes = (*ValueReader.quotes, _FENCE)

    def __init__(self, scanner: Scanner, keys: set[str] | None) -> None:
        super().__init__(scanner, GemmaCalls.closer)
        self._keys = None if keys is None else tuple(f",{key}:" for key in keys)

    def _inside_string(self, sink: Sink, quote: str) -> Reading[None]:
        if quote != _FENCE:
            yield from super()._inside_string(sink, quote)
        elif self._keys is None:
            yield from self._scanner.through(escaping(sink), _FENCE)
        else:
            yield from self._fenced(escaping(sink), self._keys)

    def _fenced(self, sink: Sink, keys: tuple[str, ...]) -> Reading[None]:
        scanner = self._scanner
        while (found := (yield from scanner.pass_on(sink, _FENCE, ",", "}" + GemmaCalls.closer))) != _FENCE:
            if found is None:
                raise Malformed
            if found == "," and not (yield from scanner.sees(*keys)):
                sink((yield from scanner.characters(1)))
            elif (held := (yield from self._before_own_fence())) is None:
                return
            else:
                sink(held)
        while (yield from scanner.take(_FENCE)):
            pass

    def _before_own_fence(self) -> Reading[str | None]:
        """The call's structure seems to resume. That is text if the next fence closes a string."""
        scanner, start = self._scanner, self._scanner.position
        if (yield from scanner.pass_on(discard, _FENCE)):
            held = scanner.since(start)
            yield from scanner.take(_FENCE)
            yield from scanner.skip()
            may_open = held.rstrip().endswith((":", "[", ","))
            if not may_open or (yield from scanner.sees(",", "}", "]")):
                scanner.rewind(start + len(held))
                return held
        elif scanner.cut_short or GemmaCalls.closer not in scanner.since(start):
            raise Malformed
        scanner.rewind(start)
        return None


class _Values:
    """Plain strings, objects and arrays get Gemma's spelling. The rest is JSON, which its reader takes too."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules, self._root, self._exact = rules, tool.parameters, tool.strict
        self._known: dict[int, str] = {}  # by the schema's identity, since references may go round

    def arguments(self) -> str:
        members = plain_members(self._root, self._root)
        return self._json({"type": "object", "allOf": [self._root]}) if members is None else self._object(members, 0)

    def _value(self, schema: Any, depth: int) -> str:
        if id(schema) not in self._known:
            name = self._known[id(schema)] = self._rules.reserve()
            own = self._own_spelling(schema, depth) if depth < _DEEPEST else None
            self._rules.define(name, own or self._json({"allOf": [schema]}))
        return self._known[id(schema)]

    def _own_spelling(self, schema: Any, depth: int) -> str | None:
        options = alternatives(schema, self._root)
        others = [each for each in options if each != {"type": "null"}]
        if strings := plain_strings(schema, self._root, _FENCE[0]):
            if strings.choices is None:
                body = f"{literal(_FENCE)} {self._rules.text_through(_FENCE)}"
            else:
                body = either(literal(_FENCE + choice + _FENCE) for choice in strings.choices)
        elif len(others) != 1:
            return None
        elif (members := plain_members(others[0], self._root)) is not None:
            body = self._object(members, depth)
        elif others[0].keys() == {"type", "items"} and others[0]["type"] == "array":
            item = self._value(others[0]["items"], depth + 1)
            body = f'"[" ({item} ("," {item})*)? "]"'
        else:
            return None
        return body if others == options else f'{body} | "null"'

    def _object(self, members: list[Member], depth: int) -> str:
        """In the order that the template shows keys in. Built from the end, as the commas depend on what came first."""
        first = later = '""'
        for member in sorted(members, key=lambda member: member.key.lower(), reverse=True):
            key = member.key if _BARE_KEY.fullmatch(member.key) else quoted(member.key)
            pair = f"{literal(key + ':')} {self._value(member.schema, depth + 1)}"
            first = self._rules.add(f"{pair} {later}" + ("" if member.required else f" | {first}"))
            later = self._rules.add(f'("," {pair}){"" if member.required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _json(self, schema: dict[str, Any]) -> str:
        return self._rules.json(standing_alone(schema, self._root), exact=self._exact, tight=True)
