"""One sequence's tokens, turned into text."""

from tandem.cluster.api.job import Delta, Job
from tandem.cluster.api.stops import StopFilter
from tandem.cluster.text.tokenizer import Tokenizer
from tandem.workers.messages import Output


class Choice:
    """Text, tokens and counts come out the same however the engine's steps cut the tokens."""

    def __init__(self, index: int, job: Job, tokenizer: Tokenizer) -> None:
        self._index = index
        self._decoder = tokenizer.stream(continues=job.continues)
        self._stops = StopFilter(job.stop_strings)
        self._by_token = bool(job.stop_strings) or job.logprobs is not None
        self._decoded = 0  # characters, held ones included

    def advance(self, outputs: list[Output]) -> Delta:
        """Tokens after the one that completes a stop string are dropped."""
        last = outputs[-1]
        tokens = last.tokens if len(outputs) == 1 else [token for output in outputs for token in output.tokens]
        spoken = tokens[:-1] if last.finish == "stop" else tokens  # The stop token counts, but has no text.
        if self._by_token:
            delta = self._step_through(tokens, len(spoken))
            delta.logprobs = [entry for output in outputs for entry in output.logprobs or ()][: len(delta.tokens)]
        else:
            delta = Delta(self._index, self._decoder.push(spoken), tokens, [], [])
        if last.finish and not delta.finish:
            delta.text += self._stops.push(self._decoder.finish()) + self._stops.finish()
            delta.finish = "stop" if last.finish == "stop" or self._stops.stopped else "length"
        return delta

    def _step_through(self, tokens: list[int], spoken: int) -> Delta:
        delta = Delta(self._index, "", [], [], [])
        for position, token in enumerate(tokens):
            delta.tokens.append(token)
            delta.offsets.append(self._decoded)
            if position < spoken:
                piece = self._decoder.push([token])
                self._decoded += len(piece)
                delta.text += self._stops.push(piece)
                if self._stops.stopped:
                    delta.finish = "stop"
                    break
        return delta
