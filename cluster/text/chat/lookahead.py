"""Reads ahead to tell a real tool call from text that looks like one. The text is held back until that is decided."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tandem.cluster.text.chat.markdown import FenceIndex, MarkdownTracker
from tandem.cluster.text.tool_parsers.base import CallListener, Tool, ToolParser
from tandem.cluster.text.tool_parsers.scanner import SPACE, Malformed, Parsing, Scanner, discard

_MAX_REREAD_RATIO = 4  # Backtracking may reread the output this many times over.


@dataclass
class CallRecorder:
    """A `CallListener` that records one call, so that it can be replayed or discarded."""

    tools: Mapping[str, Tool]
    bare: bool
    constrained: bool = False
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    closed: bool = False

    def begin_call(self, name: str) -> None:
        # No grammar has checked a call without its start tag, so it must not call a strict tool.
        if not name or (self.bare and (name not in self.tools or self.tools[name].strict)):
            raise Malformed
        self.name = name

    def add_arguments(self, json_text: str) -> None:
        self.arguments.append(json_text)

    def end_call(self) -> None:
        self.closed = True

    def replay(self, listener: CallListener) -> None:
        listener.begin_call(self.name)
        listener.add_arguments("".join(self.arguments))
        listener.end_call()


def _without_calls(text: str, parser: ToolParser) -> str:
    """Overwrite each call with filler of the same length, so that a fence in its values does not count."""
    first, *parts = text.split(parser.start_tag)
    for index, part in enumerate(parts):
        if part.lstrip().startswith(parser.block_start) and (end := part.find(parser.end_tag)) > 0:
            parts[index] = "x" * end + part[end:]
    return parser.start_tag.join([first, *parts])


class Lookahead:
    """Parses possible calls tentatively, and backtracks if they turn out to be text."""

    def __init__(self, scanner: Scanner, tools: Mapping[str, Tool]) -> None:
        self.in_call = False
        self._scanner, self._tools = scanner, tools
        self._reread = self._furthest = 0
        self._calls_end_output = False
        self._fences: FenceIndex | None = None

    @property
    def within_budget(self) -> bool:
        """Whether more backtracking is allowed. After that, a possible call counts as text, so parsing stays linear."""
        return self._reread <= _MAX_REREAD_RATIO * max(self._furthest, self._scanner.position)

    def backtrack(self, position: int) -> None:
        self._furthest = max(self._furthest, self._scanner.position)
        self._reread += self._scanner.position - position
        self._scanner.rewind(position)

    def bare_call(self, parser: ToolParser) -> Parsing[CallRecorder | None]:
        """Consume a complete call that lacks its start tag, if it names an offered tool."""
        start = self._scanner.position
        if self.within_budget and (call := (yield from self._record_call(parser))).closed:
            return call
        self.backtrack(start)
        return None

    def example(self, parser: ToolParser) -> Parsing[str]:
        """Consume calls and return them as text if prose follows. Without start tags, only that marks an example."""
        scanner, start = self._scanner, self._scanner.position
        if self._calls_end_output or not self.within_budget:
            return ""
        called = (yield from self._skip_calls(parser)).closed
        self._calls_end_output = called and scanner.exhausted
        if called and not self._calls_end_output:
            return scanner.text_since(start)
        self.backtrack(start)
        return ""

    def skip_to_end_tag(self, parser: ToolParser) -> Parsing[None]:
        """Drop the text before the end tag, unless another call comes first."""
        scanner, start = self._scanner, self._scanner.position
        found = yield from scanner.read_until(discard, parser.end_tag, parser.start_tag, "\n" + parser.block_start)
        if found != parser.end_tag:
            scanner.rewind(start)

    def quoted_calls(self, parser: ToolParser, markdown: MarkdownTracker) -> Parsing[str | None]:
        """Consume calls inside Markdown code and return them as text.

        Return "" if the calls are real and the model has only left its code open, and None if no complete call starts
        here.
        """
        scanner, start = self._scanner, self._scanner.position
        if not (self.within_budget and (yield from self._skip_calls(parser)).closed):
            self.backtrack(start)
            return None
        if markdown.fence:
            length = len(scanner.text_since(start).rstrip(SPACE))
            quoted = yield from self._fence_closes(parser, markdown.fence)
        else:
            quoted = yield from self._span_closes(markdown.span, scanner.text_since(start).rstrip(" ").endswith("\n"))
            length = scanner.position - start
        self.backtrack(start)
        return (yield from scanner.read(length if quoted else 0))

    def code_closes(self, parser: ToolParser, markdown: MarkdownTracker) -> Parsing[bool]:
        """Tell whether the open Markdown code is closed later. The caller must backtrack."""
        if markdown.fence:
            return (yield from self._fence_closes(parser, markdown.fence))
        yield from self._scanner.read(1)
        return (yield from self._span_closes(markdown.span, False))

    def _fence_closes(self, parser: ToolParser, fence: str) -> Parsing[bool]:
        scanner, start = self._scanner, self._scanner.position
        if (yield from scanner.peek(fence + "\n")):
            return True
        if self._fences is None:
            self._fences = FenceIndex(_without_calls((yield from scanner.read_rest()), parser), start)
        return scanner.truncated or self._fences.closes(fence, start)

    def _span_closes(self, backticks: int, line_ended: bool) -> Parsing[bool]:
        """Tell whether the inline code is closed, and read through its backticks.

        Those before a word open other code.
        """
        scanner, before = self._scanner, self._scanner.position - 1
        if line_ended and not (yield from scanner.peek("`")):
            return scanner.exhausted and scanner.truncated
        while (found := (yield from scanner.read_until(discard, "`", "\n"))) == "`":
            spaced, start = scanner.text_since(before)[-1] in SPACE, scanner.position
            yield from scanner.skip("`")
            before = scanner.position - 1
            if scanner.position - start == backticks:
                return not spaced or scanner.exhausted or bool((yield from scanner.peek(*SPACE, *",.;:!?)")))
        return found is None and scanner.truncated

    def reasoning_at_call(self, parser: ToolParser, end_tag: str) -> Parsing[str]:
        """Consume and return reasoning that starts like a call. Return "" if a real call starts here."""
        start = self._scanner.position
        length = (yield from self._reasoning_length(parser, end_tag)) if self.within_budget else 1
        self.backtrack(start)
        return (yield from self._scanner.read(length))

    def _reasoning_length(self, parser: ToolParser, end_tag: str) -> Parsing[int]:
        """Count the characters from here that are reasoning.

        A call is part of the reasoning if the model reasons on after it, or calls again after the end tag.
        """
        scanner, start = self._scanner, self._scanner.position
        call = yield from self._skip_calls(parser)
        if not call.closed:
            is_incomplete = scanner.exhausted and not call.bare and call.name in self._tools
            return 0 if is_incomplete and end_tag not in scanner.text_since(start) else 1
        end, markers = scanner.position, (end_tag, parser.start_tag or end_tag)
        while (found := (yield from scanner.read_until(discard, *markers))) not in (end_tag, None):
            if not (yield from self._skip_calls(parser)).closed and end_tag in scanner.text_since(end):
                return end - start
            end = scanner.position
        length, reasons_on = scanner.position - start, scanner.position > end
        if found is None:
            return length if reasons_on and scanner.truncated else 0
        if reasons_on:
            return length
        answer = (yield from scanner.read_rest()).removeprefix(end_tag).strip(SPACE)
        return length if (answer if call.bare else parser.start_tag in answer) else 0

    def _skip_calls(self, parser: ToolParser) -> Parsing[CallRecorder]:
        """Consume consecutive calls with their end tags, and return the first."""
        scanner = self._scanner
        first = call = yield from self._record_call(parser)
        while call.closed:
            yield from scanner.skip_all(*parser.end_tags)
            if not (yield from scanner.peek_marker(parser.start_tag or parser.block_start, parser.block_start)):
                break
            call = yield from self._record_call(parser)
        return first

    def _record_call(self, parser: ToolParser) -> Parsing[CallRecorder]:
        call = CallRecorder(self._tools, bare=not (yield from self._scanner.accept(parser.start_tag)))
        self.in_call = True
        try:
            yield from parser.read(self._scanner, call, call.bare)
        except Malformed:
            pass
        finally:
            self.in_call = False
        return call
