"""Turns one choice's tokens into content, reasoning and tool calls."""

from typing import Literal

from msgspec import Struct, field

from tandem.cluster.api.generation.inline_reasoning import InlineReasoning
from tandem.cluster.api.generation.job import Job
from tandem.cluster.api.generation.line_limits import LineLimits
from tandem.cluster.api.generation.served_model import ServedModel
from tandem.cluster.api.generation.stop_strings import StopStringFilter
from tandem.cluster.text.chat.dialects import output_parser_for
from tandem.cluster.text.chat.output_parser import Fragment, join_text
from tandem.workers.protocol.messages import Logprobs, RequestOutput


class Delta(Struct):
    """The new output of one choice.

    `fragments` may lag behind `tokens`, because an incomplete character, tag or stop string is held back.
    """

    index: int
    fragments: list[Fragment]
    tokens: list[int]
    logprobs: list[Logprobs]  # There is one for each token, if the request asks for log-probabilities.
    offsets: list[int]  # In that case, each token starts at this offset in the choice's text.
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stop_string: str | None = None  # This stop string ended the choice.
    drafted: list[bool] = field(default_factory=list)  # A token's flag is true if it was an accepted draft token.
    # Only a choice's first delta has these.
    prompt_logprobs: list[Logprobs] | None = None
    embedding: list[float] | None = None

    @property
    def text(self) -> str:
        return join_text(self.fragments, "content")


class OutputProcessor:
    """Detokenises one choice, parses its markup and applies its stop strings.

    The result does not depend on how the engine's steps divide the tokens. Stop strings apply only to the content, so
    they cannot cut reasoning or a call's arguments.
    """

    def __init__(self, index: int, job: Job, model: ServedModel) -> None:
        self.reasoning_tokens = 0
        self._index = index
        request, spec = job.requests[index], job.output_spec
        self._parser = output_parser_for(spec) if spec.reasoning or spec.tool_parser else None
        shown = model.marker_tokens if self._parser or request.grammar else frozenset()
        self._detokenizer = model.tokenizer.detokenizer(
            keep_special=not job.skip_special_tokens, continues_prompt=job.continues_prompt, shown=shown
        )
        self._stops = StopStringFilter(job.stop_strings)
        has_limits = job.min_indent or job.max_milliseconds > 0
        self._lines = LineLimits(job.min_indent, job.max_milliseconds) if has_limits else None
        self._inline = InlineReasoning(spec.reasoning, spec) if job.inlines_reasoning and spec.reasoning else None
        self._prompt_only = job.prompt_only
        self._by_token = bool(job.stop_strings or self._parser or self._lines) or request.logprobs is not None
        self._decoded = 0  # This counts the characters so far, including those that are held back.
        self._until_stops = request.min_tokens  # No stop string applies for this many more tokens.
        self._has_tool_call = False

    def process(self, outputs: list[RequestOutput]) -> Delta:
        """Return the delta for new outputs. It drops any tokens after a stop string, or after the only call allowed."""
        delta = Delta(self._index, [], [], [], [], "length") if self._prompt_only else self._process(outputs)
        delta.prompt_logprobs, delta.embedding = outputs[0].prompt_logprobs, outputs[0].embedding
        return delta

    def _process(self, outputs: list[RequestOutput]) -> Delta:
        last = outputs[-1]
        tokens = last.tokens if len(outputs) == 1 else [token for output in outputs for token in output.tokens]
        text_tokens = tokens[:-1] if last.finish == "stop" else tokens  # The stop token counts, but has no text.
        if self._by_token:
            delta = self._process_by_token(tokens, len(text_tokens))
            delta.logprobs = [entry for output in outputs for entry in output.logprobs or ()][: len(delta.tokens)]
        else:
            delta = Delta(self._index, _content(self._detokenizer.push(text_tokens)), tokens, [], [])
        if self._has_ended():
            self._finish(delta, truncated=bool(self._lines and self._lines.reached))
        elif last.finish:
            rest, truncated = self._detokenizer.finish(), last.finish == "length"
            self._add(delta, self._parser.finish(rest, truncated=truncated) if self._parser else _content(rest))
            self._add(delta, self._inline.finish() if self._inline and not truncated else [])
            self._finish(delta, truncated)
        return delta

    def _process_by_token(self, tokens: list[int], num_text_tokens: int) -> Delta:
        """Process one token at a time, to find each token's offset and the exact token that ends the choice."""
        delta, parser = Delta(self._index, [], [], [], []), self._parser
        for position, token in enumerate(tokens):
            delta.tokens.append(token)
            delta.offsets.append(self._decoded)
            self._stops.enabled, self._until_stops = self._until_stops <= 0, self._until_stops - 1
            if position < num_text_tokens:
                text = self._detokenizer.push([token])
                self._decoded += len(text)
                if parser:
                    reasoned = parser.is_reasoning
                    self._add(delta, parser.push(text))
                    self.reasoning_tokens += reasoned or parser.is_reasoning
                else:
                    self._add(delta, _content(self._lines.push(text) if self._lines else text))
                if self._has_ended():
                    break
        return delta

    def _has_ended(self) -> bool:
        return bool(
            self._stops.matched or (self._parser and self._parser.done) or (self._lines and self._lines.reached)
        )

    def _add(self, delta: Delta, fragments: list[Fragment]) -> None:
        for fragment in self._inline.push(fragments) if self._inline else fragments:
            if self._stops.matched:
                return
            if fragment.kind == "content":
                delta.fragments += _content(self._stops.push(fragment.text))
            else:
                delta.fragments += [*_content(self._stops.finish()), fragment]
                self._has_tool_call |= fragment.kind == "call"

    def _finish(self, delta: Delta, truncated: bool) -> None:
        delta.fragments += _content(self._stops.finish())
        delta.stop_string = self._stops.matched
        finish: Literal["stop", "tool_calls"] = "tool_calls" if self._has_tool_call else "stop"
        delta.finish = "length" if truncated and not delta.stop_string else finish


def _content(text: str) -> list[Fragment]:
    return [Fragment("content", text)] if text else []
