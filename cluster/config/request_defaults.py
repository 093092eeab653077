"""The settings that give default values to the fields of a request, and the parser of llama.cpp's `samplers` list."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, Json

# This is llama.cpp's default order, with the letter that stands for each sampler.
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
}
_SPELLINGS = {spelling: name for name, letter in _LETTERS.items() for spelling in (name.replace("_", ""), letter)}
_SPELLINGS |= {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p"}
# Clients still send these names from older llama.cpp versions. Today's llama.cpp skips them.
_SPELLINGS |= {"typicalp": "typ_p", "typical": "typ_p"}
_FIXED_ORDER = ("penalties", "top_k", "top_p", "min_p")

TEMPERATURE_FIRST = ("penalties", "temperature", "top_k", "top_p", "min_p")
TEMPERATURE_LAST = (*_FIXED_ORDER, "temperature")
_PENALTIES = {"repeat_penalty", "repetition_penalty"}


def temperature_is_last(samplers: tuple[str, ...]) -> bool:
    return "temperature" in samplers and not {"top_p", "min_p"}.isdisjoint(samplers[: samplers.index("temperature")])


def _parse(value: object) -> tuple[str, ...]:
    """Return the samplers' names. Those that Tandem lacks are omitted: their settings are refused, so they are off."""
    if isinstance(value, str):
        value = list(value) if re.fullmatch(f"[{''.join(_LETTERS.values())}]+", value) else value.split(";")
        value = ["temperature"] if "".join(value) == "temp" else value
    if not isinstance(value, list | tuple):
        raise ValueError("expected the names of samplers, as in top_k;top_p;temperature")
    names = []
    for word in filter(None, (str(each).strip() for each in value)):
        if (name := _SPELLINGS.get(re.sub("[-_]", "", word.lower()))) is None:
            raise ValueError(f"the sampler {word[:40]!r} is not supported; choose from {', '.join(TEMPERATURE_LAST)}")
        if name in TEMPERATURE_LAST:
            names.append(name)
    # The temperature does not change which tokens top-k keeps, so those two may come in either order.
    orders = (TEMPERATURE_FIRST, TEMPERATURE_LAST, ("penalties", "top_k", "temperature", "top_p", "min_p"))
    if not any(names == [name for name in order if name in names] for order in orders):
        raise ValueError(f"the order must be {';'.join(TEMPERATURE_LAST)}, or that with the temperature before top_p")
    return tuple(names)


Samplers = Annotated[tuple[str, ...], BeforeValidator(_parse, json_schema_input_type=str | list[str])]


class RequestDefaults(BaseModel):
    """Sampling and template defaults. Each has the same bounds as its request field, and is dumped by that name."""

    temp: float | None = Field(None, ge=0, le=100, serialization_alias="temperature", description="0 is greedy")
    top_k: int | None = Field(None, ge=-1, description="sample from this many tokens; 0 is all")
    top_p: float | None = Field(None, ge=0, le=1, description="sample within this cumulative probability")
    min_p: float | None = Field(None, ge=0, le=1, description="minimum probability, relative to the top token's")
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
