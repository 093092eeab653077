"""OpenAI's POST /v1/embeddings."""

import base64
import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, Field

from tandem.cluster.api.errors import ApiError, invalid
from tandem.cluster.api.generation.fields import MAX_SALT_LENGTH, ApiModel, GenerationFields
from tandem.cluster.api.generation.generation import Generation
from tandem.cluster.api.generation.job import Job, check_prompt, encode_prompt
from tandem.cluster.api.generation.output_processor import Delta
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.protocols.completions import Prompts, as_prompts
from tandem.cluster.api.protocols.fields import Refused
from tandem.cluster.api.protocols.formatting import ChoicesFormatter
from tandem.cluster.api.protocols.streaming import GenerationResponse
from tandem.workers.protocol.messages import Request

MAX_INPUTS = 2048  # This is OpenAI's limit.
_INT16_RANGE = 32760  # llama.cpp scales to this.


class EmbeddingRequest(ApiModel):
    model: str = ""
    input: Prompts = Field(validation_alias=AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="The embedding is cut to this length before it is scaled.")
    embd_normalize: int | None = Field(None, ge=-1, le=16, description="The default is the server's --embd-normalize.")
    normalize: bool = Field(True, validation_alias=AliasChoices("normalize", "use_activation"))
    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = Field(
        None, description="An input is cut to this many tokens, or to the context if it is -1."
    )
    truncation_side: Literal["left", "right"] = "right"
    cache_salt: str = Field("", min_length=1, max_length=MAX_SALT_LENGTH)
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
    messages: Refused = None


async def create_embeddings(service: Service, request: EmbeddingRequest, native: bool = False) -> GenerationResponse:
    """With `native`, answer in the format of llama.cpp's own route."""
    if not (pooling := service.model.defaults.get("pooling")):
        raise ApiError(400, "This model serves no embeddings. Start it with --embeddings.", code="no_embeddings")
    if len(inputs := as_prompts(request.input)) > MAX_INPUTS:
        raise invalid("input", f"There are {len(inputs)} inputs, and the most is {MAX_INPUTS}.")

    def prepare() -> Job:
        prompts = [_tokens(service, request, each) for each in inputs]
        settings: dict[str, Any] = {"id": 0, "max_tokens": 1, "pooling": pooling, "cache_salt": request.cache_salt}
        return Job(requests=[Request(prompt=prompt, **settings) for prompt in prompts], prompt_only=True)

    job = await service.preprocess(sum(map(len, inputs)), prepare)
    return GenerationResponse(Generation(service, job), _EmbeddingsFormatter(service, request, native), stream=False)


def _tokens(service: Service, request: EmbeddingRequest, given: str | list[int]) -> list[int]:
    """Return an input's tokens. A text that is cut keeps the special tokens around it, as in transformers."""
    tokenizer, context, limit = (
        service.model.tokenizer,
        service.engine.plan.max_model_len,
        request.truncate_prompt_tokens,
    )
    is_wrapped = isinstance(given, str) and request.add_special_tokens
    before, after = tokenizer.special_ids if is_wrapped else ([], [])
    tokens = encode_prompt(service, given, "input", add_special=False) if isinstance(given, str) else given
    if limit:
        kept = max((context - 1 if limit == -1 else limit) - len(before) - len(after), 0)
        tokens = tokens[:kept] if request.truncation_side == "right" else tokens[max(len(tokens) - kept, 0) :]
    check_prompt(service.model, context, tokens := before + tokens + after, "input")
    return tokens


class _EmbeddingsFormatter(ChoicesFormatter):
    def __init__(self, service: Service, request: EmbeddingRequest, native: bool) -> None:
        super().__init__("embd-", "list", service.model.name, GenerationFields.model_validate({}))
        self._request, self._native = request, native
        norm = (
            service.model.defaults.get("embd_normalize", 2)
            if request.embd_normalize is None
            else request.embd_normalize
        )
        self._norm = norm if request.normalize else -1

    def choice(self, delta: Delta) -> dict[str, Any]:
        vector, wanted = np.array(delta.embedding), self._request.dimensions
        if wanted and wanted > len(vector):
            raise invalid("dimensions", f"This model's embeddings have {len(vector)} dimensions.")
        vector = vector[:wanted]
        if self._norm >= 0 and vector.any():
            vector /= np.linalg.norm(vector, self._norm or math.inf) / (1 if self._norm else _INT16_RANGE)
        if self._native:
            return {"index": delta.index, "embedding": [vector.tolist()]}
        is_text = self._request.encoding_format == "base64"
        embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_text else vector.tolist()
        return {"object": "embedding", "index": delta.index, "embedding": embedding}

    def full_response(self, choices: list[Delta], generation: Generation) -> Any:
        data, tokens = list(map(self.choice, choices)), generation.job.prompt_tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return data if self._native else self._envelope | {"data": data, "usage": usage}
