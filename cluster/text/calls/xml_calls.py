"""Calls with a tag for each parameter, whose strings are not quoted: Qwen3.5 to 3.8, Qwen3-Coder and DeepSeek-V4."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from tandem.cluster.text.calls.base import CallSyntax, Listener, Tool
from tandem.cluster.text.calls.values import escaping, quoted, scalar
from tandem.cluster.text.rules import Rules, either, literal
from tandem.cluster.text.scanner import Reading, Scanner, Sink
from tandem.cluster.text.schemas import (
    SchemaError,
    Strings,
    alternatives,
    plain_members,
    plain_strings,
    possible_types,
    property_schema,
    standing_alone,
    type_name,
)

_KEY = r'[^<>"\n]{1,128}'


class _XmlSyntax(CallSyntax):
    _call_tag: str  # before the name
    _call_end: str
    _parameter_tag: str  # before the key
    _parameter_end: str
    _name_end: str  # after a name or a key

    def read(self, scanner: Scanner, listener: Listener) -> Reading[None]:
        tag = yield from scanner.expect(self._call_tag)
        while tag == self._call_tag:
            name = yield from scanner.line_before(self._name_end)
            listener.begin_call(name)
            listener.add_arguments("{")
            tool, separator = listener.tools.get(name) or Tool(name), ""
            yield from scanner.skip(">")
            while (yield from scanner.expect(self._parameter_tag, self._call_end)) == self._parameter_tag:
                key = yield from scanner.line_before(self._name_end)
                listener.add_arguments(f"{separator}{quoted(key)}: ")
                yield from self._read_value(scanner, listener, tool, key)
                separator = ", "
            listener.add_arguments("}")
            listener.end_call()
            tag = yield from scanner.expect(self._call_tag, self.closer)

    @abstractmethod
    def _read_value(self, scanner: Scanner, listener: Listener, tool: Tool, key: str) -> Reading[None]: ...

    @abstractmethod
    def _strings_rule(self, rules: Rules, strings: Strings) -> str:
        """From after the key to the end of the parameter."""

    @abstractmethod
    def _json_rule(self, value: str) -> str:
        """Likewise."""

    def _read_raw(self, scanner: Scanner, sink: Sink, *endings: str) -> Reading[None]:
        """A closing tag that no other tag follows is part of the value."""
        while True:
            ending = yield from scanner.through(sink, *endings)
            scanner.mark()
            yield from scanner.skip()
            closed = (yield from scanner.peek(self._parameter_tag, self._call_end)) or scanner.exhausted
            scanner.rewind()
            if closed:
                return
            sink(ending)

    def _read_string(self, scanner: Scanner, listener: Listener, *endings: str) -> Reading[None]:
        listener.add_arguments('"')
        yield from self._read_raw(scanner, escaping(listener.add_arguments), *endings)
        listener.add_arguments('"')

    def _parameters_rule(self, rules: Rules, tool: Tool) -> str:
        """A value that bare text cannot be held to is written as JSON."""
        root = tool.parameters
        members = plain_members(root, root)
        if members is None or not all(re.fullmatch(_KEY, member.key) for member in members):
            if tool.strict and alternatives(root, root) != [{"type": "object"}]:
                raise SchemaError(f"this model's markup needs the parameters of `{tool.name}` listed as `properties`")
            value = self._strings_rule(rules, Strings(None, False))
            return f'({literal(self._parameter_tag)} /{_KEY}{self._name_end}/ {value} "\\n")*'
        parts = []
        for member in members:
            if strings := plain_strings(member.schema, root, self._parameter_end):
                value = self._strings_rule(rules, strings)
            else:
                schema = standing_alone({"allOf": [member.schema]}, root)
                value = self._json_rule(rules.json(schema, exact=tool.strict, tight=True))
            tag = literal(self._parameter_tag + member.key + self._name_end)
            parts.append(f'({tag} {value} "\\n")' + ("" if member.required else "?"))
        return " ".join(parts)


class QwenXml(_XmlSyntax):
    """Values carry no type: the tool's schema gives it."""

    opener, closer = "<tool_call>", "</tool_call>"
    interrupts_reasoning = True
    _call_tag, _call_end = "<function=", "</function>"
    _parameter_tag, _parameter_end = "<parameter=", "</parameter>"
    _name_end = ">"

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        bodies = (literal(f"\n{self._call_tag}{tool.name}>\n") + self._parameters_rule(rules, tool) for tool in tools)
        call = rules.add(either(bodies) + literal(f"{self._call_end}\n{self.closer}"))
        return f'{call} ("\\n" {literal(self.opener)} {call})*' if parallel else call

    def _strings_rule(self, rules: Rules, strings: Strings) -> str:
        if strings.choices is None:
            return rules.text_through(self._parameter_end)
        choices = strings.choices + ["null"] * strings.nullable
        return either(literal(f"\n{choice}\n{self._parameter_end}") for choice in choices)

    def _json_rule(self, value: str) -> str:
        return f'"\\n" {value} ' + literal(f"\n{self._parameter_end}")

    def _read_value(self, scanner: Scanner, listener: Listener, tool: Tool, key: str) -> Reading[None]:
        root, endings = tool.parameters, (f"\n{self._parameter_end}", self._parameter_end)
        schema = property_schema(key, root)
        forced = listener.constrained and not plain_strings(schema, root, self._parameter_end)
        types = possible_types(schema, root)
        yield from scanner.take("\n")
        if types == {"string"} and not forced:
            yield from self._read_string(scanner, listener, *endings)
        else:
            parts: list[str] = []
            yield from self._read_raw(scanner, parts.append, *endings)
            listener.add_arguments(_typed("".join(parts), None if forced else types, forced))


_DSML = "\uff5cDSML\uff5c"


class DeepSeekXml(_XmlSyntax):
    """One block holds all the calls."""

    opener, closer = f"<{_DSML}tool_calls>", f"</{_DSML}tool_calls>"
    _call_tag, _call_end = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
    _parameter_tag, _parameter_end = f'<{_DSML}parameter name="', f"</{_DSML}parameter>"
    _name_end = '"'
    _AS_TEXT, _AS_JSON = 'string="true">', 'string="false">'

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        def body(tool: Tool) -> str:
            return literal(f'{self._call_tag}{tool.name}">\n') + (self._parameters_rule(rules, tool) or '"\\n"?')

        call = rules.add(either(map(body, tools)) + literal(f"{self._call_end}\n"))
        return f'"\\n" {call}{"+" if parallel else ""} {literal(self.closer)}'

    def _strings_rule(self, rules: Rules, strings: Strings) -> str:
        if strings.choices is None:
            options = [f"{literal(f' {self._AS_TEXT}')} {rules.text_through(self._parameter_end)}"]
        else:
            options = [literal(f" {self._AS_TEXT}{choice}{self._parameter_end}") for choice in strings.choices]
        return either(options + [self._json_rule('"null"')] * strings.nullable)

    def _json_rule(self, value: str) -> str:
        return f"{literal(f' {self._AS_JSON}')} {value} {literal(self._parameter_end)}"

    def _read_value(self, scanner: Scanner, listener: Listener, tool: Tool, key: str) -> Reading[None]:
        if (yield from scanner.expect(self._AS_TEXT, self._AS_JSON)) == self._AS_TEXT:
            yield from self._read_string(scanner, listener, self._parameter_end)
        else:
            parts: list[str] = []
            yield from self._read_raw(scanner, parts.append, self._parameter_end)
            listener.add_arguments(_typed("".join(parts), None, may_be_quoted=True))


def _typed(text: str, types: set[str] | None, may_be_quoted: bool) -> str:
    """The JSON that `text` spells, or else `text` as a string. Where a string is allowed, `types` settle it."""
    spelled = scalar(text.strip()) or text.strip()
    try:
        value: Any = msgspec.json.Decoder(float_hook=float).decode(spelled)
    except (msgspec.DecodeError, RecursionError):
        return quoted(text)
    kind = type_name(value)
    if kind == "string":
        return spelled if may_be_quoted else quoted(text)
    fits = types is None or "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return spelled if fits else quoted(text)
