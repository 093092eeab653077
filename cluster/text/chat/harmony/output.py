"""The grammar and the parser of a reply in Harmony."""

from dataclasses import dataclass

from tandem.cluster.text.chat.markdown import MarkdownTracker
from tandem.cluster.text.chat.output_parser import Fragment, OutputParser
from tandem.cluster.text.chat.output_spec import OutputSpec, ReasoningMarkers
from tandem.cluster.text.grammar.builder import ANY_TEXT, GrammarBuilder, any_of, literal
from tandem.cluster.text.tool_parsers.harmony import (
    CHANNEL,
    CHANNELS,
    END,
    JSON_TYPE,
    MESSAGE,
    NEXT_MESSAGE,
    START,
    HarmonyToolParser,
    read_header,
)
from tandem.cluster.text.tool_parsers.scanner import Malformed, Parsing, discard


class _AnalysisMarkers(ReasoningMarkers):
    @property
    def inline_tags(self) -> tuple[str, str]:
        """As in llama.cpp, the next message's header is left out."""
        return self.start_tag, END


ANALYSIS, COMMENTARY, FINAL = (f"{CHANNEL}{channel}{MESSAGE}" for channel in CHANNELS)
REASONING = _AnalysisMarkers(ANALYSIS, NEXT_MESSAGE)
TOOL_PARSER = HarmonyToolParser()

_HEADER_STARTS = f"{START}assistant", *(CHANNEL + channel for channel in CHANNELS)


@dataclass(frozen=True, kw_only=True)
class HarmonySpec(OutputSpec):
    """The output follows `<|start|>assistant`, or else `prefix` inside a message."""

    def answer_grammar(self, builder: GrammarBuilder) -> str:
        if self.prefix and not self.starts_in_reasoning:
            return ANY_TEXT
        options = [TOOL_PARSER.grammar(builder, self.tools, self.parallel)] if self.tool_parser else []
        if not self.must_call and self.schema is not None:
            header = builder.terminal(f"{literal(CHANNEL + 'final')} {JSON_TYPE} {literal(MESSAGE)}")
            options.append(f"{header} {builder.json(self.schema, exact=True)}")
        elif not self.must_call:
            preamble = builder.text_through(NEXT_MESSAGE, f"{literal(COMMENTARY)} {ANY_TEXT}")
            return f"{preamble}? {any_of([*options, builder.terminal(f'{literal(FINAL)} {ANY_TEXT}')])}"
        return any_of(options)


class HarmonyOutputParser(OutputParser):
    """The analysis channel is the reasoning, and the others are the content. A blank line separates two messages."""

    _has_reasoning = False

    def _read_output(self) -> Parsing[None]:
        scanner, spec = self._scanner, self._spec
        if spec.prefix:
            yield from self._read_body("analysis" if spec.starts_in_reasoning else "final")
        while True:
            if not (yield from scanner.peek_marker(END)):
                self._in_reasoning = False
                header = yield from read_header(scanner)
                if header.recipient and spec.tool_parser:
                    yield from self._read_call(header.recipient)
                else:
                    self._in_reasoning = header.channel == "analysis"
                    follows_text = self._has_reasoning if self._in_reasoning else self._has_content
                    self._held_space, self._markdown = ["\n\n"] * follows_text, MarkdownTracker()
                    yield from scanner.skip()
                    yield from self._read_body(header.channel)
            yield from scanner.skip_all(END)
            if scanner.exhausted:
                return

    def _read_call(self, recipient: str) -> Parsing[None]:
        scanner = self._scanner
        if (yield from scanner.peek_marker(END)) is None and scanner.exhausted and scanner.truncated:
            return  # Even the name may be incomplete.
        try:
            yield from TOOL_PARSER.read_body(scanner, self, recipient)
        except Malformed:  # The rest of a malformed call is dropped.
            yield from scanner.read_until(discard, END)
            if self._in_call:
                self.end_call()

    def _read_body(self, channel: str) -> Parsing[None]:
        """Read a message's text. A grammar ends it in only one way, so nothing else does."""
        scanner, start = self._scanner, self._scanner.position
        if self.constrained:
            yield from scanner.read_until(self._emit, *[NEXT_MESSAGE] * (channel != "final"))
        else:
            while marker := (yield from scanner.read_until(self._emit, END, *_HEADER_STARTS)):
                position = scanner.position
                mentioned = yield from self._mentioned_length(marker, channel)
                self._lookahead.backtrack(position)
                if not mentioned:
                    break
                self._emit((yield from scanner.read(mentioned)))
        has_text = scanner.position > start
        self._has_reasoning |= self._in_reasoning and has_text
        if has_text and self._held_space and channel == "final" and scanner.exhausted:
            self._fragments.append(Fragment("content", "".join(self._held_space)))

    def _mentioned_length(self, marker: str, channel: str) -> Parsing[int]:
        """Count the characters from this marker on that only mention markup. Return 0 if it ends the message."""
        scanner, markdown, start = self._scanner, self._markdown, self._scanner.position
        if not self._lookahead.within_budget:
            return 0 if marker == END else len(marker)
        in_code = bool(markdown.fence or markdown.span)
        if marker == END:
            yield from scanner.skip_all(END)
            if scanner.exhausted:
                return 0
            if not (yield from scanner.peek_marker(START, CHANNEL)):
                return len(END) * (not scanner.exhausted and (in_code or channel == "final"))
            if channel != "final":  # Only the last message can quote the end of one and the start of another.
                return 0
        elif channel == "analysis":  # A header is part of the reasoning if that has an end of its own.
            found = yield from scanner.read_until(discard, END)
            return scanner.position - start if found or scanner.truncated else 0
        return len(marker) * (in_code and (yield from self._lookahead.code_closes(TOOL_PARSER, markdown)))
