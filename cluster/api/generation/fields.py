"""The request fields that all generating routes share, and their translation to the engine's sampling parameters."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from msgspec.structs import replace
from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, field_validator, model_validator

from tandem.cluster.api.errors import invalid, unsupported
from tandem.cluster.api.generation.unsupported_fields import NEUTRAL_VALUES, is_neutral
from tandem.cluster.config.request_defaults import (
    TEMPERATURE_FIRST,
    Breakers,
    Samplers,
    merge_defaults,
    temperature_is_last,
)
from tandem.cluster.text.grammar.json_schema import Schema, check_schema_limits
from tandem.workers.protocol.messages import SamplingParams

MAX_BIASES = 1024
MAX_CHOICES = 256
MAX_LOGPROBS = 20
MAX_SALT_LENGTH = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024

_MAX_INT32 = 2**31 - 1
_MIN_TEMPERATURE = 1e-5  # A lower temperature overflows on the device, so it is treated as greedy.
_ANNOTATIONS, _NULL = {"title", "description", "default"}, {"type": "null"}


def expecting(what: str) -> pydantic.WrapValidator:
    """Return a validator that reports one error for a union, instead of one for each of its members."""

    def validate(value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise ValueError(f"expected {what}") from None

    return pydantic.WrapValidator(validate)


def _with_nulls_and_aliases(schema: dict[str, Any], model: type[BaseModel]) -> None:
    """Add what pydantic leaves out of a model's JSON schema: optional fields accept null, and aliases exist."""
    properties = schema["properties"]
    if issubclass(model, GenerationFields):
        limits = [{"type": "integer", "minimum": model.least_max_tokens()}, {"const": -1}]
        properties["max_completion_tokens"]["anyOf"] = limits
    for name in properties.keys() - schema.get("required", ()):
        annotations = {key: properties[name].pop(key) for key in properties[name].keys() & _ANNOTATIONS}
        options = properties[name].get("anyOf", [properties[name]])
        properties[name] = annotations | {"anyOf": options if _NULL in options else [*options, _NULL]}
    for field in model.model_fields.values():
        if isinstance(field.validation_alias, AliasChoices):
            first, *others = field.validation_alias.choices
            properties |= dict.fromkeys(others, properties[first])


class ApiModel(BaseModel):
    """The base of all request objects. Unknown fields are ignored, and null means the default."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False, json_schema_extra=_with_nulls_and_aliases)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(ApiModel):
    include_usage: bool = False


LimitedSchema = Annotated[Schema, pydantic.AfterValidator(check_schema_limits)]


class _NamedSchema(ApiModel):
    given: LimitedSchema | None = Field(default=None, alias="schema")


class ResponseFormat(_NamedSchema):
    """The format of the output. OpenAI's chat puts the schema in `json_schema`, and others put it beside `type`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema = _NamedSchema()

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.given is None and self.json_schema.given is None:
            raise ValueError("expected a `schema`")
        return self

    def output_schema(self) -> Schema | None:
        schemas = (self.json_schema.given, self.given, {"type": "object"})
        return None if self.type == "text" else next(each for each in schemas if each is not None)


_Bias = Annotated[float, Field(ge=-100, le=100)]
_TOKEN_KEYS: dict[str, Any] = {"propertyNames": {"pattern": "^[0-9]+$"}}
_Biases = (
    Annotated[dict[str, _Bias], Field(max_length=MAX_BIASES, json_schema_extra=_TOKEN_KEYS)]
    | Annotated[list[tuple[NonNegativeInt, _Bias | Literal[False]]], Field(max_length=MAX_BIASES)]
)
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class GenerationFields(ApiModel):
    """The fields of every request that generates text."""

    model: str = Field("", description="Ignored: the server has one model.")
    max_tokens: int | None = Field(
        None,
        validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict"),
        description="Clamped to the room left in the context; -1 asks for all of it.",
    )
    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[
        Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)],
        expecting(f"a string or up to {MAX_STOPS} strings, of at most {MAX_STOP_LENGTH} characters"),
    ] = ""
    stop_token_ids: list[NonNegativeInt] = Field(default_factory=list, max_length=MAX_STOP_TOKENS)
    min_tokens: int = Field(0, ge=0, le=_MAX_INT32, description="Nothing stops a reply that has fewer tokens.")
    temperature: float = Field(1.0, ge=0, le=100)
    top_k: int = Field(0, ge=-1, description="0 or -1 is off.")
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    typical_p: float = Field(1.0, ge=0, le=1, description="1 is off.")
    xtc_probability: float = Field(0.0, ge=0, le=1, description="0 is off.")
    xtc_threshold: float = Field(0.1, ge=0, le=1, description="Above 0.5, XTC is off.")
    dry_multiplier: float = Field(0.0, ge=0, le=1000, description="0 is off.")
    dry_base: float = Field(1.75, ge=0, le=1000, description="Below 1, it is 1.75.")
    dry_allowed_length: int = Field(2, ge=0, lt=2**31)
    dry_penalty_last_n: int = Field(64, ge=-1, lt=2**31, description="0 turns DRY off, and -1 is every token.")
    dry_sequence_breakers: Breakers = Field(["\n", ":", '"', "*"])
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100, description="Covers the whole prompt and the reply.")
    repeat_penalty: float = Field(1.0, ge=0.01, le=100, description="Covers the last `repeat_last_n` tokens.")
    repeat_last_n: int = Field(64, ge=-1, description="0 turns `repeat_penalty` off, and -1 is every token.")
    samplers: Samplers = Field(TEMPERATURE_FIRST, description="The samplers that run, in order.")
    seed: int = Field(-1, description="-1 picks one at random.")
    logit_bias: dict[int, _Bias] = Field(default_factory=dict, max_length=MAX_BIASES)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_prompt: bool = Field(True, description="If false, the whole prompt is computed.")
    cache_salt: str = Field(
        "", min_length=1, max_length=MAX_SALT_LENGTH, description="Only equal salts share cached prefixes."
    )
    return_token_ids: bool = False
    draft_min: int = Field(0, ge=0, le=_MAX_INT32, alias="speculative.n_min")
    draft_max: int | None = Field(None, ge=0, le=_MAX_INT32, alias="speculative.n_max", description="0 is no drafts.")
    synth_len: float | None = Field(None, ge=1, alias="speculative.synth_len", description="Needs --spec-synth-len.")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name in _missing_fields(cls):
            if name in data and not is_neutral(name, data[name]):
                raise unsupported(name)
        # An empty list would turn every sampler off, even a temperature of 0.
        return {name: value for name, value in data.items() if name != "samplers" or value}

    @field_validator("logit_bias", mode="before", json_schema_input_type=_Biases)
    @classmethod
    def _take_pairs(cls, value: Any) -> Any:
        """Accept llama.cpp's list of [token, bias] pairs, in which false bans a token."""
        if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            return {str(token): -100 if bias is False else bias for token, bias in value}
        return value

    @field_validator("max_tokens")
    @classmethod
    def _check_max_tokens(cls, value: int) -> int:
        if value < cls.least_max_tokens() and value != -1:
            raise ValueError(f"expected at least {cls.least_max_tokens()}, or -1 for no limit")
        return value

    @classmethod
    def least_max_tokens(cls) -> int:
        """Return 0 if the route can process a prompt without generating."""
        return 1

    def scored_alternatives(self) -> int | None:
        """Return how many top tokens come with each of the prompt's log-probabilities, or None to score nothing."""
        return None

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy in which the server's defaults fill the fields that the request leaves out."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return self.model_copy(update=merge_defaults(defaults, given))

    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    def thinking_budget(self) -> tuple[int | None, str | None]:
        """Return the request's own reasoning budget and the message that ends it. Only a conversation has them."""
        return None, None

    def inlines_reasoning(self) -> bool:
        return False

    def sampling(self, seed: int, style: str) -> SamplingParams:
        """Return the settings of the samplers that the engine's fused kernel has.

        In llama.cpp's `style`, `repeat_last_n` also bounds the presence and frequency penalties.
        """
        sampling = SamplingParams(
            seed=seed % 2**64, temperature=1.0, temperature_last=temperature_is_last(self.samplers)
        )
        settings: dict[str, dict[str, Any]] = {
            "penalties": self._penalties(windowed=style == "llama.cpp"),
            "temperature": {"temperature": self.temperature if self.temperature >= _MIN_TEMPERATURE else 0.0},
            "top_k": {"top_k": min(max(self.top_k, 0), _MAX_INT32)},
            "top_p": {"top_p": self.top_p},
            "min_p": {"min_p": self.min_p},
        }
        listed = (each for name, each in settings.items() if name in self.samplers)
        return replace(sampling, **{key: value for each in listed for key, value in each.items()})

    def _penalties(self, windowed: bool) -> dict[str, Any]:
        if len({1.0, self.repeat_penalty, self.repetition_penalty}) == 3:
            raise invalid("repeat_penalty", "`repeat_penalty` and `repetition_penalty` differ. Give only one of them.")
        window = min(max(self.repeat_last_n, 0), _MAX_INT32)
        counted: dict[str, Any] = {
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
        }
        if windowed:
            counted = counted | {"count_window": window} if self.repeat_last_n else {}
        if self.repeat_penalty == 1:
            return counted | {"repetition_penalty": self.repetition_penalty}
        repeated = {"repetition_penalty": self.repeat_penalty, "repeat_window": window}
        return counted | repeated if self.repeat_last_n else counted


def field_names(request: type[BaseModel]) -> set[str]:
    """Return every name under which a route reads a field."""
    aliases = [field.validation_alias or name for name, field in request.model_fields.items()]
    return {str(name) for each in aliases for name in (each.choices if isinstance(each, AliasChoices) else [each])}


@functools.cache
def _missing_fields(request: type[BaseModel]) -> list[str]:
    read = field_names(request)
    return [name for name in NEUTRAL_VALUES if name not in read]
