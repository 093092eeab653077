"""The settings of the routes for embeddings and for filling in the middle."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tandem.cluster.config.fields import Aliases, choice


class RouteSettings(BaseModel):
    embeddings: Annotated[bool, Aliases("--embedding")] = Field(
        False, description="serve /v1/embeddings (default: only if the model's files name a pooling)"
    )
    pooling: Annotated[Literal["last", "mean", "cls"], choice("last", "mean", "cls")] | None = Field(
        None, description="an embedding's hidden states: last, mean or cls (default: the model's, else last)"
    )
    embd_normalize: Annotated[int, Field(ge=-1, le=16)] | None = Field(
        None, description="scale embeddings to a p-norm of 1; -1 is no scaling, 0 is int16's range (default: 2)"
    )
    spm_infill: bool = Field(False, description="put the suffix before the prefix in the prompts of /infill")
