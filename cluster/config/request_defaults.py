"""The settings that give default values to the fields of a request."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field, Json

from tandem.cluster.config.samplers import Samplers

_PENALTIES = {"repeat_penalty", "repetition_penalty"}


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
