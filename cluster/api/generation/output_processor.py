"""One sequence's tokens, turned into text."""

from tandem.cluster.api.generation.job import Delta, Job
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.generation.stop_strings import StopFilter
from tandem.cluster.text.chat.output_parser import Piece, ReplyParser
from tandem.workers.protocol.messages import RequestOutput


class Choice:
    """Text, tokens and counts come out the same however the engine's steps cut the tokens.

    Stop strings apply to the content alone, so that they cannot cut reasoning or a call's arguments.
    """

    def __init__(self, index: int, job: Job, service: Service) -> None:
        self.reasoning_tokens = 0
        self._index = index
        self._parser = ReplyParser(job.form) if job.form.reasoning or job.form.syntax else None
        shown = service.marker_tokens if self._parser or job.grammar else frozenset()
        self._decoder = service.tokenizer.stream(
            keep_special=not job.skip_special_tokens, continues=job.continues, shown=shown
        )
        self._stops = StopFilter(job.stop_strings)
        self._by_token = bool(job.stop_strings or self._parser) or job.logprobs is not None
        self._decoded = 0  # characters, held ones included
        self._called = False

    def advance(self, outputs: list[RequestOutput]) -> Delta:
        """Tokens after the one that completes a stop string, or the only call allowed, are dropped."""
        last = outputs[-1]
        tokens = last.tokens if len(outputs) == 1 else [token for output in outputs for token in output.tokens]
        spoken = tokens[:-1] if last.finish == "stop" else tokens  # The stop token counts, but has no text.
        if self._by_token:
            delta = self._step_through(tokens, len(spoken))
            delta.logprobs = [entry for output in outputs for entry in output.logprobs or ()][: len(delta.tokens)]
        else:
            delta = Delta(self._index, _content(self._decoder.push(spoken)), tokens, [], [])
        if self._has_ended():
            self._close(delta, cut_short=False)
        elif last.finish:
            rest, cut_short = self._decoder.finish(), last.finish == "length"
            self._add(delta, self._parser.finish(rest, cut_short=cut_short) if self._parser else _content(rest))
            self._close(delta, cut_short)
        return delta

    def _step_through(self, tokens: list[int], spoken: int) -> Delta:
        delta, parser = Delta(self._index, [], [], [], []), self._parser
        for position, token in enumerate(tokens):
            delta.tokens.append(token)
            delta.offsets.append(self._decoded)
            if position < spoken:
                text = self._decoder.push([token])
                self._decoded += len(text)
                if parser:
                    reasoned = parser.reasons
                    self._add(delta, parser.push(text))
                    self.reasoning_tokens += reasoned or parser.reasons
                else:
                    self._add(delta, _content(text))
                if self._has_ended():
                    break
        return delta

    def _has_ended(self) -> bool:
        return bool(self._stops.stopped or (self._parser and self._parser.done))

    def _add(self, delta: Delta, pieces: list[Piece]) -> None:
        for piece in pieces:
            if self._stops.stopped:
                return
            if piece.kind == "content":
                delta.pieces += _content(self._stops.push(piece.text))
            else:
                delta.pieces += [*_content(self._stops.finish()), piece]
                self._called |= piece.kind == "call"

    def _close(self, delta: Delta, cut_short: bool) -> None:
        delta.pieces += _content(self._stops.finish())
        delta.stop_string = self._stops.stopped
        delta.finish = "length" if cut_short and not delta.stop_string else "tool_calls" if self._called else "stop"


def _content(text: str) -> list[Piece]:
    return [Piece("content", text)] if text else []
