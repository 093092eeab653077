"""The one request type and the one event type that every generating route translates to and from."""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

from msgspec import Struct, field

from tandem.cluster.api.errors import ApiError, invalid, unsupported
from tandem.cluster.api.generation.fields import GenerationFields
from tandem.cluster.api.generation.service import Service
from tandem.cluster.config.request_defaults import merge_defaults
from tandem.cluster.text.chat.output_parser import Piece, joined
from tandem.cluster.text.chat.output_spec import ReplyForm, grammar_of
from tandem.cluster.text.grammar.json_schema import SchemaError
from tandem.workers.protocol.messages import Logprobs, SamplingParams, SpeculativeParams

_SHORT_INPUT = 2048  # characters or tokens: handled in about the time a thread would take to start
_SPARE_CHARACTERS = 2**18  # tokenised in a fraction of a second
_CHARACTERS_A_TOKEN = 8  # twice the usual
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the second choice of seed 1 is not the first of seed 2

# Apart from asyncio's own threads, so that a restart or /status never queues behind prompts.
_PREPARERS, _COUNTERS = ThreadPoolExecutor(8, "prepare"), ThreadPoolExecutor(2, "count")

_Result = TypeVar("_Result")


class Sequence(Struct, frozen=True, kw_only=True):
    prompt: list[int]
    max_tokens: int
    sampling: SamplingParams
    first_choice: bool = True  # of its prompt


class Job(Struct, frozen=True, kw_only=True):
    """Valid for the engine as it stands. Each sequence becomes the choice of the same index."""

    sequences: list[Sequence]
    prompt_tokens: int  # a prompt counts once, however many choices it has
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]
    logprobs: int | None
    continues: bool  # the text follows on from the prompt, so it keeps a leading space
    form: ReplyForm = ReplyForm()
    grammar: str | None = None
    logit_bias: dict[int, float] = {}
    drafting: SpeculativeParams = SpeculativeParams()
    cache_salt: str = ""
    cache_prompt: bool = True
    skip_special_tokens: bool = True


class Delta(Struct):
    """What a choice has gained. `pieces` may lag behind `tokens`: half a character, marker or stop string is held."""

    index: int
    pieces: list[Piece]
    tokens: list[int]
    logprobs: list[Logprobs]  # one a token, if the job asks for them
    offsets: list[int]  # likewise: where each token starts in the choice's text
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stop_string: str | None = None  # the one that ended it
    drafted: list[bool] = field(default_factory=list)  # one a token: whether it was an accepted draft

    @property
    def text(self) -> str:
        return joined(self.pieces, "content")


def make_job(
    service: Service,
    fields: GenerationFields,
    prompts: list[list[int]],
    *,
    param: str,
    default_max_tokens: int = -1,
    logprobs: int | None,
    continues: bool,
    form: ReplyForm,
    form_param: str,
) -> Job:
    """`param` and `form_param` name the prompt's and the schema's fields in errors."""
    check_tokens(service, list(fields.logit_bias), "logit_bias")
    fields = with_defaults(service, fields)
    context = service.plan.max_model_len
    wanted = fields.max_tokens or default_max_tokens
    style = service.defaults.get("sampling_style", "openai")
    sequences = []
    for prompt in prompts:
        _check_prompt(service, prompt, param)
        room = context - len(prompt)
        seed = secrets.randbits(64) if fields.seed == -1 else fields.seed
        sequences += [
            Sequence(
                prompt=prompt,
                max_tokens=room if wanted == -1 else min(wanted, room),
                sampling=fields.sampling(seed + choice * _SEED_STRIDE, style),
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
        form=form,
        grammar=_grammar(service, fields, form, form_param) if form.constrained else None,
        logit_bias=fields.logit_bias,
        drafting=_drafting(service, fields),
        cache_salt=fields.cache_salt,
        cache_prompt=fields.cache_prompt,
        skip_special_tokens=fields.skip_special_tokens,
    )


def with_defaults(service: Service, fields: GenerationFields) -> GenerationFields:
    """The server's own fill what the request leaves out."""
    given = {name: getattr(fields, name) for name in fields.model_fields_set}
    return fields.model_copy(update=merge_defaults(service.defaults, given))


def encode_prompt(service: Service, text: str, param: str, *, add_special: bool) -> list[int]:
    """A text far beyond the context is refused by its beginning: all of it could take many seconds and a gigabyte."""
    context = service.plan.max_model_len
    sample = _SPARE_CHARACTERS + _CHARACTERS_A_TOKEN * context
    if len(text) > 2 * sample:
        tokens = len(service.tokenizer.encode(text[:sample], add_special=False))
        if tokens > context:
            raise _too_long(context, tokens * len(text) // sample, param, "about ")
    return service.tokenizer.encode(text, add_special=add_special)


def check_tokens(service: Service, tokens: list[int], param: str) -> None:
    limit = service.token_limit
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < limit:
            message = f"Token id {token} is not in this model's vocabulary, which runs from 0 to {limit - 1}."
            raise invalid(param, message)


async def off_loop_if_long(
    service: Service, length: float, work: Callable[[], _Result], *, generates: bool = True
) -> _Result:
    """Long work on the event loop would stall every stream.

    The context does not bound a text that generates nothing. So such texts queue apart, and hold up no prompt.
    """
    if length <= _SHORT_INPUT:
        return work()
    with service.preparing(generates):
        return await asyncio.get_running_loop().run_in_executor(_PREPARERS if generates else _COUNTERS, work)


def _drafting(service: Service, fields: GenerationFields) -> SpeculativeParams:
    limits, param = service.plan.engine_config, "speculative.synth_len"
    if fields.synth_len and not limits.synthetic_length:
        raise invalid(param, f"`{param}` is for benchmarks, on a server that was started with --spec-synth-len.")
    if fields.synth_len and fields.synth_len > limits.draft_max + 1:
        raise invalid(param, f"`{param}` is at most {limits.draft_max + 1}: the drafted tokens and one more.")
    return SpeculativeParams(draft_min=fields.draft_min, draft_max=fields.draft_max, synthetic_length=fields.synth_len)


def _grammar(service: Service, fields: GenerationFields, form: ReplyForm, param: str) -> str:
    if fields.ignore_eos:
        raise unsupported("ignore_eos", "`ignore_eos` together with a schema or a forced call")
    if not service.tokenizer.stop_tokens:
        raise unsupported(param, "Structured output from a model that has no stop token")
    try:
        return grammar_of(form)
    except SchemaError as error:
        raise ApiError(400, f"The schema cannot be enforced: {error}.", param=param, code="invalid_schema") from None


def _check_prompt(service: Service, prompt: list[int], param: str) -> None:
    if not prompt:
        raise invalid(param, "The prompt is empty.")
    context = service.plan.max_model_len
    if len(prompt) >= context:
        raise _too_long(context, len(prompt), param)
    check_tokens(service, prompt, param)


def _too_long(context: int, tokens: int, param: str, roughly: str = "") -> ApiError:
    return ApiError(
        400,
        f"This model's maximum context length is {context} tokens. However, the prompt has {roughly}{tokens} tokens, "
        "and the reply needs at least one more. Shorten the prompt, or raise --ctx-size or --max-model-len.",
        param=param,
        code="context_length_exceeded",
        n_prompt_tokens=tokens,
        n_ctx=context,
    )
