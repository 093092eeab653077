"""Describes what a model's output may contain, and builds the grammar that enforces it."""

from dataclasses import dataclass

from tandem.cluster.text.grammar.builder import ANY_TEXT, GrammarBuilder, any_of, literal
from tandem.cluster.text.grammar.json_schema import Schema, SchemaError
from tandem.cluster.text.grammar.validation import grammar_error
from tandem.cluster.text.tool_parsers.base import Tool, ToolParser

_GAP = r"/[ \n]{1,4}/?"
_LEADING_SPACE = r"/[ \t\r\n]*/"


@dataclass(frozen=True)
class ReasoningMarkers:
    """The tags around a model's reasoning."""

    start_tag: str
    end_tag: str
    label: str = ""  # This word follows the start tag.

    @property
    def inline_tags(self) -> tuple[str, str]:
        """The texts before and after a thought that is left in the content."""
        return f"{self.start_tag}{self.label}\n", f"\n{self.end_tag}\n\n"


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """The structure of one request's output. The output parser and the grammar both follow it."""

    reasoning: ReasoningMarkers | None = None
    starts_in_reasoning: bool = False  # The prompt ends with the reasoning's start tag.
    reasoning_closed: bool = False  # The prompt ends with the reasoning's end tag, so a grammar allows no reasoning.
    prefix: str = ""  # The output continues this content or reasoning.
    tool_parser: ToolParser | None = None  # This is None if no tool may be called.
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = True
    schema: Schema | None = None  # Content must be JSON that matches this schema.

    @property
    def constrained(self) -> bool:
        """Whether the output needs a grammar."""
        return self.must_call or self.schema is not None or any(tool.strict for tool in self.tools)

    def answer_grammar(self, builder: GrammarBuilder) -> str:
        """Return the grammar of everything that follows the reasoning."""
        gap = _GAP if self.reasoning and not self.reasoning_closed else ""
        options = [] if self.schema is None or self.must_call else [builder.json(self.schema, exact=True)]
        if parser := self.tool_parser:
            calls = parser.grammar(builder, self.tools, self.parallel)
            if not self.must_call and self.schema is None:
                return _text_or_calls(builder, self, parser.start_tag, calls)
            options.append(f"{literal(parser.start_tag)} {calls}" if parser.start_tag else calls)
            gap = _GAP if parser.start_tag else gap
        return f"{gap} {any_of(options)}"


def build_grammar(spec: OutputSpec) -> str:
    """Return a validated grammar for the output, or raise SchemaError.

    Like the parser, the grammar works on text, so the two agree whichever tokens spell a tag.
    """
    builder = GrammarBuilder()
    start = spec.answer_grammar(builder)
    if (reasoning := spec.reasoning) and not spec.reasoning_closed:
        if spec.starts_in_reasoning:
            start = f"{builder.text_through(reasoning.end_tag)} {start}"
        else:
            thought = builder.text_through(reasoning.end_tag, f"{literal(reasoning.start_tag)} {ANY_TEXT}")
            start = f"{thought}? {start}"
    grammar = builder.grammar(start)
    if fault := grammar_error(grammar):
        raise SchemaError(fault)
    return grammar


def _text_or_calls(builder: GrammarBuilder, spec: OutputSpec, start_tag: str, calls: str) -> str:
    openings = [*([spec.reasoning.start_tag] if spec.reasoning else []), *([] if start_tag else ["{"])]
    text = ANY_TEXT + "".join(f" & ~({_LEADING_SPACE} {literal(each)} {ANY_TEXT})" for each in openings)
    builder.define("TEXT", text)
    return any_of(["TEXT", f"{builder.text_through(start_tag, 'TEXT')} {calls}" if start_tag else calls])
