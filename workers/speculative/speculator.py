"""The speculator, through which the scheduler and the engine loop use speculative decoding."""

import random
from collections import deque
from collections.abc import Callable

from tandem.placement.schema.plan import EngineConfig
from tandem.workers.distributed.channel import Channel
from tandem.workers.drafters.base import Drafter, common_prefix_length
from tandem.workers.drafters.ngram import LongMatch
from tandem.workers.protocol.messages import Request
from tandem.workers.protocol.step import DraftRequest, NewSequence, Step, max_draft_step_tokens
from tandem.workers.runner.model_runner import TargetStates
from tandem.workers.speculative.adaptive_length import AdaptiveLengthPolicy
from tandem.workers.speculative.draft_length import NO_DRAFTING, DraftLengthPolicy, DraftTiming

# Each microbatch is drafted for separately, which is worth it only if the microbatch verifies this many tokens.
_MIN_MICROBATCH_TOKENS = 16
# A rule takes a draft and the tokens that the target sampled, and returns how many draft tokens are accepted.
AcceptanceRule = Callable[[list[int], list[int]], int]


class Speculator:
    """Chooses draft lengths, collects the drafts and verifies them. Without a drafter, every draft is empty.

    A draft comes from the drafter or, if the policy prefers that, from a long n-gram match in the sequence itself.
    The latter may be longer than the drafter's, up to `lookup_max`.
    For each decode step, the scheduler calls `draft_lengths` and `propose`, and later `on_step_done` and `verify`.
    """

    def __init__(self, config: EngineConfig, drafter: Drafter | None, policy: DraftLengthPolicy | None = None) -> None:
        self._config, self._drafter = config, drafter or Drafter()
        self._max_length, self._max_tokens = config.draft_max if drafter else 0, max_draft_step_tokens(config)
        self._policy = policy or (AdaptiveLengthPolicy if drafter and config.adaptive else DraftLengthPolicy)(config)
        forced = config.synthetic_length
        self._default_rule = common_prefix_length if forced is None else synthetic_acceptance(forced, config.draft_max)
        self._rules: dict[int, AcceptanceRule] = {}
        self._matches: dict[int, LongMatch] = {}
        self._proposed: dict[int, list[int]] = {}  # These drafts await verification.
        # A recurrent model keeps the inputs of one step with long drafts. These slots' next steps may need them.
        self._may_replay: set[int] = set()
        self._timings: deque[DraftTiming] = deque()  # It has an entry for each decode step in flight.
        # This is called once a draft request is on its way, so that other host work overlaps with a remote drafter.
        self.before_waiting: Callable[[], None] = lambda: None

    @property
    def is_drafting(self) -> bool:
        """Whether the next step is expected to have drafts, which cannot be made until the current step is done."""
        return bool(self._max_length) and not self._policy.paused

    def add(self, slot: int, request: Request, tokens: list[int]) -> None:
        """Register a sequence that has been given a slot, with the tokens that it has so far."""
        config, params, sampling = self._config, request.drafting, request.sampling
        self._policy.add(slot, params.draft_min, params.draft_max)
        self._rules[slot] = self._default_rule
        if config.synthetic_length and params.synthetic_length:
            self._rules[slot] = synthetic_acceptance(params.synthetic_length, config.draft_max, sampling.seed)
        # Under synthetic acceptance, a lookup would only spare the drafter the work that is being timed.
        if self._policy.adapts(slot) and not config.synthetic_length:
            self._matches[slot] = LongMatch(tokens)
        new = NewSequence(slot, len(request.prompt), sampling, [], request.cache_salt, request.cache_prompt)
        self._drafter.add_sequence(new)
        self._drafter.append_tokens(slot, tokens)

    def remove(self, slot: int) -> None:
        self._matches.pop(slot, None)
        self._proposed.pop(slot, None)
        self._may_replay.discard(slot)
        self._drafter.remove_sequence(slot)

    def max_microbatches(self, batch_size: int) -> int:
        """Return the number of microbatches into which a batch can usefully be divided."""
        if not self._max_length:
            return batch_size
        return max(1, batch_size * (1 + self._max_length) // _MIN_MICROBATCH_TOKENS)

    def draft_lengths(self, slots: list[int]) -> list[int]:
        """Return the draft length that each sequence should have in the next decode step."""
        matched = [slot for slot in slots if slot in self._matches and self._matches[slot].distance]
        self._may_replay.difference_update(slots)
        limit = min(self._max_length, self._max_tokens // len(slots) - 1)
        return self._policy.lengths(slots, matched, limit, may_be_long=not self._may_replay)

    def propose(self, request: DraftRequest) -> dict[int, list[int]]:
        """Return the drafts by slot. Every decode step must call this once, even if it requests no draft."""
        self._timings.append(NO_DRAFTING)
        if not (lengths := request.lengths):
            return {}
        drafts = {slot: self._matches[slot].continuation(lengths[slot]) for slot in self._policy.use_lookup(lengths)}
        self._may_replay.update(slot for slot in drafts if lengths[slot] > self._max_length)
        if rest := {slot: length for slot, length in lengths.items() if slot not in drafts}:
            start, last_tokens = self._policy.clock(), [span for span in request.last_tokens if span.slot in rest]
            request = DraftRequest(last_tokens, rest, request.page_table_updates)
            self._drafter.dispatch(request)
            self.before_waiting()
            drafts |= self._drafter.propose(request)
            self._timings[-1] = DraftTiming(len(rest), max(rest.values()), self._policy.clock() - start)
        minimum = self._config.draft_min
        drafts = {slot: draft for slot, draft in drafts.items() if len(draft) >= min(minimum, lengths[slot])}
        self._proposed |= drafts
        return drafts

    def verify(self, slot: int, draft: list[int], sampled: list[int]) -> list[int]:
        """Return the accepted prefix of a draft, followed by the token that the target sampled after it.

        `sampled` holds the target's token at each position of the draft, and one more. A draft token is accepted
        only if the target sampled that very token, so drafting cannot change the output.
        """
        accepted = self._rules[slot](draft, sampled) if draft else 0
        # If a grammar cut the draft short, the token that it refused counts as a rejection.
        self._policy.on_verified(slot, len(draft) + (len(draft) < len(self._proposed.pop(slot, ()))), accepted)
        tokens = [*draft[:accepted], sampled[accepted]]
        if accepted <= self._max_length:
            self._may_replay.discard(slot)
        if (match := self._matches.get(slot)) and (predicted := match.append(tokens)) is not None:
            self._policy.on_match_checked(slot, len(tokens), predicted)
        self._drafter.append_tokens(slot, tokens)
        return tokens

    def on_step(self, step: Step, states: TargetStates) -> None:
        """Pass a step that the target has just launched, and its hidden states, to the drafter."""
        self._drafter.on_step(step, states)

    def on_step_done(self, step: Step) -> None:
        """Tell the policy that the oldest step in flight is done, so that it learns what steps cost."""
        lengths = [] if step.prefill else [len(span.tokens) - 1 for span in step.spans]
        self._policy.on_step_done(lengths, NO_DRAFTING if step.prefill else self._timings.popleft())

    def plan_ahead(self) -> None:
        """Let the policy do its work now, while the host would only be waiting for the device."""
        self._policy.plan_ahead()

    def on_idle(self) -> None:
        """Let the drafter do deferred work, because no request is waiting."""
        self._drafter.on_idle()

    def save_cache(self, seconds: float) -> None:
        """Let the drafter finish writing its share of the prefix cache to disk."""
        self._drafter.save_cache(seconds)

    def connect(self, channel: Channel) -> None:
        """Hand the drafter the channel of a draft worker that has just connected."""
        self._drafter.connect(channel)


def synthetic_acceptance(mean_length: float, draft_length: int, seed: int = 0) -> AcceptanceRule:
    """Accept each token with the probability at which a full draft yields `mean_length` tokens per step.

    Benchmarks use this to force the same mean accepted length in every engine.
    """
    low, high = 0.0, 1.0
    for _ in range(50):
        rate = (low + high) / 2
        low, high = (rate, high) if sum(rate**n for n in range(draft_length + 1)) < mean_length else (low, rate)
    draw = random.Random(seed).random
    return lambda draft, sampled: next((i for i in range(len(draft)) if draw() >= rate), len(draft))
