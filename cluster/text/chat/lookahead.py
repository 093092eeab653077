"""Reads ahead to tell a real call from text that looks like one. The text is held until that is settled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tandem.cluster.text.chat.markdown import LaterFences, Lines
from tandem.cluster.text.tool_parsers.base import CallSyntax, Listener, Tool
from tandem.cluster.text.tool_parsers.scanner import SPACE, Malformed, Reading, Scanner, discard

_MOST_REREADS = 4  # times the reply's length


@dataclass
class Trial:
    """A listener that records one call."""

    tools: Mapping[str, Tool]
    bare: bool
    constrained: bool = False
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    closed: bool = False

    def begin_call(self, name: str) -> None:
        # No grammar has checked a call without its opener, so it cannot be one of a strict tool.
        if not name or (self.bare and (name not in self.tools or self.tools[name].strict)):
            raise Malformed
        self.name = name

    def add_arguments(self, json_text: str) -> None:
        self.arguments.append(json_text)

    def end_call(self) -> None:
        self.closed = True

    def replay(self, listener: Listener) -> None:
        listener.begin_call(self.name)
        listener.add_arguments("".join(self.arguments))
        listener.end_call()


def _without_calls(text: str, syntax: CallSyntax) -> str:
    """Overwrites each call, so that a fence in its values does not count. The length is kept."""
    first, *parts = text.split(syntax.opener)
    for index, part in enumerate(parts):
        if part.lstrip().startswith(syntax.block_start) and (end := part.find(syntax.closer)) > 0:
            parts[index] = "x" * end + part[end:]
    return syntax.opener.join([first, *parts])


class Lookahead:
    def __init__(self, scanner: Scanner, tools: Mapping[str, Tool]) -> None:
        self.in_call = False
        self._scanner, self._tools = scanner, tools
        self._reread = self._furthest = 0
        self._calls_end_reply = False
        self._fences: LaterFences | None = None

    @property
    def affordable(self) -> bool:
        """Parsing stays linear: after many long false starts, a further one is taken for text."""
        return self._reread <= _MOST_REREADS * max(self._furthest, self._scanner.position)

    def go_back(self, position: int) -> None:
        self._furthest = max(self._furthest, self._scanner.position)
        self._reread += self._scanner.position - position
        self._scanner.rewind(position)

    def bare_call(self, syntax: CallSyntax) -> Reading[Trial | None]:
        """Takes a closed block that has no opener, if it names an offered tool."""
        start = self._scanner.position
        if self.affordable and (trial := (yield from self._try(syntax))).closed:
            return trial
        self.go_back(start)
        return None

    def example(self, syntax: CallSyntax) -> Reading[str]:
        """Takes calls as text if prose follows them. In a syntax with no opener, nothing else marks an example."""
        scanner, start = self._scanner, self._scanner.position
        if self._calls_end_reply or not self.affordable:
            return ""
        called = (yield from self._calls(syntax)).closed
        self._calls_end_reply = called and scanner.exhausted
        if called and not self._calls_end_reply:
            return scanner.since(start)
        self.go_back(start)
        return ""

    def skip_to_closer(self, syntax: CallSyntax) -> Reading[None]:
        """Drops the text before the closer, if that comes before any other call."""
        scanner, start = self._scanner, self._scanner.position
        found = yield from scanner.pass_on(discard, syntax.closer, syntax.opener, "\n" + syntax.block_start)
        if found != syntax.closer:
            scanner.rewind(start)

    def quoted_calls(self, syntax: CallSyntax, lines: Lines) -> Reading[str | None]:
        """Takes calls in code as text. Takes none if the model has only left its code open, and is calling.

        Returns None if no whole call begins here.
        """
        scanner, start = self._scanner, self._scanner.position
        if not (self.affordable and (yield from self._calls(syntax)).closed):
            self.go_back(start)
            return None
        if lines.fence:
            length = len(scanner.since(start).rstrip(SPACE))
            quoted = yield from self._fence_closes(syntax, lines.fence)
        else:
            quoted = yield from self._span_closes(lines.span, scanner.since(start).rstrip(" ").endswith("\n"))
            length = scanner.position - start
        self.go_back(start)
        return (yield from scanner.characters(length if quoted else 0))

    def _fence_closes(self, syntax: CallSyntax, fence: str) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.position
        if (yield from scanner.sees(fence + "\n")):
            return True
        if self._fences is None:
            self._fences = LaterFences(_without_calls((yield from scanner.rest()), syntax), start)
        return scanner.cut_short or self._fences.close(fence, start)

    def _span_closes(self, backticks: int, line_ended: bool) -> Reading[bool]:
        """Reads through the backticks that close inline code. Those that begin a word open other code."""
        scanner, before = self._scanner, self._scanner.position - 1
        if line_ended and not (yield from scanner.sees("`")):
            return scanner.exhausted and scanner.cut_short
        while (found := (yield from scanner.pass_on(discard, "`", "\n"))) == "`":
            spaced, start = scanner.since(before)[-1] in SPACE, scanner.position
            yield from scanner.skip("`")
            before = scanner.position - 1
            if scanner.position - start == backticks:
                return not spaced or scanner.exhausted or bool((yield from scanner.sees(*SPACE, *",.;:!?)")))
        return found is None and scanner.cut_short

    def thought_at_call(self, syntax: CallSyntax, closer: str) -> Reading[str]:
        """Takes text that is still reasoning, though it begins like a call. Takes none if a real call begins here."""
        start = self._scanner.position
        length = (yield from self._thought_length(syntax, closer)) if self.affordable else 1
        self.go_back(start)
        return (yield from self._scanner.characters(length))

    def _thought_length(self, syntax: CallSyntax, closer: str) -> Reading[int]:
        """A call that the model goes on to think about, or makes again after the closer, is a draft."""
        scanner, start = self._scanner, self._scanner.position
        trial = yield from self._calls(syntax)
        if not trial.closed:
            broke_off = scanner.exhausted and not trial.bare and trial.name in self._tools
            return 0 if broke_off and closer not in scanner.since(start) else 1
        end = scanner.position
        while (found := (yield from scanner.pass_on(discard, closer, syntax.opener or closer))) not in (closer, None):
            if not (yield from self._calls(syntax)).closed and closer in scanner.since(end):
                return end - start
            end = scanner.position
        length, thinks_on = scanner.position - start, scanner.position > end
        if found is None:
            return length if thinks_on and scanner.cut_short else 0
        if thinks_on:
            return length
        answer = (yield from scanner.rest()).removeprefix(closer).strip(SPACE)
        return length if (answer if trial.bare else syntax.opener in answer) else 0

    def _calls(self, syntax: CallSyntax) -> Reading[Trial]:
        """Passes over a run of calls and their closers. Returns the first."""
        scanner = self._scanner
        first = trial = yield from self._try(syntax)
        while trial.closed:
            yield from scanner.skip_all(*syntax.closers)
            if not (yield from scanner.peek(syntax.opener or syntax.block_start, syntax.block_start)):
                break
            trial = yield from self._try(syntax)
        return first

    def _try(self, syntax: CallSyntax) -> Reading[Trial]:
        trial = Trial(self._tools, bare=not (yield from self._scanner.take(syntax.opener)))
        self.in_call = True
        try:
            yield from syntax.read(self._scanner, trial, trial.bare)
        except Malformed:
            pass
        finally:
            self.in_call = False
        return trial
