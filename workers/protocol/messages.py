"""The messages between the front end and the engine."""

from typing import Literal

from msgspec import Struct

from tandem.workers.protocol.images import PromptImage


class SamplingParams(Struct, frozen=True, kw_only=True):
    """The settings that choose a request's next token from the logits."""

    temperature: float = 0.0  # 0 selects greedy decoding.
    top_k: int = 0  # 0 disables it. The maximum is 2**31 - 1.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repeat_window: int = 0  # The repetition penalty covers this many recent tokens. 0 covers all.
    # The presence and frequency penalties count this many recent tokens. 0 counts all, and None counts the output.
    count_window: int | None = None
    temperature_last: bool = False  # The temperature applies after top-p and min-p, as in llama.cpp.
    seed: int = 0  # It has 64 bits. Equal seeds give equal samples, so the front end picks one if the client does not.


class DryParams(Struct, frozen=True, kw_only=True):
    """A token that extends a repeat of `allowed_length + n` tokens loses `multiplier * base**n` from its logit."""

    multiplier: float
    base: float = 1.75
    allowed_length: int = 2
    window: int = 64  # Repeats are looked for in this many recent tokens. 0 covers all.
    breakers: tuple[bytes, ...] = ()  # A repeat ends at a token whose text holds one of these.
    # It also ends at a token whose text ends in the first part of a breaker, if the tokens of the rest follow.
    split_breakers: list[tuple[bytes, list[int]]] = []


class SamplerChain(Struct, frozen=True, kw_only=True):
    """The samplers that the leader runs one by one, before the sampling kernel runs those of `Request.sampling`."""

    order: tuple[str, ...]  # These are llama.cpp's names, such as `typ_p`.
    settings: SamplingParams = SamplingParams()  # The penalties' windows must equal those of `Request.sampling`.
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dry: DryParams | None = None


class ReasoningBudget(Struct, frozen=True, kw_only=True):
    """A limit on the tokens between a reply's reasoning tags."""

    tokens: int
    closing: list[int]  # These are forced at the limit. Their text ends in `end_tag`.
    start_tag: bytes
    end_tag: bytes
    call_tag: bytes = b""  # A tool call ends the reasoning too.
    starts_open: bool = False  # The prompt ends inside the reasoning.


class SpeculativeParams(Struct, frozen=True, kw_only=True):
    """A request's bounds on the draft length. They can only narrow the server's bounds."""

    draft_min: int = 0
    draft_max: int | None = None
    synthetic_length: float | None = None  # It overrides the server's synthetic acceptance length, if there is one.


class Request(Struct, frozen=True, kw_only=True, tag=True):
    """One sequence to generate. The engine answers an invalid request with an error output."""

    id: int
    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0  # No stop token is sampled until the output has this many tokens.
    sampling: SamplingParams = SamplingParams()
    chain: SamplerChain | None = None
    reasoning_budget: ReasoningBudget | None = None
    logprobs: int | None = None  # Each output reports this many top tokens beside the sampled one.
    # The first output reports the same for the prompt's own tokens, or else pools their final hidden states.
    prompt_logprobs: int | None = None
    pooling: Literal["last", "mean", "cls"] | None = None
    grammar: str | None = None  # This is an llguidance grammar with `no_forcing`.
    logit_bias: dict[int, float] = {}
    drafting: SpeculativeParams = SpeculativeParams()
    output_tokens: list[int] = []  # These were generated before an engine restart. They count towards `max_tokens`.
    cache_salt: str = ""  # Only requests with the same salt share cached prefixes.
    cache_prompt: bool = True  # If it is false, the whole prompt is computed even if a prefix of it is cached.
    group: int | None = None  # The sequences of one HTTP request share a group, and groups take turns for slots.
    images: list[PromptImage] = []

    @property
    def needs_vocab(self) -> bool:
        """Whether the engine must have been sent a `GrammarVocab` before this request."""
        reads_text = self.chain and (self.chain.dry or "infill" in self.chain.order)
        return self.grammar is not None or bool(self.reasoning_budget or reads_text)


class GrammarVocab(Struct, frozen=True, tag=True):
    """The tokens' texts, which grammars, reasoning budgets and DRY need."""

    pieces: list[bytes]  # This is each token's text. A grammar allows a token without text only if it is in `ends`.
    ends: list[int]  # These are the end-of-sequence tokens.
    added: dict[int, bytes] = {}  # These are the added tokens' texts, even if the output does not show them.


class Cancel(Struct, frozen=True, tag=True):
    """Abort a request. The engine does not acknowledge this, and it ignores an unknown id."""

    id: int


class SaveCache(Struct, frozen=True, tag=True):
    """Abort all requests, and write the prefix cache to disk. The engine closes the channel when it is done."""

    seconds: float  # What has not been written after this long is left out.


class Logprobs(Struct, frozen=True, array_like=True):
    """The log-probabilities at one position, before penalties and temperature are applied."""

    chosen: float
    top_tokens: list[int]
    top_logprobs: list[float]
    rank: int = 0  # Only a prompt's token has this. It is 1 for the likeliest token.


class RequestOutput(Struct, frozen=True, omit_defaults=True):
    """The tokens that one step produced for a request. They include the stop token, if one ended it."""

    id: int
    tokens: list[int]
    cached: int = 0  # This many prompt tokens came from the prefix cache. Only the first output reports it.
    draft: list[int] = []  # The step verified these draft tokens.
    accepted: int = 0  # This many of `tokens` came from the draft.
    logprobs: list[Logprobs] | None = None
    finish: Literal["stop", "length", "error"] | None = None
    error: str | None = None
    prompt_logprobs: list[Logprobs] | None = None  # There is one for each token of the prompt but the first.
    embedding: list[float] | None = None

    @property
    def drafted(self) -> int:
        return len(self.draft)


class EngineOutputs(Struct, frozen=True):
    """The outputs of all requests and the engine's load. It is sent after each step, and after requests arrive."""

    outputs: list[RequestOutput]
    running: int
    waiting: int
    cache_tokens_used: int
    restored_tokens: int = 0  # Since the engine started, this many evicted tokens have come back to the devices.
    read_tokens: int = 0  # This many were read from disk for that.
