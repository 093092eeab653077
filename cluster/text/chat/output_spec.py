"""What a reply may hold, and the grammar that holds a model to it."""

from dataclasses import dataclass

from tandem.cluster.text.grammar.builder import ANY_TEXT, Rules, either, literal
from tandem.cluster.text.grammar.json_schema import Schema, SchemaError
from tandem.cluster.text.grammar.validation import fault_in
from tandem.cluster.text.tool_parsers.base import CallSyntax, Tool

_GAP = r"/[ \n]{1,4}/?"
_LEADING_SPACE = r"/[ \t\r\n]*/"


@dataclass(frozen=True)
class Reasoning:
    opener: str
    closer: str
    label: str = ""  # follows the opener


@dataclass(frozen=True, kw_only=True)
class ReplyForm:
    reasoning: Reasoning | None = None
    begins_reasoning: bool = False  # the prompt has opened it
    reasoning_closed: bool = False  # the prompt has closed it, so a grammar allows no more
    continued: str = ""  # the content, or else the reasoning, that the reply goes on from
    syntax: CallSyntax | None = None  # None without tools
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = True
    schema: Schema | None = None  # of an answer that is not a call

    @property
    def constrained(self) -> bool:
        return self.must_call or self.schema is not None or any(tool.strict for tool in self.tools)


def grammar_of(form: ReplyForm) -> str:
    """It speaks of text, as the parser does, so the two agree whichever tokens spell a marker. Raises SchemaError."""
    rules = Rules()
    start = _answer(rules, form)
    if (reasoning := form.reasoning) and not form.reasoning_closed:
        if form.begins_reasoning:
            start = f"{rules.text_through(reasoning.closer)} {start}"
        else:
            thought = rules.text_through(reasoning.closer, f"{literal(reasoning.opener)} {ANY_TEXT}")
            start = f"{thought}? {start}"
    grammar = rules.grammar(start)
    if fault := fault_in(grammar):
        raise SchemaError(fault)
    return grammar


def _answer(rules: Rules, form: ReplyForm) -> str:
    gap = _GAP if form.reasoning and not form.reasoning_closed else ""
    options = [] if form.schema is None or form.must_call else [rules.json(form.schema, exact=True)]
    if syntax := form.syntax:
        calls = syntax.grammar(rules, form.tools, form.parallel)
        if not form.must_call and form.schema is None:
            return _text_or_calls(rules, form, syntax.opener, calls)
        options.append(f"{literal(syntax.opener)} {calls}" if syntax.opener else calls)
        gap = _GAP if syntax.opener else gap
    return f"{gap} {either(options)}"


def _text_or_calls(rules: Rules, form: ReplyForm, opener: str, calls: str) -> str:
    openings = [*([form.reasoning.opener] if form.reasoning else []), *([] if opener else ["{"])]
    text = ANY_TEXT + "".join(f" & ~({_LEADING_SPACE} {literal(each)} {ANY_TEXT})" for each in openings)
    rules.define("TEXT", text)
    return either(["TEXT", f"{rules.text_through(opener, 'TEXT')} {calls}" if opener else calls])
