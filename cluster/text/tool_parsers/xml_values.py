"""Finds the end of an unquoted value between tags, even if the model omits or repeats the closing tag."""

import re
from typing import NamedTuple

from tandem.cluster.text.tool_parsers.scanner import SPACE, Malformed, Parsing, Scanner, Sink, discard

_PLAIN_KEY = re.compile(r"[\w.$-]+")


class XmlTags(NamedTuple):
    start_tag: str
    end_tag: str
    call: str  # This comes before a tool's name.
    call_end: str
    parameter: str  # This comes before a key.
    parameter_end: str
    name_end: str  # This comes after a name or a key.


class XmlValueReader:
    """Reads the values of one call. `repairs` is false under a grammar, where no tag can be missing."""

    def __init__(self, scanner: Scanner, tags: XmlTags, keys: set[str], repairs: bool) -> None:
        self._scanner, self._tags, self._repairs = scanner, tags, repairs
        self._known_keys = keys
        self._seen_keys: set[str] = set()
        self._multiline = False  # The current value's tags are on lines of their own.
        self._tag_prefix = tags.parameter_end.replace("/", "").removesuffix(">")
        self._tail = ""  # These are the last characters of the current value.
        self._has_start_tag = False  # The current value contains a start tag, to which an end tag may belong.
        self._scanned_to = 0  # `_scan_keys` has filled the next two attributes up to this position.
        self._last_closed_key: dict[str, int] = {}  # Each key last follows an end tag at this position.
        self._example_keys: set[int] = set()  # Keys at these positions are among tags that cannot be the call's own.

    def key(self) -> Parsing[str]:
        key = yield from self._scanner.read_name(self._tags.name_end)
        self._seen_keys.add(key)
        return key

    def read_text(self, padded: bool) -> Parsing[str]:
        parts: list[str] = []
        yield from self.read(parts.append, padded)
        return "".join(parts)

    def read(self, sink: Sink, padded: bool) -> Parsing[None]:
        """Pass one value to `sink`. The line breaks around a `padded` value belong to its tags."""
        scanner, tags = self._scanner, self._tags
        self._multiline = padded and bool((yield from scanner.peek("\n")))
        first, self._tail, self._has_start_tag = self._multiline, "", False

        def emit(text: str) -> None:
            nonlocal first
            self._track(text)
            sink(text[1:] if first else text)
            first = False

        markers = [tags.parameter_end, *["\n" + tags.parameter_end] * padded]
        if self._repairs:
            markers += ["\n" + tags.parameter, "\n" + tags.call_end, "\n" + tags.end_tag, tags.call_end]
        while found := (yield from scanner.read_until(emit, *markers)):
            start = scanner.position
            if (yield from self._ends_value(found)):
                return
            end = scanner.position
            scanner.rewind(start)
            if self._repairs and (yield from self._may_end_call(found)):
                held = yield from self._read_past_call_end(markers)
                if held:
                    emit(held)
                return
            scanner.rewind(start)
            emit((yield from scanner.read(end - start)))
        raise Malformed

    def _track(self, text: str) -> None:
        text = self._tail + text
        self._has_start_tag |= self._tag_prefix in text
        self._tail = text[-len(self._tag_prefix) :]

    def _ends_value(self, found: str) -> Parsing[bool]:
        """Consume the marker, and tell whether it ends the value. If so, the cursor is at the call's next tag."""
        scanner, tags = self._scanner, self._tags
        yield from scanner.accept(found)
        end = scanner.position
        if found == "\n" + tags.parameter:
            yield from scanner.read_until(discard, tags.name_end, "\n")
            key = scanner.text_since(end)
            resumes = bool((yield from scanner.peek(tags.name_end))) and (yield from self._starts_parameter(key, end))
            scanner.rewind(end - len(tags.parameter) if resumes else end)
            return resumes
        if not found.endswith(tags.parameter_end):
            return False
        in_line = self._multiline and found == tags.parameter_end
        yield from scanner.skip()
        # An end tag before another one is text if it is part of a sentence, or closes a tag in the value.
        is_text = self._has_start_tag or (in_line and self._tail.endswith(" "))
        while self._repairs and not is_text and (yield from scanner.accept(tags.parameter_end)):
            end = scanner.position
            yield from scanner.skip()
        others = (tags.end_tag, tags.start_tag, tags.call) if self._repairs else ()
        following = yield from scanner.peek_marker(tags.parameter, tags.call_end, *others)
        if scanner.exhausted or (following and not (in_line and (yield from self._is_in_sentence(end, following)))):
            return True
        scanner.rewind(end)
        return False

    def _starts_parameter(self, key: str, position: int) -> Parsing[bool]:
        """Tell whether a parameter tag that starts a line in an unclosed value starts the next parameter.

        It is text if the call gives that key elsewhere.
        """
        unlisted = bool(self._known_keys) and key not in self._known_keys
        if key in self._seen_keys or (unlisted and not _PLAIN_KEY.fullmatch(key)):
            return False
        if position >= self._scanned_to:
            self._scanner.rewind(position - len(self._tags.parameter) - 1)
            yield from self._scan_keys()
        return self._last_closed_key.get(key, 0) <= position and not (unlisted and position in self._example_keys)

    def _scan_keys(self) -> Parsing[None]:
        """Record the keys in the rest of the call, in one pass."""
        scanner, tags = self._scanner, self._tags
        unclosed: list[int] = []
        while found := (yield from scanner.read_until(discard, tags.parameter_end, "\n" + tags.parameter, tags.call)):
            if found == tags.call:
                if (yield from self._begins_call_with_parameter()):
                    break
                continue
            yield from scanner.accept(found)
            closed = found == tags.parameter_end
            if closed:
                yield from scanner.skip_all(found)
                ending = yield from scanner.peek(tags.call_end, tags.end_tag, tags.start_tag, tags.call)
                if ending or scanner.exhausted:
                    break
                if not (yield from scanner.accept(tags.parameter)):
                    self._example_keys.update(unclosed)
                    unclosed = []
                    continue
            start = scanner.position
            yield from scanner.read_until(discard, tags.name_end, "\n")
            key = scanner.text_since(start)
            if closed:
                self._last_closed_key[key], unclosed = start, []
            elif key in self._seen_keys:
                self._example_keys.update(unclosed)
                unclosed = []
            else:
                unclosed.append(start)
        self._scanned_to = scanner.position

    def _is_in_sentence(self, start: int, tag: str) -> Parsing[bool]:
        """Tell whether words follow the call's end tags on the same line, which makes those tags text."""
        scanner, tags, here = self._scanner, self._tags, self._scanner.position
        if not self._repairs or tag == tags.parameter or "\n" in scanner.text_since(start):
            return False
        while (yield from scanner.accept(tags.call_end, tags.end_tag)):
            yield from scanner.skip(" ")
        ends = (yield from scanner.peek_marker("\n", tags.start_tag)) or scanner.exhausted
        scanner.rewind(here)
        return not ends

    def _may_end_call(self, found: str) -> Parsing[bool]:
        if found in ("\n" + self._tags.call_end, "\n" + self._tags.end_tag):
            return True
        return found == self._tags.call_end and (yield from self._closes_wrapper(found))

    def _closes_wrapper(self, found: str) -> Parsing[bool]:
        scanner, tags, start = self._scanner, self._tags, self._scanner.position
        yield from scanner.accept(found)
        yield from scanner.skip()
        closes = found.endswith(tags.end_tag) or (
            yield from scanner.peek(tags.call_end, tags.end_tag, tags.call, tags.start_tag)
        )
        scanner.rewind(start)
        return bool(closes)

    def _read_past_call_end(self, markers: list[str]) -> Parsing[str]:
        """Return the rest of a value that is still open where the call seems to end.

        The tags are text if the value's own end tag follows them. Another call's parameter, or the end of the output,
        shows that the end tag is missing.
        """
        scanner, tags, start = self._scanner, self._tags, self._scanner.position
        call_end, in_next_call = None, False
        while found := (yield from scanner.read_until(self._track, *markers, tags.call)):
            here = scanner.position
            if found == tags.call:
                in_next_call = True
                if (yield from self._begins_call_with_parameter()):
                    break
                continue
            if call_end is None and not in_next_call and found.endswith((tags.call_end, tags.end_tag)):
                call_end = here if (yield from self._closes_wrapper(found)) else None
            if (yield from self._ends_value(found)):
                return scanner.text_since(start)[: here - start]
        if found is None and scanner.truncated:
            raise Malformed
        scanner.rewind(start)
        rest = yield from scanner.read((call_end or start) - start)
        yield from scanner.skip()
        return rest

    def _begins_call_with_parameter(self) -> Parsing[bool]:
        """Consume a call's tag, and tell whether a name and a parameter follow it."""
        scanner, tags = self._scanner, self._tags
        yield from scanner.accept(tags.call)
        start = scanner.position
        yield from scanner.read_until(discard, tags.name_end, "\n", "<")
        yield from scanner.skip(tags.name_end + ">" + SPACE)
        begins = yield from scanner.peek(tags.parameter)
        scanner.rewind(start)
        return bool(begins)
