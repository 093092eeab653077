"""Takes a reply apart, as it arrives, into reasoning, content and tool calls."""

import contextlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

from tandem.cluster.text.chat.lookahead import Lookahead
from tandem.cluster.text.chat.markdown import Lines
from tandem.cluster.text.chat.output_spec import Reasoning, ReplyForm
from tandem.cluster.text.tool_parsers.base import CallSyntax, Tool
from tandem.cluster.text.tool_parsers.free_form import InputDecoder
from tandem.cluster.text.tool_parsers.scanner import SPACE, Malformed, Reading, Scanner, discard

Kind = Literal["reasoning", "content", "call", "arguments"]


class Piece(NamedTuple):
    """A `call` holds the whole name. The `arguments` after it add up to JSON, unless the model broke off.

    For a free-form tool they add up to its raw text.
    """

    kind: Kind
    text: str


class _OnlyCallMade(Exception):
    pass


class ReplyParser:
    """The pieces, joined, are the same however the text is cut. White space next to markup is dropped with it."""

    def __init__(self, form: ReplyForm) -> None:
        self.tools: Mapping[str, Tool] = {tool.name: tool for tool in form.tools}
        self.constrained = form.constrained
        self.calls = 0
        self.done = False  # nothing more is wanted
        self._form = form
        self._scanner = Scanner()
        self._ahead = Lookahead(self._scanner, self.tools)
        self._lines = Lines(form.continued)
        self._pieces: list[Piece] = []
        self._space: list[str] = []  # held until text follows
        self._input: InputDecoder | None = None
        self._in_reasoning = form.begins_reasoning
        self._spoken = self._in_call = False
        self._reader = self._read()

    @property
    def reasons(self) -> bool:
        """The latest text is reasoning, as far as is known."""
        return self._in_reasoning and not self._ahead.in_call

    def push(self, text: str) -> list[Piece]:
        self._scanner.push(text)
        next(self._reader, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, text: str, *, cut_short: bool) -> list[Piece]:
        self._scanner.ended, self._scanner.cut_short = True, cut_short
        return self.push(text)

    def begin_call(self, name: str) -> None:
        if not name:
            raise Malformed
        self._pieces.append(Piece("call", name))
        self._space = self._space if self._spoken else []
        self._input = InputDecoder() if name in self.tools and self.tools[name].free_form else None
        self._in_call = True
        self.calls += 1

    def add_arguments(self, json_text: str) -> None:
        if text := self._input.push(json_text) if self._input else json_text:
            self._pieces.append(Piece("arguments", text))

    def end_call(self) -> None:
        if self._input and (text := self._input.finish()):
            self._pieces.append(Piece("arguments", text))
        self._in_call = False
        if not self._form.parallel:
            raise _OnlyCallMade

    def _read(self) -> Reading[None]:
        form = self._form
        if form.reasoning:
            yield from self._read_reasoning(form.reasoning)
        if form.syntax:
            with contextlib.suppress(_OnlyCallMade):
                yield from self._read_content_and_calls(form.syntax)
        else:
            yield from self._scanner.pass_on(lambda text: self._pieces.append(Piece("content", text)))
        self.done = True

    def _read_reasoning(self, reasoning: Reasoning) -> Reading[None]:
        """Reads every thought block that begins the reply, and drops a closer that closes none."""
        scanner = self._scanner
        if self._in_reasoning and self._form.continued:
            yield from self._read_thought(reasoning)
        while True:
            start = scanner.position
            yield from scanner.skip()
            marker = yield from scanner.take(reasoning.opener, reasoning.closer)
            if marker == reasoning.closer:
                self._in_reasoning = False
                yield from scanner.skip()
            elif marker or self._in_reasoning:
                self._in_reasoning = True
                yield from scanner.take(reasoning.label if marker else "")
                yield from scanner.skip()
                yield from self._read_thought(reasoning)
            else:
                scanner.rewind(start)
                self._space = []
                return

    def _read_thought(self, reasoning: Reasoning) -> Reading[None]:
        """A call ends the thought too. A grammar lets no call begin before the closer."""
        scanner, syntax = self._scanner, self._form.syntax
        if syntax is None or self.constrained:
            yield from scanner.pass_on(self._say, reasoning.closer)
        else:
            while (yield from self._say_until_call(syntax, reasoning.closer)):
                thought = yield from self._ahead.thought_at_call(syntax, reasoning.closer)
                if not thought:
                    break
                self._say(thought)
        yield from scanner.take(reasoning.closer)
        self._in_reasoning, self._lines = False, Lines()
        yield from scanner.skip()

    def _read_content_and_calls(self, syntax: CallSyntax) -> Reading[None]:
        scanner = self._scanner
        if not syntax.opener:
            yield from self._read_blocks(syntax)
        elif self._form.schema is not None:
            yield from scanner.skip()
        # An answer in JSON may spell a call in a string.
        if self._form.schema is None or (syntax.opener and (yield from scanner.peek(syntax.opener))):
            while (yield from self._say_until_call(syntax)):
                yield from self._read_call_or_text(syntax)
        yield from scanner.pass_on(self._say)
        if self._space and not self.calls:
            self._pieces.append(Piece("content", "".join(self._space)))

    def _say_until_call(self, syntax: CallSyntax, *endings: str) -> Reading[bool]:
        """Stops before an opener, or a block that begins a line. Returns False at an ending, or the end."""
        scanner, markers = self._scanner, ("\n", *endings, *filter(None, [syntax.opener]))
        while True:
            if self._lines.at_start and not self._lines.fence and (yield from scanner.sees(syntax.block_start)):
                return True
            found = yield from scanner.pass_on(self._say, *markers)
            if found != "\n":
                return found == syntax.opener
            self._say((yield from scanner.characters(1)))

    def _read_call_or_text(self, syntax: CallSyntax) -> Reading[None]:
        scanner, ahead, lines = self._scanner, self._ahead, self._lines
        if not syntax.opener and (example := (yield from ahead.example(syntax))):
            self._say(example)
        elif not (syntax.opener and (yield from scanner.peek(syntax.opener))):
            if trial := (yield from ahead.bare_call(syntax)):
                trial.replay(self)
                yield from self._drop_closers(syntax)
            else:
                self._say((yield from scanner.characters(1)))
        else:
            in_code = (lines.fence or lines.span) and not self.constrained
            quoted = (yield from ahead.quoted_calls(syntax, lines)) if in_code else ""
            if quoted:
                lines.pass_quote()
                self._emit(quoted)
                return
            yield from scanner.take(syntax.opener)
            if quoted is None or not (ahead.affordable and (yield from self._read_blocks(syntax))):
                self._say(syntax.opener)

    def _read_blocks(self, syntax: CallSyntax) -> Reading[bool]:
        """Reads the calls after one opener. Returns False, with nothing read, if no call begins there."""
        scanner, calls_before = self._scanner, self.calls
        while True:
            start = scanner.position
            try:
                yield from syntax.read(scanner, self, bare=False)
            except Malformed:
                if self._in_call:  # The rest of a call that goes wrong is dropped.
                    yield from scanner.pass_on(discard, *filter(None, [syntax.closer, syntax.opener]))
                    self.end_call()
                elif not (scanner.exhausted and scanner.cut_short and (syntax.opener or self._form.must_call)):
                    self._ahead.go_back(start)
                    if self.calls == calls_before:
                        return False
                    break
            yield from scanner.skip()
            if not (yield from scanner.peek(syntax.block_start)):
                break
        if syntax.opener:
            yield from self._ahead.skip_to_closer(syntax)
        yield from self._drop_closers(syntax)
        return True

    def _drop_closers(self, syntax: CallSyntax) -> Reading[None]:
        reasoning = self._form.reasoning
        yield from self._scanner.skip_all(*syntax.closers, *([reasoning.closer] if reasoning else []))
        self._lines = Lines()

    def _say(self, text: str) -> None:
        self._lines.feed(text)
        self._emit(text)

    def _emit(self, text: str) -> None:
        if words := text.rstrip(SPACE):
            self._pieces.append(Piece("reasoning" if self._in_reasoning else "content", "".join(self._space) + words))
            self._space = []
            self._spoken |= not self._in_reasoning
        if len(words) < len(text):
            self._space.append(text[len(words) :])


def joined(pieces: list[Piece], kind: Kind) -> str:
    return "".join([piece.text for piece in pieces if piece.kind == kind])


def calls_in(pieces: list[Piece]) -> list[tuple[str | None, str]]:
    """Names and arguments. The first has no name if it began before these pieces."""
    calls: list[tuple[str | None, list[str]]] = []
    for kind, text in pieces:
        if kind == "call":
            calls.append((text, []))
        elif kind == "arguments":
            calls = calls or [(None, [])]
            calls[-1][1].append(text)
    return [(name, "".join(parts)) for name, parts in calls]
