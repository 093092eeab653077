"""Tool calls with a tag for each parameter and unquoted strings: Qwen3.5 to 3.8, Qwen3-Coder and DeepSeek-V4."""

import re
from abc import abstractmethod
from collections.abc import Sequence

from tandem.cluster.text.grammar import json_schema
from tandem.cluster.text.grammar.builder import GrammarBuilder, any_of, literal
from tandem.cluster.text.grammar.json_schema import Property, SchemaError, StringSchema
from tandem.cluster.text.tool_parsers import json_values
from tandem.cluster.text.tool_parsers.base import CallListener, Tool, ToolParser
from tandem.cluster.text.tool_parsers.scanner import Malformed, Parsing, Scanner
from tandem.cluster.text.tool_parsers.xml_values import XmlTags, XmlValueReader

_KEY = r'[^<>"\n]{1,128}'


class _XmlToolParser(ToolParser):
    _call_end: str
    _parameter_tag: str  # This comes before a key.
    _parameter_end: str
    _name_end: str  # This comes after a name or a key.

    def read(self, scanner: Scanner, listener: CallListener, bare: bool) -> Parsing[None]:
        yield from scanner.expect(self.block_start)
        name = yield from scanner.read_name(self._name_end)
        yield from scanner.skip(">")
        yield from scanner.skip()
        if not (yield from scanner.peek_marker(self._parameter_tag, *self.end_tags)):
            raise Malformed
        listener.begin_call(name)
        listener.add_arguments("{")
        tool, separator = listener.tools.get(name) or Tool(name), ""
        call_tags = self.start_tag, self.end_tag, self.block_start, self._call_end
        tags = XmlTags(*call_tags, self._parameter_tag, self._parameter_end, self._name_end)
        values = XmlValueReader(
            scanner, tags, json_schema.property_names(tool.parameters), repairs=not listener.constrained
        )
        while (yield from scanner.accept(self._parameter_tag)):
            key = yield from values.key()
            listener.add_arguments(f"{separator}{json_values.quoted(key)}: ")
            yield from self._read_value(scanner, values, listener, tool, key)
            yield from scanner.skip()
            separator = ", "
        closed = (yield from scanner.accept(self._call_end)) or (yield from scanner.peek_marker(self.end_tag))
        if not closed and (bare or (scanner.exhausted and scanner.truncated)):
            raise Malformed
        listener.add_arguments("}")
        listener.end_call()

    @abstractmethod
    def _read_value(
        self, scanner: Scanner, values: XmlValueReader, listener: CallListener, tool: Tool, key: str
    ) -> Parsing[None]: ...

    @abstractmethod
    def _strings_rule(self, builder: GrammarBuilder, strings: StringSchema) -> str:
        """Return the rule for a string value, from after the key to the end of the parameter."""

    @abstractmethod
    def _json_rule(self, value: str) -> str:
        """Return the rule for a JSON value, from after the key to the end of the parameter."""

    def _parameters_rule(self, builder: GrammarBuilder, tool: Tool) -> str:
        """Return the rule for a tool's parameters. A value is JSON unless its schema is a simple string."""
        root = tool.parameters
        if (props := _listed_properties(tool)) is None:
            if tool.strict and json_schema.alternatives(root, root) != [{"type": "object"}]:
                raise SchemaError(f"this model's markup needs the parameters of `{tool.name}` listed as `properties`")
            value = self._strings_rule(builder, StringSchema(None, False))
            return f'({literal(self._parameter_tag)} /{_KEY}{self._name_end}/ {value} "\\n")*'
        parts = []
        for prop in props:
            if strings := json_schema.simple_strings(prop.schema, root, self._parameter_end):
                value = self._strings_rule(builder, strings)
            else:
                schema = json_schema.self_contained({"allOf": [prop.schema]}, root)
                value = self._json_rule(builder.json(schema, exact=tool.strict, compact=True))
            tag = literal(self._parameter_tag + prop.key + self._name_end)
            parts.append(f'({tag} {value} "\\n")' + ("" if prop.required else "?"))
        return " ".join(parts)


class QwenXmlToolParser(_XmlToolParser):
    """Parses Qwen's calls. Values carry no type, so the tool's schema decides it."""

    start_tag, end_tag = "<tool_call>", "</tool_call>"
    block_start, _call_end = "<function=", "</function>"
    end_tags = (_call_end, end_tag)
    _parameter_tag, _parameter_end = "<parameter=", "</parameter>"
    _name_end = ">"

    def grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        bodies = (
            literal(f"\n{self.block_start}{tool.name}>\n") + self._parameters_rule(builder, tool) for tool in tools
        )
        call = builder.add(any_of(bodies) + literal(f"{self._call_end}\n{self.end_tag}"))
        return f'{call} ("\\n" {literal(self.start_tag)} {call})*' if parallel else call

    def _strings_rule(self, builder: GrammarBuilder, strings: StringSchema) -> str:
        if strings.choices is None:
            return builder.text_through(self._parameter_end)
        choices = strings.choices + ["null"] * strings.nullable
        return any_of(literal(f"\n{choice}\n{self._parameter_end}") for choice in choices)

    def _json_rule(self, value: str) -> str:
        return f'"\\n" {value} ' + literal(f"\n{self._parameter_end}")

    def _read_value(
        self, scanner: Scanner, values: XmlValueReader, listener: CallListener, tool: Tool, key: str
    ) -> Parsing[None]:
        root = tool.parameters
        props = (_listed_properties(tool) or []) if listener.constrained else []
        if any(
            each.key == key and not json_schema.simple_strings(each.schema, root, self._parameter_end) for each in props
        ):
            listener.add_arguments(_declared_json((yield from values.read_text(padded=True)), None))
        else:
            yield from _read_untyped(values, listener, json_schema.property_types(key, root), padded=True)


_DSML = "\uff5cDSML\uff5c"


class DeepSeekV4ToolParser(_XmlToolParser):
    """Parses DeepSeek's DSML, in which one pair of tags holds all the calls."""

    start_tag, end_tag = f"<{_DSML}tool_calls>", f"</{_DSML}tool_calls>"
    block_start, _call_end = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
    end_tags = (_call_end, end_tag)
    _parameter_tag, _parameter_end = f'<{_DSML}parameter name="', f"</{_DSML}parameter>"
    _name_end = '"'
    _AS_TEXT, _AS_JSON = 'string="true">', 'string="false">'

    def grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        def body(tool: Tool) -> str:
            return literal(f'{self.block_start}{tool.name}">\n') + (self._parameters_rule(builder, tool) or '"\\n"?')

        call = builder.add(any_of(map(body, tools)) + literal(f"{self._call_end}\n"))
        return f'"\\n" {call}{"+" if parallel else ""} {literal(self.end_tag)}'

    def _strings_rule(self, builder: GrammarBuilder, strings: StringSchema) -> str:
        if strings.choices is None:
            options = [f"{literal(f' {self._AS_TEXT}')} {builder.text_through(self._parameter_end)}"]
        else:
            options = [literal(f" {self._AS_TEXT}{choice}{self._parameter_end}") for choice in strings.choices]
        return any_of(options + [self._json_rule('"null"')] * strings.nullable)

    def _json_rule(self, value: str) -> str:
        return f"{literal(f' {self._AS_JSON}')} {value} {literal(self._parameter_end)}"

    def _read_value(
        self, scanner: Scanner, values: XmlValueReader, listener: CallListener, tool: Tool, key: str
    ) -> Parsing[None]:
        attribute = yield from scanner.expect(self._AS_TEXT, self._AS_JSON, ">")
        types = json_schema.property_types(key, tool.parameters)
        due = None if listener.constrained else types
        if attribute == self._AS_JSON:
            text = yield from values.read_text(padded=False)
            json_text = _declared_json(text, types)
            listener.add_arguments(json_values.coerce(json_text, text, due) if due else json_text)
        elif attribute == self._AS_TEXT and due and json_values.wants_container(due):
            text = yield from values.read_text(padded=False)
            listener.add_arguments(json_values.coerce(json_values.quoted(text), text, due))
        else:
            yield from _read_untyped(values, listener, {"string"} if attribute == self._AS_TEXT else types, False)


def _listed_properties(tool: Tool) -> list[Property] | None:
    """Return the tool's parameters, or None if a grammar cannot list them."""
    props = json_schema.simple_properties(tool.parameters, tool.parameters)
    return props if all(re.fullmatch(_KEY, prop.key) for prop in props or ()) else None


def _read_untyped(
    values: XmlValueReader, listener: CallListener, types: set[str] | None, padded: bool
) -> Parsing[None]:
    """Read a value as a string, unless it parses as another of the schema's `types`."""
    if types == {"string"}:
        listener.add_arguments('"')
        yield from values.read(json_values.escaping(listener.add_arguments), padded)
        listener.add_arguments('"')
        return
    text = yield from values.read_text(padded)
    json_text, kind = json_values.to_json(text, python=types is not None and json_values.wants_container(types))
    fits = kind != "string" and (types is None or "string" not in types or kind in types)
    listener.add_arguments(json_text if fits else json_values.quoted(text))


def _declared_json(text: str, types: set[str] | None) -> str:
    return json_values.to_json(text, python=types is None or not types.isdisjoint(json_values.CONTAINERS))[0]
