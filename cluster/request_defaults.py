"""Settings that stand in for what a request leaves out."""

from typing import Any

from pydantic import BaseModel, Field, Json


class RequestDefaults(BaseModel):
    """Each serialises under the name that it has in a request, and has the same bounds."""

    temp: float | None = Field(
        None, ge=0, le=100, serialization_alias="temperature", description="0 is greedy (default: 1)"
    )
    top_k: int | None = Field(None, ge=-1, description="draw among this many tokens (default or 0: all)")
    top_p: float | None = Field(None, ge=0, le=1, description="draw within this much probability (default: 1)")
    min_p: float | None = Field(None, ge=0, le=1, description="least probability, over the likeliest's (default: 0)")
    repeat_penalty: float | None = Field(
        None, ge=0.01, le=100, serialization_alias="repetition_penalty", description="(default: 1)"
    )
    presence_penalty: float | None = Field(None, ge=-2, le=2, description="(default: 0)")
    frequency_penalty: float | None = Field(None, ge=-2, le=2, description="(default: 0)")
    seed: int | None = Field(None, description="of every request (default or -1: a new one each time)")
    n_predict: int | None = Field(
        None, ge=-1, serialization_alias="max_tokens", description="most tokens in a reply; -1 is no limit"
    )
    chat_template_kwargs: dict[str, Any] | Json[dict[str, Any]] | None = Field(
        None, description='variables for the chat template, as in {"enable_thinking": false}'
    )

    @property
    def request_defaults(self) -> dict[str, Any]:
        return self.model_dump(include=set(RequestDefaults.model_fields), by_alias=True, exclude_none=True)
