"""Harmony, the format of gpt-oss. A reply is a series of messages, and a call is a message to a function.

A message is `<|start|>assistant<|channel|>CHANNEL to=RECIPIENT <|constrain|>TYPE<|message|>BODY<|end|>`. The recipient
may also precede the channel. A stop token takes the place of the last `<|end|>`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.cluster.text.grammar.builder import GrammarBuilder, any_of, literal
from tandem.cluster.text.grammar.json_schema import property_types, self_contained
from tandem.cluster.text.tool_parsers.base import CallListener, Tool, ToolParser, coercion_schema
from tandem.cluster.text.tool_parsers.json_style import arguments_schema, read_arguments
from tandem.cluster.text.tool_parsers.json_values import ValueReader, escaping, quoted
from tandem.cluster.text.tool_parsers.scanner import SPACE, Malformed, Parsing, Scanner, discard

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
NEXT_MESSAGE = f"{END}{START}assistant"
CHANNELS = "analysis", "commentary", "final"
JSON_TYPE = f"{any_of(map(literal, (f' {CONSTRAIN}json', ' json')))}?"  # This is the grammar of a JSON body's type.

_RECIPIENT, _NAMESPACE = "to=", "functions."
_HEADER_MARKERS = START, CHANNEL, CONSTRAIN, MESSAGE, _RECIPIENT


@dataclass
class Header:
    channel: str = "final"
    recipient: str = ""  # It is empty for a message to the user, or to the assistant itself.


def read_header(scanner: Scanner) -> Parsing[Header]:
    """Read up to a message's body. Any part may be missing or repeated, and of two channels the later one counts."""
    header, begun, start = Header(), False, scanner.position
    while True:
        yield from scanner.skip()
        marker = yield from scanner.accept(*_HEADER_MARKERS)
        if marker == MESSAGE:
            return header
        if marker == CHANNEL:
            yield from scanner.skip()
            header.channel = (yield from scanner.accept(*CHANNELS)) or header.channel
        elif marker == _RECIPIENT:
            word = yield from _read_word(scanner)
            header.recipient = "" if word in ("assistant", "user", "all") else word
        elif not marker:  # This is a role or a type if the header goes on after it, and otherwise the body.
            word = yield from _read_word(scanner)
            recipient = word if begun and word.startswith(_NAMESPACE) else header.recipient
            yield from scanner.skip()
            goes_on = yield from scanner.peek_marker(*_HEADER_MARKERS, *"{" * bool(recipient))
            if (begun or not word) and scanner.exhausted and scanner.truncated:
                return Header()
            if not (word and goes_on and (begun or word == "assistant")):
                scanner.rewind(start)
                return header
            header.recipient = recipient
        begun, start = True, scanner.position


def _read_word(scanner: Scanner) -> Parsing[str]:
    parts: list[str] = []
    yield from scanner.read_until(parts.append, *SPACE, "<", "{")
    return "".join(parts)


class _Arguments(ValueReader):
    closed_by_stop_token = True


class HarmonyToolParser(ToolParser):
    """A block is a whole message to a function. The model stops after it, so it makes one call in each turn."""

    start_tag, end_tag = f"{CHANNEL}commentary {_RECIPIENT}", END
    block_start, end_tags, inner_markers = _NAMESPACE, (END,), (START, CONSTRAIN, MESSAGE)

    def read(self, scanner: Scanner, listener: CallListener, bare: bool) -> Parsing[None]:
        if not (header := (yield from read_header(scanner))).recipient:
            raise Malformed
        yield from self.read_body(scanner, listener, header.recipient)

    def read_body(self, scanner: Scanner, listener: CallListener, recipient: str) -> Parsing[None]:
        name = recipient if recipient in listener.tools else recipient.removeprefix(_NAMESPACE)
        listener.begin_call(name)
        schema, key = coercion_schema(listener, name), _only_text_parameter(listener.tools.get(name))
        yield from scanner.skip()
        if (yield from scanner.peek("{", *'"' * (key is None))):
            yield from read_arguments(scanner, _Arguments(scanner, END), listener.add_arguments, schema)
        elif scanner.exhausted or (yield from scanner.peek(END)):
            listener.add_arguments("" if scanner.exhausted and scanner.truncated else "{}")
        elif key is None:  # The client gets the text as it is, and can tell the model that it is not JSON.
            yield from scanner.read_until(listener.add_arguments, END)
        else:  # The model writes code and patches as raw text.
            listener.add_arguments(f'{{{quoted(key)}: "')
            yield from scanner.read_until(escaping(listener.add_arguments), END)
            listener.add_arguments("" if scanner.exhausted and scanner.truncated else '"}')
        listener.end_call()
        yield from scanner.read_until(discard, END, START, CHANNEL)

    def grammar(self, builder: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        """Return the grammar of a whole call, after `<|start|>assistant`."""

        def call(tool: Tool) -> str:
            channel, recipient = f"{CHANNEL}commentary", f" {_RECIPIENT}{_NAMESPACE}{tool.name}"
            addressed = any_of(map(literal, (channel + recipient, recipient + channel)))
            schema = self_contained(arguments_schema(tool), tool.parameters)
            header = builder.terminal(f"{addressed} {JSON_TYPE} {literal(MESSAGE)}")
            return f"{header} {builder.json(schema, exact=tool.strict, compact=True)}"

        return any_of(map(call, tools))


def _only_text_parameter(tool: Tool | None) -> str | None:
    listed = tool.parameters.get("properties") if tool else None
    if not (tool and isinstance(listed, dict) and len(listed) == 1):
        return None
    return next((key for key in listed if property_types(key, tool.parameters) == {"string"}), None)
