"""The one request type and the one event type that every generating route translates to and from."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Literal, TypeVar

from msgspec import Struct

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.fields import GenerationFields
from tandem.cluster.api.service import Service
from tandem.workers.messages import Logprobs, Sampling

_SHORT_INPUT = 2048  # characters or tokens: handled in about the time a thread would take to start
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the second choice of seed 1 is not the first of seed 2

_Result = TypeVar("_Result")


class Sequence(Struct, frozen=True, kw_only=True):
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    first_choice: bool = True  # of its prompt


class Job(Struct, frozen=True, kw_only=True):
    """Valid for the engine as it stands. Each sequence becomes the choice of the same index."""

    sequences: list[Sequence]
    prompt_tokens: int  # a prompt counts once, however many choices it has
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]
    logprobs: int | None
    continues: bool  # the text follows on from the prompt, so it keeps a leading space


class Delta(Struct):
    """What a choice has gained. `text` may lag behind `tokens`: half a character or half a stop string is held."""

    index: int
    text: str
    tokens: list[int]
    logprobs: list[Logprobs]  # one a token, if the job asks for them
    offsets: list[int]  # likewise: where each token starts in the choice's text
    finish: Literal["stop", "length"] | None = None


def make_job(
    service: Service,
    fields: GenerationFields,
    prompts: list[list[int]],
    *,
    param: str,
    default_max_tokens: int = -1,
    logprobs: int | None,
    continues: bool,
) -> Job:
    """`param` names the prompt's field in errors."""
    context = service.plan.max_model_len
    wanted = fields.max_tokens or default_max_tokens
    sequences = []
    for prompt in prompts:
        _check_prompt(service, prompt, param)
        room = context - len(prompt)
        seed = secrets.randbits(64) if fields.seed == -1 else fields.seed
        sequences += [
            Sequence(
                prompt=prompt,
                max_tokens=room if wanted == -1 else min(wanted, room),
                sampling=fields.sampling(seed + choice * _SEED_STRIDE),
                first_choice=choice == 0,
            )
            for choice in range(fields.n)
        ]
    return Job(
        sequences=sequences,
        prompt_tokens=sum(map(len, prompts)),
        stop_tokens=frozenset() if fields.ignore_eos else service.tokenizer.stop_tokens,
        stop_strings=fields.stop_strings(),
        logprobs=logprobs,
        continues=continues,
    )


def check_tokens(service: Service, tokens: list[int], param: str) -> None:
    limit = service.token_limit
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < limit:
            message = f"Token id {token} is not in this model's vocabulary, which runs from 0 to {limit - 1}."
            raise ApiError(400, message, param=param, code="invalid_value")


async def off_loop_if_long(length: int, work: Callable[[], _Result]) -> _Result:
    """Long work on the event loop would stall every stream."""
    return work() if length <= _SHORT_INPUT else await asyncio.to_thread(work)


def _check_prompt(service: Service, prompt: list[int], param: str) -> None:
    if not prompt:
        raise ApiError(400, "The prompt is empty.", param=param, code="invalid_value")
    context = service.plan.max_model_len
    if len(prompt) >= context:
        raise ApiError(
            400,
            f"This model's maximum context length is {context} tokens. However, the prompt has {len(prompt)} tokens, "
            "and the reply needs at least one more. Shorten the prompt, or raise --ctx-size or --max-model-len.",
            param=param,
            code="context_length_exceeded",
            n_prompt_tokens=len(prompt),
            n_ctx=context,
        )
    check_tokens(service, prompt, param)
