"""What the front end and the engine say to each other."""

from typing import Literal

from msgspec import Struct


class SamplingParams(Struct, frozen=True, kw_only=True):
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off; at most 2**31 - 1
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repeat_window: int = 0  # The repetition penalty covers this many of the latest tokens; 0 is all.
    # The presence and frequency penalties count this many of the latest tokens; 0 is all, and None is the reply's.
    count_window: int | None = None
    temperature_last: bool = False  # The temperature applies after top-p and min-p, as in llama.cpp.
    seed: int = 0  # 0 to 2**64 - 1; equal seeds draw alike, so the front end picks one where the client did not


class SpeculativeParams(Struct, frozen=True, kw_only=True):
    """A request may narrow the server's bounds on the length of its drafts."""

    draft_min: int = 0
    draft_max: int | None = None
    synthetic_length: float | None = None  # replaces the server's, if that has one


class Request(Struct, frozen=True, kw_only=True, tag=True):
    """The prompt is not empty, holds only the model's tokens, and with `max_tokens` (at least 1) fits the plan."""

    id: int
    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    sampling: SamplingParams = SamplingParams()
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    grammar: str | None = None  # llguidance's, with `no_forcing`; the engine must have been sent a Lexicon
    logit_bias: dict[int, float] = {}
    drafting: SpeculativeParams = SpeculativeParams()
    output_tokens: list[int] = []  # the reply so far, from before a restart; it counts towards `max_tokens`
    cache_salt: str = ""  # Only requests with the same salt share cached prefixes.
    cache_prompt: bool = True  # If false, the whole prompt is computed even if a prefix of it is cached.
    group: int | None = None  # The sequences of one HTTP request share a group, and groups take turns for slots.


class GrammarVocab(Struct, frozen=True, tag=True):
    """What grammars need to know of the tokens."""

    pieces: list[bytes]  # the text of each; one with none is never allowed, unless it is an end
    ends: list[int]


class Cancel(Struct, frozen=True, tag=True):
    """Drop a request, without a further word of it. An unknown id is ignored."""

    id: int


class Logprobs(Struct, frozen=True, array_like=True):
    """Of the model's own distribution, before penalties and temperature."""

    chosen: float
    top_tokens: list[int]
    top_logprobs: list[float]


class RequestOutput(Struct, frozen=True, omit_defaults=True):
    """A request's new tokens. A stop token is included, as the last."""

    id: int
    tokens: list[int]
    cached: int = 0  # prompt tokens that were not computed again; comes with the first token
    draft: list[int] = []  # what was proposed in this step
    accepted: int = 0
    logprobs: list[Logprobs] | None = None
    finish: Literal["stop", "length", "error"] | None = None
    error: str | None = None

    @property
    def drafted(self) -> int:
        return len(self.draft)


class EngineOutputs(Struct, frozen=True):
    """One message a step for all requests, and one whenever the counts change between steps."""

    outputs: list[RequestOutput]
    running: int
    waiting: int
    cache_tokens_used: int
