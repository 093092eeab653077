"""Takes a reply apart, as it arrives, into reasoning, content and tool calls."""

import contextlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

from tandem.cluster.text.calls.base import CallSyntax, Tool
from tandem.cluster.text.reply_form import Reasoning, ReplyForm
from tandem.cluster.text.scanner import SPACE, Malformed, Reading, Scanner, discard

Kind = Literal["reasoning", "content", "call", "arguments"]


class Piece(NamedTuple):
    """A `call` holds the whole name. The `arguments` after it add up to JSON, unless the model broke off."""

    kind: Kind
    text: str


class _OnlyCallMade(Exception):
    pass


class ReplyParser:
    """The pieces, joined, are the same however the text is cut. White space next to markup is dropped with it."""

    def __init__(self, form: ReplyForm) -> None:
        self.tools: Mapping[str, Tool] = {tool.name: tool for tool in form.tools}
        self.constrained = form.constrained
        self.reasons = form.begins_reasoning  # at this point
        self.calls = 0
        self.done = False  # nothing more is wanted
        self._form = form
        self._scanner = Scanner()
        self._pieces: list[Piece] = []
        self._space = ""  # held until text follows
        self._spoken = self._in_call = False
        self._reader = self._read()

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
        self._scanner.unmark()
        self._pieces.append(Piece("call", name))
        self._space = self._space if self._spoken else ""
        self._in_call = True
        self.calls += 1

    def add_arguments(self, json_text: str) -> None:
        if json_text:
            self._pieces.append(Piece("arguments", json_text))

    def end_call(self) -> None:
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
        scanner, syntax = self._scanner, self._form.syntax
        scanner.mark()
        yield from scanner.skip()
        if (yield from scanner.take(reasoning.opener)):
            self.reasons = True
            yield from scanner.take(reasoning.label)
            yield from scanner.skip()
        if not self.reasons:
            return scanner.rewind()
        scanner.unmark()
        interruptions = [syntax.opener] if syntax and syntax.interrupts_reasoning and not self.constrained else []
        yield from scanner.pass_on(lambda text: self._say(text, "reasoning"), reasoning.closer, *interruptions)
        yield from scanner.take(reasoning.closer)
        self.reasons, self._space = False, ""
        yield from scanner.skip()

    def _read_content_and_calls(self, syntax: CallSyntax) -> Reading[None]:
        scanner = self._scanner
        if not syntax.opener:
            yield from self._read_calls(syntax)
        elif self._form.schema is not None:  # An answer in JSON may spell the opener in a string.
            yield from scanner.skip()
        if syntax.opener and (self._form.schema is None or (yield from scanner.peek(syntax.opener))):
            while (yield from scanner.pass_on(self._say, syntax.opener)):
                yield from scanner.take(syntax.opener)
                yield from self._read_calls(syntax)
        yield from scanner.pass_on(self._say)
        if self._space and not self.calls:
            self._pieces.append(Piece("content", self._space))

    def _read_calls(self, syntax: CallSyntax) -> Reading[None]:
        """What turns out to be no call is content. The rest of a call that goes wrong is dropped."""
        scanner, calls_before = self._scanner, self.calls
        scanner.mark()
        try:
            yield from syntax.read(scanner, self)
        except Malformed:
            tagged = bool(syntax.opener)
            broke_off = scanner.exhausted and scanner.cut_short and (tagged or self._form.must_call)
            is_text = not broke_off and not (self.calls > calls_before if tagged else self._in_call)
            scanner.rewind() if is_text else scanner.unmark()
            if tagged:
                yield from scanner.pass_on(self._say if is_text else discard, syntax.closer, syntax.opener)
                yield from scanner.take(syntax.closer)
            elif not is_text:
                yield from scanner.pass_on(discard)
            if self._in_call:
                self.end_call()
            if is_text:
                return
        scanner.unmark()
        yield from scanner.skip()

    def _say(self, text: str, kind: Kind = "content") -> None:
        if words := text.rstrip(SPACE):
            self._pieces.append(Piece(kind, self._space + words))
            self._space = ""
            self._spoken |= kind == "content"
        self._space += text[len(words) :]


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
