"""Splits a model's streamed output into reasoning, content and tool calls."""

import contextlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

from tandem.cluster.text.chat.lookahead import Lookahead
from tandem.cluster.text.chat.markdown import MarkdownTracker
from tandem.cluster.text.chat.output_spec import OutputSpec, ReasoningMarkers
from tandem.cluster.text.tool_parsers.base import Tool, ToolParser
from tandem.cluster.text.tool_parsers.free_form import InputDecoder
from tandem.cluster.text.tool_parsers.scanner import SPACE, Malformed, Parsing, Scanner, discard

FragmentKind = Literal["reasoning", "content", "call", "arguments"]


class Fragment(NamedTuple):
    """A piece of parsed output.

    A `call` fragment holds a tool's whole name. The `arguments` after it add up to JSON, unless the model stopped
    early. For a free-form tool, they add up to its raw text.
    """

    kind: FragmentKind
    text: str


class _SingleCallDone(Exception):
    """Ends the parse after the first call, when parallel calls are off."""


class OutputParser:
    """An incremental parser for one choice. It is also the tool parser's `CallListener`.

    The joined fragments do not depend on how the text is divided. White space next to markup is dropped.
    """

    def __init__(self, spec: OutputSpec) -> None:
        self.tools: Mapping[str, Tool] = {tool.name: tool for tool in spec.tools}
        self.constrained = spec.constrained
        self.calls = 0
        self.done = False  # The output is complete, so generation can stop.
        self._spec = spec
        self._scanner = Scanner()
        self._lookahead = Lookahead(self._scanner, self.tools)
        self._markdown = MarkdownTracker(spec.prefix)
        self._fragments: list[Fragment] = []
        self._held_space: list[str] = []  # White space is held back until text follows it.
        self._input: InputDecoder | None = None
        self._in_reasoning = spec.starts_in_reasoning
        self._has_content = self._in_call = False
        self._reader = self._read()

    @property
    def is_reasoning(self) -> bool:
        """Whether the latest text is reasoning, as far as the parser can tell yet."""
        return self._in_reasoning and not self._lookahead.in_call

    def push(self, text: str) -> list[Fragment]:
        self._scanner.push(text)
        next(self._reader, None)
        fragments, self._fragments = self._fragments, []
        return fragments

    def finish(self, text: str, *, truncated: bool) -> list[Fragment]:
        self._scanner.ended, self._scanner.truncated = True, truncated
        return self.push(text)

    def begin_call(self, name: str) -> None:
        if not name:
            raise Malformed
        self._fragments.append(Fragment("call", name))
        self._held_space = self._held_space if self._has_content else []
        self._input = InputDecoder() if name in self.tools and self.tools[name].free_form else None
        self._in_call = True
        self.calls += 1

    def add_arguments(self, json_text: str) -> None:
        if text := self._input.push(json_text) if self._input else json_text:
            self._fragments.append(Fragment("arguments", text))

    def end_call(self) -> None:
        if self._input and (text := self._input.finish()):
            self._fragments.append(Fragment("arguments", text))
        self._in_call = False
        if not self._spec.parallel:
            raise _SingleCallDone

    def _read(self) -> Parsing[None]:
        with contextlib.suppress(_SingleCallDone):
            yield from self._read_output()
        self.done = True

    def _read_output(self) -> Parsing[None]:
        spec = self._spec
        if spec.reasoning:
            yield from self._read_reasoning(spec.reasoning)
        if spec.tool_parser:
            yield from self._read_content_and_calls(spec.tool_parser)
        else:
            yield from self._scanner.read_until(lambda text: self._fragments.append(Fragment("content", text)))

    def _read_reasoning(self, reasoning: ReasoningMarkers) -> Parsing[None]:
        """Read every reasoning block at the start of the output, and drop any end tag that has no start."""
        scanner = self._scanner
        if self._in_reasoning and self._spec.prefix:
            yield from self._read_reasoning_block(reasoning)
        while True:
            start = scanner.position
            yield from scanner.skip()
            marker = yield from scanner.accept(reasoning.start_tag, reasoning.end_tag)
            if marker == reasoning.end_tag:
                self._in_reasoning = False
                yield from scanner.skip()
            elif marker or self._in_reasoning:
                self._in_reasoning = True
                yield from scanner.accept(reasoning.label if marker else "")
                yield from scanner.skip()
                yield from self._read_reasoning_block(reasoning)
            else:
                scanner.rewind(start)
                self._held_space = []
                return

    def _read_reasoning_block(self, reasoning: ReasoningMarkers) -> Parsing[None]:
        """Read up to the end tag or to a call. A grammar allows no call before the end tag."""
        scanner, parser = self._scanner, self._spec.tool_parser
        if parser is None or self.constrained:
            yield from scanner.read_until(self._emit, reasoning.end_tag)
        else:
            while (yield from self._emit_until_call(parser, reasoning.end_tag)):
                text = yield from self._lookahead.reasoning_at_call(parser, reasoning.end_tag)
                if not text:
                    break
                self._emit(text)
        yield from scanner.accept(reasoning.end_tag)
        self._in_reasoning, self._markdown = False, MarkdownTracker()
        yield from scanner.skip()

    def _read_content_and_calls(self, parser: ToolParser) -> Parsing[None]:
        scanner = self._scanner
        if not parser.start_tag:
            yield from self._read_blocks(parser)
        elif self._spec.schema is not None:
            yield from scanner.skip()
        # A string in JSON content may contain text that looks like a call.
        if self._spec.schema is None or (parser.start_tag and (yield from scanner.peek_marker(parser.start_tag))):
            while (yield from self._emit_until_call(parser)):
                yield from self._read_call_or_text(parser)
        yield from scanner.read_until(self._emit)
        if self._held_space and not self.calls:
            self._fragments.append(Fragment("content", "".join(self._held_space)))

    def _emit_until_call(self, parser: ToolParser, *endings: str) -> Parsing[bool]:
        """Emit text up to a call's start tag, or a block that starts a line.

        Return False at one of `endings` or the end.
        """
        scanner, markdown = self._scanner, self._markdown
        markers = ("\n", *endings, *filter(None, [parser.start_tag]))
        while True:
            if markdown.at_line_start and not markdown.fence and (yield from scanner.peek(parser.block_start)):
                return True
            found = yield from scanner.read_until(self._emit, *markers)
            if found != "\n":
                return found == parser.start_tag
            self._emit((yield from scanner.read(1)))

    def _read_call_or_text(self, parser: ToolParser) -> Parsing[None]:
        scanner, lookahead, markdown = self._scanner, self._lookahead, self._markdown
        if not parser.start_tag and (example := (yield from lookahead.example(parser))):
            self._emit(example)
        elif not (parser.start_tag and (yield from scanner.peek_marker(parser.start_tag))):
            if call := (yield from lookahead.bare_call(parser)):
                call.replay(self)
                yield from self._drop_end_tags(parser)
            else:
                self._emit((yield from scanner.read(1)))
        else:
            in_code = (markdown.fence or markdown.span) and not self.constrained
            quoted = (yield from lookahead.quoted_calls(parser, markdown)) if in_code else ""
            if quoted:
                markdown.skip_quoted_call()
                self._add_text(quoted)
                return
            yield from scanner.accept(parser.start_tag)
            if quoted is None or not (lookahead.within_budget and (yield from self._read_blocks(parser))):
                self._emit(parser.start_tag)

    def _read_blocks(self, parser: ToolParser) -> Parsing[bool]:
        """Read the calls after one start tag. If no call starts there, read nothing and return False."""
        scanner, calls_before = self._scanner, self.calls
        while True:
            start = scanner.position
            try:
                yield from parser.read(scanner, self, bare=False)
            except Malformed:
                if self._in_call:  # The rest of a malformed call is dropped.
                    yield from scanner.read_until(discard, *filter(None, [parser.end_tag, parser.start_tag]))
                    self.end_call()
                elif not (scanner.exhausted and scanner.truncated and (parser.start_tag or self._spec.must_call)):
                    self._lookahead.backtrack(start)
                    if self.calls == calls_before:
                        return False
                    break
            yield from scanner.skip()
            if not (yield from scanner.peek_marker(parser.block_start)):
                break
        if parser.start_tag:
            yield from self._lookahead.skip_to_end_tag(parser)
        yield from self._drop_end_tags(parser)
        return True

    def _drop_end_tags(self, parser: ToolParser) -> Parsing[None]:
        reasoning = self._spec.reasoning
        yield from self._scanner.skip_all(*parser.end_tags, *([reasoning.end_tag] if reasoning else []))
        self._markdown = MarkdownTracker()

    def _emit(self, text: str) -> None:
        self._markdown.feed(text)
        self._add_text(text)

    def _add_text(self, text: str) -> None:
        if words := text.rstrip(SPACE):
            kind: FragmentKind = "reasoning" if self._in_reasoning else "content"
            self._fragments.append(Fragment(kind, "".join(self._held_space) + words))
            self._held_space = []
            self._has_content |= not self._in_reasoning
        if len(words) < len(text):
            self._held_space.append(text[len(words) :])


def join_text(fragments: list[Fragment], kind: FragmentKind) -> str:
    return "".join([fragment.text for fragment in fragments if fragment.kind == kind])


def tool_calls_in(fragments: list[Fragment]) -> list[tuple[str | None, str]]:
    """Return each call's name and arguments. The first name is None if that call began in earlier fragments."""
    calls: list[tuple[str | None, list[str]]] = []
    for kind, text in fragments:
        if kind == "call":
            calls.append((text, []))
        elif kind == "arguments":
            calls = calls or [(None, [])]
            calls[-1][1].append(text)
    return [(name, "".join(parts)) for name, parts in calls]
