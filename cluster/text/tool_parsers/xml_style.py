"""Calls with a tag for each parameter, whose strings are not quoted: Qwen3.5 to 3.8, Qwen3-Coder and DeepSeek-V4."""

import re
from abc import abstractmethod
from collections.abc import Sequence

from tandem.cluster.text.grammar.builder import Rules, either, literal
from tandem.cluster.text.grammar.json_schema import (
    Member,
    SchemaError,
    Strings,
    alternatives,
    plain_members,
    plain_strings,
    property_names,
    property_types,
    standing_alone,
)
from tandem.cluster.text.tool_parsers.base import CallSyntax, Listener, Tool
from tandem.cluster.text.tool_parsers.json_values import CONTAINERS, as_json, escaping, fitted, quoted, wants_container
from tandem.cluster.text.tool_parsers.scanner import Malformed, Reading, Scanner
from tandem.cluster.text.tool_parsers.xml_values import RawValues, Tags

_KEY = r'[^<>"\n]{1,128}'


class _XmlSyntax(CallSyntax):
    _call_end: str
    _parameter_tag: str  # before the key
    _parameter_end: str
    _name_end: str  # after a name or a key

    def read(self, scanner: Scanner, listener: Listener, bare: bool) -> Reading[None]:
        yield from scanner.expect(self.block_start)
        name = yield from scanner.line_before(self._name_end)
        yield from scanner.skip(">")
        yield from scanner.skip()
        if not (yield from scanner.peek(self._parameter_tag, *self.closers)):
            raise Malformed
        listener.begin_call(name)
        listener.add_arguments("{")
        tool, separator = listener.tools.get(name) or Tool(name), ""
        tags = Tags(
            self.opener,
            self.closer,
            self.block_start,
            self._call_end,
            self._parameter_tag,
            self._parameter_end,
            self._name_end,
        )
        values = RawValues(scanner, tags, property_names(tool.parameters), mends=not listener.constrained)
        while (yield from scanner.take(self._parameter_tag)):
            key = yield from values.key()
            listener.add_arguments(f"{separator}{quoted(key)}: ")
            yield from self._read_value(scanner, values, listener, tool, key)
            yield from scanner.skip()
            separator = ", "
        closed = (yield from scanner.take(self._call_end)) or (yield from scanner.peek(self.closer))
        if not closed and (bare or (scanner.exhausted and scanner.cut_short)):
            raise Malformed
        listener.add_arguments("}")
        listener.end_call()

    @abstractmethod
    def _read_value(
        self, scanner: Scanner, values: RawValues, listener: Listener, tool: Tool, key: str
    ) -> Reading[None]: ...

    @abstractmethod
    def _strings_rule(self, rules: Rules, strings: Strings) -> str:
        """From after the key to the end of the parameter."""

    @abstractmethod
    def _json_rule(self, value: str) -> str:
        """Likewise."""

    def _parameters_rule(self, rules: Rules, tool: Tool) -> str:
        """A value that bare text cannot be held to is written as JSON."""
        root = tool.parameters
        if (members := _members(tool)) is None:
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
    block_start, _call_end = "<function=", "</function>"
    closers = (_call_end, closer)
    _parameter_tag, _parameter_end = "<parameter=", "</parameter>"
    _name_end = ">"

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        bodies = (literal(f"\n{self.block_start}{tool.name}>\n") + self._parameters_rule(rules, tool) for tool in tools)
        call = rules.add(either(bodies) + literal(f"{self._call_end}\n{self.closer}"))
        return f'{call} ("\\n" {literal(self.opener)} {call})*' if parallel else call

    def _strings_rule(self, rules: Rules, strings: Strings) -> str:
        if strings.choices is None:
            return rules.text_through(self._parameter_end)
        choices = strings.choices + ["null"] * strings.nullable
        return either(literal(f"\n{choice}\n{self._parameter_end}") for choice in choices)

    def _json_rule(self, value: str) -> str:
        return f'"\\n" {value} ' + literal(f"\n{self._parameter_end}")

    def _read_value(
        self, scanner: Scanner, values: RawValues, listener: Listener, tool: Tool, key: str
    ) -> Reading[None]:
        root = tool.parameters
        members = (_members(tool) or []) if listener.constrained else []
        if any(each.key == key and not plain_strings(each.schema, root, self._parameter_end) for each in members):
            listener.add_arguments(_declared_json((yield from values.whole(padded=True)), None))
        else:
            yield from _read_untyped(values, listener, property_types(key, root), padded=True)


_DSML = "\uff5cDSML\uff5c"


class DeepSeekXml(_XmlSyntax):
    """One block holds all the calls."""

    opener, closer = f"<{_DSML}tool_calls>", f"</{_DSML}tool_calls>"
    block_start, _call_end = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
    closers = (_call_end, closer)
    _parameter_tag, _parameter_end = f'<{_DSML}parameter name="', f"</{_DSML}parameter>"
    _name_end = '"'
    _AS_TEXT, _AS_JSON = 'string="true">', 'string="false">'

    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        def body(tool: Tool) -> str:
            return literal(f'{self.block_start}{tool.name}">\n') + (self._parameters_rule(rules, tool) or '"\\n"?')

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

    def _read_value(
        self, scanner: Scanner, values: RawValues, listener: Listener, tool: Tool, key: str
    ) -> Reading[None]:
        attribute = yield from scanner.expect(self._AS_TEXT, self._AS_JSON, ">")
        types = property_types(key, tool.parameters)
        due = None if listener.constrained else types
        if attribute == self._AS_JSON:
            text = yield from values.whole(padded=False)
            spelled = _declared_json(text, types)
            listener.add_arguments(fitted(spelled, text, due) if due else spelled)
        elif attribute == self._AS_TEXT and due and wants_container(due):
            text = yield from values.whole(padded=False)
            listener.add_arguments(fitted(quoted(text), text, due))
        else:
            yield from _read_untyped(values, listener, {"string"} if attribute == self._AS_TEXT else types, False)


def _members(tool: Tool) -> list[Member] | None:
    """The parameters, if a grammar can list them."""
    members = plain_members(tool.parameters, tool.parameters)
    return members if all(re.fullmatch(_KEY, member.key) for member in members or ()) else None


def _read_untyped(values: RawValues, listener: Listener, types: set[str] | None, padded: bool) -> Reading[None]:
    """The schema's `types` decide what the text means. It is a string unless it spells another of them."""
    if types == {"string"}:
        listener.add_arguments('"')
        yield from values.read(escaping(listener.add_arguments), padded)
        listener.add_arguments('"')
        return
    text = yield from values.whole(padded)
    spelled, kind = as_json(text, python=types is not None and wants_container(types))
    fits = kind != "string" and (types is None or "string" not in types or kind in types)
    listener.add_arguments(spelled if fits else quoted(text))


def _declared_json(text: str, types: set[str] | None) -> str:
    return as_json(text, python=types is None or not types.isdisjoint(CONTAINERS))[0]
