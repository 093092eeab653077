"""Finds the end of an unquoted value between tags, where the model may omit or repeat the closing tag."""

import re
from typing import NamedTuple

from tandem.cluster.text.tool_parsers.scanner import SPACE, Malformed, Reading, Scanner, Sink, discard

_PLAIN_KEY = re.compile(r"[\w.$-]+")


class Tags(NamedTuple):
    opener: str
    closer: str
    call: str  # before the name
    call_end: str
    parameter: str  # before the key
    parameter_end: str
    name_end: str  # after a name or a key


class RawValues:
    """Reads the values of one call. Under a grammar no tag can slip, so `mends` is false there."""

    def __init__(self, scanner: Scanner, tags: Tags, keys: set[str], mends: bool) -> None:
        self._scanner, self._tags, self._mends = scanner, tags, mends
        self._listed = keys
        self._given: set[str] = set()
        self._own_lines = False  # this value's tags stand on lines of their own
        self._stem = tags.parameter_end.replace("/", "").removesuffix(">")
        self._tail = ""  # of this value
        self._holds_opener = False  # this value holds a tag that a closer may belong to
        self._surveyed = 0  # the position up to which the next two are known
        self._after_closer: dict[str, int] = {}  # where a key last follows a closer
        self._in_example: set[int] = set()  # where keys stand among tags that cannot be the call's own

    def key(self) -> Reading[str]:
        key = yield from self._scanner.line_before(self._tags.name_end)
        self._given.add(key)
        return key

    def whole(self, padded: bool) -> Reading[str]:
        parts: list[str] = []
        yield from self.read(parts.append, padded)
        return "".join(parts)

    def read(self, sink: Sink, padded: bool) -> Reading[None]:
        """The line breaks around a `padded` value belong to its tags."""
        scanner, tags = self._scanner, self._tags
        self._own_lines = padded and bool((yield from scanner.sees("\n")))
        first, self._tail, self._holds_opener = self._own_lines, "", False

        def emit(text: str) -> None:
            nonlocal first
            self._note(text)
            sink(text[1:] if first else text)
            first = False

        markers = [tags.parameter_end, *["\n" + tags.parameter_end] * padded]
        if self._mends:
            markers += ["\n" + tags.parameter, "\n" + tags.call_end, "\n" + tags.closer, tags.call_end]
        while found := (yield from scanner.pass_on(emit, *markers)):
            start = scanner.position
            if (yield from self._ends_value(found)):
                return
            end = scanner.position
            scanner.rewind(start)
            if self._mends and (yield from self._may_end_call(found)):
                held = yield from self._settle(markers)
                if held:
                    emit(held)
                return
            scanner.rewind(start)
            emit((yield from scanner.characters(end - start)))
        raise Malformed

    def _note(self, text: str) -> None:
        text = self._tail + text
        self._holds_opener |= self._stem in text
        self._tail = text[-len(self._stem) :]

    def _ends_value(self, found: str) -> Reading[bool]:
        """Takes the marker. If the value ends there, the scanner is left where the call's structure resumes."""
        scanner, tags = self._scanner, self._tags
        yield from scanner.take(found)
        end = scanner.position
        if found == "\n" + tags.parameter:
            yield from scanner.pass_on(discard, tags.name_end, "\n")
            key = scanner.since(end)
            resumes = bool((yield from scanner.sees(tags.name_end))) and (yield from self._is_next(key, end))
            scanner.rewind(end - len(tags.parameter) if resumes else end)
            return resumes
        if not found.endswith(tags.parameter_end):
            return False
        in_line = self._own_lines and found == tags.parameter_end
        yield from scanner.skip()
        # Before another closer, this one is text if it is a word of a sentence or closes a tag in the value.
        is_text = self._holds_opener or (in_line and self._tail.endswith(" "))
        while self._mends and not is_text and (yield from scanner.take(tags.parameter_end)):
            end = scanner.position
            yield from scanner.skip()
        others = (tags.closer, tags.opener, tags.call) if self._mends else ()
        following = yield from scanner.peek(tags.parameter, tags.call_end, *others)
        if scanner.exhausted or (following and not (in_line and (yield from self._is_in_sentence(end, following)))):
            return True
        scanner.rewind(end)
        return False

    def _is_next(self, key: str, position: int) -> Reading[bool]:
        """A parameter's tag begins a line of an open value. It is text if the call gives that key elsewhere."""
        unlisted = bool(self._listed) and key not in self._listed
        if key in self._given or (unlisted and not _PLAIN_KEY.fullmatch(key)):
            return False
        if position >= self._surveyed:
            self._scanner.rewind(position - len(self._tags.parameter) - 1)
            yield from self._survey()
        return self._after_closer.get(key, 0) <= position and not (unlisted and position in self._in_example)

    def _survey(self) -> Reading[None]:
        """Notes the keys in the rest of the call, in one pass."""
        scanner, tags = self._scanner, self._tags
        unclosed: list[int] = []
        while found := (yield from scanner.pass_on(discard, tags.parameter_end, "\n" + tags.parameter, tags.call)):
            if found == tags.call:
                if (yield from self._begins_call_with_parameter()):
                    break
                continue
            yield from scanner.take(found)
            closed = found == tags.parameter_end
            if closed:
                yield from scanner.skip_all(found)
                if (yield from scanner.sees(tags.call_end, tags.closer, tags.opener, tags.call)) or scanner.exhausted:
                    break
                if not (yield from scanner.take(tags.parameter)):
                    self._in_example.update(unclosed)
                    unclosed = []
                    continue
            start = scanner.position
            yield from scanner.pass_on(discard, tags.name_end, "\n")
            key = scanner.since(start)
            if closed:
                self._after_closer[key], unclosed = start, []
            elif key in self._given:
                self._in_example.update(unclosed)
                unclosed = []
            else:
                unclosed.append(start)
        self._surveyed = scanner.position

    def _is_in_sentence(self, start: int, tag: str) -> Reading[bool]:
        """Tags that end the call are text if words follow them on the same line."""
        scanner, tags, here = self._scanner, self._tags, self._scanner.position
        if not self._mends or tag == tags.parameter or "\n" in scanner.since(start):
            return False
        while (yield from scanner.take(tags.call_end, tags.closer)):
            yield from scanner.skip(" ")
        ends = (yield from scanner.peek("\n", tags.opener)) or scanner.exhausted
        scanner.rewind(here)
        return not ends

    def _may_end_call(self, found: str) -> Reading[bool]:
        if found in ("\n" + self._tags.call_end, "\n" + self._tags.closer):
            return True
        return found == self._tags.call_end and (yield from self._closes_wrapper(found))

    def _closes_wrapper(self, found: str) -> Reading[bool]:
        scanner, tags, start = self._scanner, self._tags, self._scanner.position
        yield from scanner.take(found)
        yield from scanner.skip()
        closes = found.endswith(tags.closer) or (
            yield from scanner.sees(tags.call_end, tags.closer, tags.call, tags.opener)
        )
        scanner.rewind(start)
        return bool(closes)

    def _settle(self, markers: list[str]) -> Reading[str]:
        """The call seems to end, though the value is open. Returns the rest of the value.

        The tags are text if the value's own closer follows them. Another call's parameter, or the reply's end, shows
        that the closer is missing.
        """
        scanner, tags, start = self._scanner, self._tags, self._scanner.position
        call_end, in_next_call = None, False
        while found := (yield from scanner.pass_on(self._note, *markers, tags.call)):
            here = scanner.position
            if found == tags.call:
                in_next_call = True
                if (yield from self._begins_call_with_parameter()):
                    break
                continue
            if call_end is None and not in_next_call and found.endswith((tags.call_end, tags.closer)):
                call_end = here if (yield from self._closes_wrapper(found)) else None
            if (yield from self._ends_value(found)):
                return scanner.since(start)[: here - start]
        if found is None and scanner.cut_short:
            raise Malformed
        scanner.rewind(start)
        rest = yield from scanner.characters((call_end or start) - start)
        yield from scanner.skip()
        return rest

    def _begins_call_with_parameter(self) -> Reading[bool]:
        """Takes the call's tag."""
        scanner, tags = self._scanner, self._tags
        yield from scanner.take(tags.call)
        start = scanner.position
        yield from scanner.pass_on(discard, tags.name_end, "\n", "<")
        yield from scanner.skip(tags.name_end + ">" + SPACE)
        begins = yield from scanner.sees(tags.parameter)
        scanner.rewind(start)
        return bool(begins)
