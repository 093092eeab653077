"""Validates an HTTP request's prompts and fields, and builds the engine's requests from them."""

import secrets

from msgspec import Struct
from msgspec.structs import replace

from tandem.cluster.api.errors import ApiError, invalid, unsupported
from tandem.cluster.api.generation.fields import GenerationFields
from tandem.cluster.api.generation.samplers import divide_samplers
from tandem.cluster.api.generation.served_model import ServedModel
from tandem.cluster.api.generation.service import Service
from tandem.cluster.text.chat.output_spec import OutputSpec, build_grammar
from tandem.cluster.text.grammar.json_schema import SchemaError
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.protocol.messages import ReasoningBudget, Request, SpeculativeParams

MAX_PROMPT_LOGPROBS = 2**20  # This bounds the memory that one HTTP request takes in the engine and in the front end.
_SPARE_CHARACTERS = 2**18  # This many are tokenised in a fraction of a second.
_CHARACTERS_PER_TOKEN = 8  # This is twice the usual ratio.
_SEED_STRIDE = 0x9E3779B97F4A7C15  # With a stride of 1, the second choice of seed 1 would equal the first of seed 2.


class Job(Struct, frozen=True, kw_only=True):
    """One HTTP request, in the form that all generating routes share.

    It holds one engine request for each choice, and the settings that turn their tokens into text.
    """

    requests: list[Request]  # Each prompt has `n` in a row. They get their ids when they are submitted.
    n: int = 1
    stop_strings: tuple[str, ...] = ()
    output_spec: OutputSpec = OutputSpec()
    continues_prompt: bool = False  # The output continues the prompt's text, so it keeps a leading space.
    skip_special_tokens: bool = True
    inlines_reasoning: bool = False  # The reasoning stays in the content, between its tags.
    prompt_only: bool = False  # The engine always samples a token, and this drops it.
    # A new line with less indentation ends a choice, and so does one after this much time. 0 turns either off.
    min_indent: int = 0
    max_milliseconds: float = 0

    @property
    def prompt_tokens(self) -> int:
        """The length of all prompts. A prompt counts once, however many choices it has."""
        return sum(len(request.prompt) for request in self.requests[:: self.n])


def make_job(
    service: Service,
    fields: GenerationFields,
    prompts: list[list[int]],
    *,
    param: str,
    default_max_tokens: int = -1,
    logprobs: int | None,
    continues_prompt: bool,
    spec: OutputSpec,
    schema_param: str,
) -> Job:
    """Build a job that is valid for the engine's current plan, or raise a 400 error.

    Errors name the prompt's field as `param`, and the schema's field as `schema_param`.
    """
    model, plan = service.model, service.engine.plan
    if model.defaults.get("embeddings_only"):
        raise ApiError(400, "This model has no LM head, so it serves only /v1/embeddings.", code="embeddings_only")
    check_token_ids(model, list(fields.logit_bias), "logit_bias")
    for prompt in prompts:
        check_prompt(model, plan.max_model_len, prompt, param)
    prompt_only, scored = fields.max_tokens == 0, _prompt_logprobs(fields, prompts, param)
    fields = fields.with_defaults(model.defaults)
    max_tokens = 1 if prompt_only else fields.max_tokens or default_max_tokens
    sampling, chain = divide_samplers(fields, model.defaults.get("sampling_style", "openai"), model.tokenizer)
    grammar = _grammar(model, fields, spec, schema_param) if spec.constrained else None
    speculation = _speculative_params(plan.engine_config, fields)
    stop_tokens, budget = _stop_tokens(model, fields, max_tokens), _reasoning_budget(model, fields, spec)
    if chain and "infill" in chain.order and (grammar or fields.min_tokens or not stop_tokens):
        raise unsupported("samplers", "The `infill` sampler in a reply that is not free to stop")
    requests = []
    for prompt in prompts:
        room = plan.max_model_len - len(prompt)
        seed = secrets.randbits(64) if fields.seed == -1 else fields.seed
        requests += [
            Request(
                id=0,
                prompt=prompt,
                max_tokens=room if max_tokens == -1 else min(max_tokens, room),
                stop_tokens=stop_tokens,
                min_tokens=fields.min_tokens,
                sampling=replace(sampling, seed=(seed + choice * _SEED_STRIDE) % 2**64),
                chain=chain,
                reasoning_budget=budget,
                logprobs=logprobs,
                prompt_logprobs=scored,
                grammar=grammar,
                logit_bias=fields.logit_bias,
                drafting=speculation,
                cache_salt=fields.cache_salt,
                cache_prompt=fields.cache_prompt,
            )
            for choice in range(fields.n)
        ]
    return Job(
        requests=requests,
        n=fields.n,
        stop_strings=fields.stop_strings(),
        output_spec=spec,
        continues_prompt=continues_prompt,
        skip_special_tokens=fields.skip_special_tokens,
        inlines_reasoning=fields.inlines_reasoning(),
        prompt_only=prompt_only,
    )


def encode_prompt(service: Service, text: str, param: str, *, add_special: bool) -> list[int]:
    """Tokenise a prompt.

    A text far beyond the context is refused from a sample, since all of it could take many seconds and a gigabyte.
    """
    tokenizer, context = service.model.tokenizer, service.engine.plan.max_model_len
    sample = _SPARE_CHARACTERS + _CHARACTERS_PER_TOKEN * context
    if len(text) > 2 * sample:
        tokens = len(tokenizer.encode(text[:sample], add_special=False))
        if tokens > context:
            raise _too_long(context, tokens * len(text) // sample, param, "about ")
    return tokenizer.encode(text, add_special=add_special)


def check_token_ids(model: ServedModel, tokens: list[int], param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < model.vocab_size:
            known = f"this model's vocabulary, which runs from 0 to {model.vocab_size - 1}"
            raise invalid(param, f"Token id {token} is not in {known}.")


def _prompt_logprobs(fields: GenerationFields, prompts: list[list[int]], param: str) -> int | None:
    top = fields.scored_alternatives()
    if top is not None and (count := sum(map(len, prompts)) * fields.n * (top + 1)) > MAX_PROMPT_LOGPROBS:
        most = f"{count} log-probabilities, and the most is {MAX_PROMPT_LOGPROBS}"
        raise invalid(param, f"Scoring would give {most}. Send fewer prompts, or ask for fewer alternatives.")
    return top


def _stop_tokens(model: ServedModel, fields: GenerationFields, max_tokens: int) -> frozenset[int]:
    check_token_ids(model, fields.stop_token_ids, "stop_token_ids")
    if 0 < max_tokens < fields.min_tokens:
        raise invalid("min_tokens", f"`min_tokens` is above `max_tokens`, which is {max_tokens}.")
    return frozenset(fields.stop_token_ids).union(() if fields.ignore_eos else model.tokenizer.stop_tokens)


def _reasoning_budget(model: ServedModel, fields: GenerationFields, spec: OutputSpec) -> ReasoningBudget | None:
    tokens, message = fields.thinking_budget()
    tokens = model.defaults.get("reasoning_budget", -1) if tokens is None else tokens
    message = model.defaults.get("reasoning_budget_message", "") if message is None else message
    if tokens < 0 or not (tags := spec.reasoning):
        return None
    # A message may be written with its end tag, which then ends it.
    closing = model.tokenizer.escape(message.partition(tags.end_tag)[0]) + tags.end_tag
    return ReasoningBudget(
        tokens=tokens,
        closing=model.tokenizer.encode(closing, add_special=False),
        start_tag=tags.start_tag.encode(),
        end_tag=tags.end_tag.encode(),
        call_tag=spec.tool_parser.start_tag.encode() if spec.tool_parser and not spec.constrained else b"",
        starts_open=spec.starts_in_reasoning,
    )


def _speculative_params(config: EngineConfig, fields: GenerationFields) -> SpeculativeParams:
    param = "speculative.synth_len"
    if fields.synth_len and not config.synthetic_length:
        raise invalid(param, f"`{param}` is for benchmarks, on a server that was started with --spec-synth-len.")
    if fields.synth_len and fields.synth_len > config.draft_max + 1:
        raise invalid(param, f"`{param}` is at most {config.draft_max + 1}: the drafted tokens and one more.")
    return SpeculativeParams(draft_min=fields.draft_min, draft_max=fields.draft_max, synthetic_length=fields.synth_len)


def _grammar(model: ServedModel, fields: GenerationFields, spec: OutputSpec, param: str) -> str:
    for name in ("ignore_eos", "min_tokens"):  # A grammar that is complete allows only a stop token.
        if getattr(fields, name):
            raise unsupported(name, f"`{name}` together with a schema or a forced call")
    if not model.tokenizer.stop_tokens:
        raise unsupported(param, "Structured output from a model that has no stop token")
    try:
        return build_grammar(spec)
    except SchemaError as error:
        raise ApiError(400, f"The schema cannot be enforced: {error}.", param=param, code="invalid_schema") from None


def check_prompt(model: ServedModel, context: int, prompt: list[int], param: str) -> None:
    if not prompt:
        raise invalid(param, "The prompt is empty.")
    if len(prompt) >= context:
        raise _too_long(context, len(prompt), param)
    check_token_ids(model, prompt, param)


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
