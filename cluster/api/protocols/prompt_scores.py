"""Formats the log-probabilities of a prompt's own tokens."""

from typing import Annotated, Any

from pydantic import Field

from tandem.cluster.api.errors import unsupported
from tandem.cluster.api.generation.fields import MAX_LOGPROBS
from tandem.cluster.api.protocols.formatting import clamp_logprob, token_text
from tandem.cluster.text.tokenizer.tokenizer import Tokenizer
from tandem.workers.protocol.messages import Logprobs

PromptLogprobs = Annotated[
    int | None, Field(ge=0, le=MAX_LOGPROBS, description="Scores the prompt, with this many alternatives a token.")
]


def refuse_in_stream(prompt_logprobs: int | None, stream: bool) -> None:
    if prompt_logprobs is not None and stream:
        raise unsupported("prompt_logprobs", "`prompt_logprobs` in a stream")


def by_token_id(
    tokenizer: Tokenizer, prompt: list[int], scores: list[Logprobs], top: int
) -> list[dict[int, dict[str, Any]] | None]:
    """Return vLLM's `prompt_logprobs`: for each token but the first, its own entry and then the top tokens'."""

    def entry(token: int, logprob: float, rank: int) -> dict[str, Any]:
        text = token_text(tokenizer.token_bytes(token))
        return {"logprob": clamp_logprob(logprob), "rank": rank, "decoded_token": text}

    result: list[dict[int, dict[str, Any]] | None] = [None]
    for token, score in zip(prompt[1:], scores, strict=True):
        best = enumerate(zip(score.top_tokens[:top], score.top_logprobs, strict=False), 1)
        others = {other: entry(other, logprob, rank) for rank, (other, logprob) in best}
        result.append({token: entry(token, score.chosen, score.rank)} | others)
    return result


def token_offsets(tokenizer: Tokenizer, prompt: list[int], text: str) -> list[int]:
    """Return where each token starts in the prompt's text. An added token that it lacks, such as BOS, is empty."""
    offsets, at = [], 0
    detokenizer = tokenizer.detokenizer(keep_special=True, continues_prompt=True)
    for token in prompt:
        offsets.append(min(at, len(text)))
        piece = detokenizer.push([token])
        if text.startswith(piece, at):
            at += len(piece)
        elif token not in tokenizer.added_tokens:  # The tokenizer has added a space, or normalised the text.
            at += len(piece.removeprefix(" "))
    return offsets
