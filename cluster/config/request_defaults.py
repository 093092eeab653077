"""The settings that give default values to the fields of a request, and the parser of llama.cpp's `samplers` list."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, Json

# This is llama.cpp's default order, with the letter that stands for each sampler. `infill` is off by default.
_LETTERS = {
    "penalties": "e",
    "dry": "d",
    "top_n_sigma": "s",
    "top_k": "k",
    "typ_p": "y",
    "top_p": "p",
    "min_p": "m",
    "xtc": "x",
    "temperature": "t",
    "infill": "i",
}
_SPELLINGS = {spelling: name for name, letter in _LETTERS.items() for spelling in (name.replace("_", ""), letter)}
_SPELLINGS |= {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p"}
# Clients still send these names from older llama.cpp versions. Today's llama.cpp skips them.
_SPELLINGS |= {"typicalp": "typ_p", "typical": "typ_p"}

# The first is transformers' order, with the samplers that it lacks at their places in llama.cpp's.
TEMPERATURE_FIRST = ("penalties", "dry", "temperature", "top_k", "top_p", "min_p", "typ_p", "xtc")
TEMPERATURE_LAST = tuple(name for name in _LETTERS if name not in ("top_n_sigma", "infill"))
MAX_BREAKERS = 64
_PENALTIES = {"repeat_penalty", "repetition_penalty"}


def temperature_is_last(samplers: Sequence[str]) -> bool:
    return "temperature" in samplers and not {"top_p", "min_p"}.isdisjoint(samplers[: samplers.index("temperature")])


def _parse(value: object) -> tuple[str, ...]:
    """Return the samplers' names. Top-n-sigma is omitted: its setting is refused, so it is off."""
    if isinstance(value, str):
        value = list(value) if re.fullmatch(f"[{''.join(_LETTERS.values())}]+", value) else value.split(";")
        value = ["temperature"] if "".join(value) == "temp" else value
    if not isinstance(value, list | tuple):
        raise ValueError("expected the names of samplers, as in top_k;top_p;temperature")
    names = []
    for word in filter(None, (str(each).strip() for each in value)):
        if (name := _SPELLINGS.get(re.sub("[-_]", "", word.lower()))) is None:
            raise ValueError(f"the sampler {word[:40]!r} is not supported; choose from {', '.join(_LETTERS)}")
        if name in names:
            raise ValueError(f"the sampler {name} is listed twice")
        if name != "top_n_sigma":
            names.append(name)
    return tuple(names)


Samplers = Annotated[tuple[str, ...], BeforeValidator(_parse, json_schema_input_type=str | list[str])]
Breakers = Annotated[list[Annotated[str, Field(max_length=1024)]], Field(max_length=MAX_BREAKERS)]
ReasoningFormat = Literal["auto", "deepseek", "none"]
BudgetMessage = Annotated[str, Field(max_length=4096)]


class RequestDefaults(BaseModel):
    """Sampling and template defaults. Each has the same bounds as its request field, and is dumped by that name."""

    temp: float | None = Field(None, ge=0, le=100, serialization_alias="temperature", description="0 is greedy")
    top_k: int | None = Field(None, ge=-1, description="sample from this many tokens; 0 is all")
    top_p: float | None = Field(None, ge=0, le=1, description="sample within this cumulative probability")
    min_p: float | None = Field(None, ge=0, le=1, description="minimum probability, relative to the top token's")
    typical_p: float | None = Field(None, ge=0, le=1, description="locally typical sampling; 1 is off")
    xtc_probability: float | None = Field(None, ge=0, le=1, description="how often XTC drops the top tokens; 0 is off")
    xtc_threshold: float | None = Field(None, ge=0, le=1, description="the probability of a top token (default: 0.1)")
    dry_multiplier: float | None = Field(None, ge=0, le=1000, description="DRY's penalty for a repeat; 0 is off")
    dry_base: float | None = Field(None, ge=0, le=1000, description="its growth with each token (default: 1.75)")
    dry_allowed_length: int | None = Field(None, ge=0, lt=2**31, description="shorter repeats are free (default: 2)")
    dry_penalty_last_n: int | None = Field(None, ge=-1, lt=2**31, description="DRY's window; -1 is all (default: 64)")
    dry_sequence_breakers: Breakers | Json[Breakers] | None = Field(
        None, description="the texts that end a repeat, as a JSON list (default: a newline, a colon, a quote and *)"
    )
    samplers: Samplers | None = Field(None, description="the samplers that run, in order, as in top_k;temperature")
    repeat_penalty: float | None = Field(None, ge=0.01, le=100, description="over the last --repeat-last-n tokens")
    repeat_last_n: int | None = Field(None, ge=-1, description="0 turns the penalty off; -1 is all (default: 64)")
    repetition_penalty: float | None = Field(None, ge=0.01, le=100, description="over the whole prompt and reply")
    presence_penalty: float | None = Field(None, ge=-2, le=2, description="(default: 0)")
    frequency_penalty: float | None = Field(None, ge=-2, le=2, description="(default: 0)")
    seed: int | None = Field(None, description="of every request (default or -1: a new one each time)")
    n_predict: int | None = Field(
        None, ge=-1, serialization_alias="max_tokens", description="maximum tokens in a reply; -1 is no limit"
    )
    reasoning_budget: int | None = Field(
        None, ge=-1, lt=2**31, description="tokens of reasoning after which the thought is closed; -1 is no limit"
    )
    reasoning_budget_message: BudgetMessage | None = Field(None, description="the text that ends such a thought")
    reasoning_format: ReasoningFormat | None = Field(
        None, description="none leaves the reasoning in the content, between its tags (default: auto)"
    )
    chat_template_kwargs: dict[str, Any] | Json[dict[str, Any]] | None = Field(
        None, description='variables for the chat template, as in {"enable_thinking": false}'
    )

    @property
    def request_defaults(self) -> dict[str, Any]:
        return self.model_dump(include=set(RequestDefaults.model_fields), by_alias=True, exclude_none=True)


def merge_defaults(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of fields, with `overrides` winning. Either spelling of the repeat penalty replaces both."""
    replaced = _PENALTIES if _PENALTIES & overrides.keys() else set()
    return {name: value for name, value in base.items() if name not in replaced} | dict(overrides)
