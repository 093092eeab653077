"""Builds the ASGI application and defines its routes."""

import functools
from collections.abc import Sequence

from fastapi import APIRouter, FastAPI, Response

from tandem.cluster.api.errors import add_error_handlers, json_response
from tandem.cluster.api.generation.fields import ApiModel
from tandem.cluster.api.generation.job import check_token_ids
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.http import access, body, openapi
from tandem.cluster.api.http.dependencies import Loaded, Named, Opened
from tandem.cluster.api.http.operator_routes import add_operator_routes
from tandem.cluster.api.pool.pool import ModelPool
from tandem.cluster.api.protocols.chat_completions import ChatCompletionRequest, apply_template, create_chat_completion
from tandem.cluster.api.protocols.completions import CompletionRequest, Tokens, create_completion
from tandem.cluster.api.protocols.embeddings import EmbeddingRequest, create_embeddings
from tandem.cluster.api.protocols.llama_completion import (
    InfillRequest,
    NativeCompletionRequest,
    create_infill,
    create_native_completion,
)
from tandem.cluster.api.protocols.messages import MessagesRequest, count_tokens, create_message
from tandem.cluster.api.protocols.props import props
from tandem.cluster.api.protocols.responses import ResponsesRequest, create_response


class TokenizeRequest(ApiModel):
    content: str
    add_special: bool = False
    parse_special: bool = True


class DetokenizeRequest(ApiModel):
    tokens: Tokens


def create_api(
    served: ModelPool | Service,
    host: str | None = "127.0.0.1",
    *,
    api_key: str | None = None,
    cors_origins: Sequence[str] = (),
) -> FastAPI:
    """Build the application. `host` is the address that clients connect to, or None behind the router."""
    # FastAPI's documentation pages are off, because they load scripts from other servers.
    app = FastAPI(title="Tandem", docs_url=None, redoc_url=None)
    app.router.route_class = body.JsonRoute
    app.state.pool = served if isinstance(served, ModelPool) else ModelPool.of(served)
    _add_model_routes(app.router)
    _add_llama_cpp_routes(app.router)
    add_operator_routes(app.router, app.state.pool)
    add_error_handlers(app)
    app.openapi = functools.cache(lambda: openapi.openapi_schema(app, bool(api_key)))  # type: ignore[method-assign]
    access.restrict_access(app, api_key, cors_origins, host)
    return app


def _add_model_routes(router: APIRouter) -> None:
    @router.post("/v1/completions")
    async def completions(request: CompletionRequest, service: Loaded) -> Response:
        return await create_completion(service, request)

    @router.post("/chat/completions", include_in_schema=False)  # llama.cpp's clients may leave /v1 out.
    @router.post("/v1/chat/completions")
    async def chat_completions(request: ChatCompletionRequest, service: Loaded) -> Response:
        return await create_chat_completion(service, request)

    @router.post("/responses", include_in_schema=False)
    @router.post("/v1/responses")
    async def responses(request: ResponsesRequest, service: Loaded) -> Response:
        return await create_response(service, request)

    @router.post("/v1/messages")
    async def messages(request: MessagesRequest, service: Loaded) -> Response:
        return await create_message(service, request)

    @router.post("/v1/messages/count_tokens")
    async def message_tokens(request: MessagesRequest, service: Opened) -> Response:
        return json_response({"input_tokens": await count_tokens(service, request)})

    @router.post("/v1/embeddings")
    async def embeddings(request: EmbeddingRequest, service: Loaded) -> Response:
        return await create_embeddings(service, request)


def _add_llama_cpp_routes(router: APIRouter) -> None:
    @router.post("/completions", include_in_schema=False)
    @router.post("/completion")
    async def completion(request: NativeCompletionRequest, service: Loaded) -> Response:
        return await create_native_completion(service, request)

    @router.post("/infill")
    async def infill(request: InfillRequest, service: Loaded) -> Response:
        return await create_infill(service, request)

    @router.post("/embeddings", include_in_schema=False)
    @router.post("/embedding")
    async def embedding(request: EmbeddingRequest, service: Loaded) -> Response:
        return await create_embeddings(service, request, native=True)

    @router.post("/apply-template")
    async def template(request: ChatCompletionRequest, service: Opened) -> Response:
        return json_response({"prompt": await apply_template(service, request)})

    @router.get("/props")
    async def properties(model: Named, service: Opened) -> Response:
        return json_response(props(service, model.asleep))

    @router.post("/tokenize")
    async def tokenize(request: TokenizeRequest, service: Opened) -> Response:
        def encode() -> list[int]:
            return service.model.tokenizer.encode(
                request.content, add_special=request.add_special, parse_special=request.parse_special
            )

        return json_response({"tokens": await service.preprocess(len(request.content), encode, generates=False)})

    @router.post("/detokenize")
    async def detokenize(request: DetokenizeRequest, service: Opened) -> Response:
        def decode() -> str:
            check_token_ids(service.model, request.tokens, "tokens")
            return service.model.tokenizer.decode(request.tokens, keep_special=True)

        return json_response({"content": await service.preprocess(len(request.tokens), decode, generates=False)})
