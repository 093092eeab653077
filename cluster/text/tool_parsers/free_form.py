"""Free-form tools, which take raw text. The model sees each as a function with one string parameter."""

import json

from tandem.cluster.text.tool_parsers.base import Tool
from tandem.cluster.text.tool_parsers.json_values import parse_arguments
from tandem.cluster.text.tool_parsers.scanner import Malformed, Parsing, Scanner

KEY = "input"


def free_form_tool(name: str, description: str | None, syntax: str | None, grammar: str | None) -> Tool:
    """Build the function. Its parameter shows the tool's grammar, because the description may rely on that."""
    about = f"Raw text that follows this {syntax or 'formal'} grammar:\n{grammar}" if grammar else "Raw text."
    schema = {"type": "object", "properties": {KEY: {"type": "string", "description": about}}, "required": [KEY]}
    return Tool(name, description, schema, free_form=True)


class InputDecoder:
    """Turns a call's streamed JSON arguments into the tool's raw text."""

    def __init__(self) -> None:
        self._scanner = Scanner()
        self._decoded: list[str] = []
        self._reader = self._read()

    def push(self, json_text: str) -> str:
        self._scanner.push(json_text)
        next(self._reader, None)
        decoded = "".join(self._decoded)
        self._decoded.clear()
        return decoded

    def finish(self) -> str:
        self._scanner.ended = True
        return self.push("")

    def _read(self) -> Parsing[None]:
        scanner = self._scanner
        if (yield from scanner.accept(f'{{"{KEY}": "')):
            try:
                while (yield from scanner.read_through(self._decoded.append, '"', "\\")) != '"':
                    yield from self._read_escape()
            except Malformed:  # The call is incomplete.
                pass
            return
        written = yield from scanner.read_rest()
        arguments = parse_arguments(written)
        # Models sometimes give the only parameter another name.
        text = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get(KEY)
        self._decoded.append(text if isinstance(text, str) else "" if written in ("{", "{}") else written)

    def _read_escape(self) -> Parsing[None]:
        scanner = self._scanner
        escape = "\\" + (yield from scanner.read(1))
        try:
            if escape == "\\u":
                escape += yield from scanner.read(4)
                if 0xD800 <= int(escape[2:], 16) < 0xDC00 and (yield from scanner.accept("\\u")):
                    escape += "\\u" + (yield from scanner.read(4))
            self._decoded.append(json.loads(f'"{escape}"').encode(errors="replace").decode())
        except ValueError:  # This is not a JSON escape.
            self._decoded.append(escape)
