"""Builds the ASGI application and defines its routes."""

import functools
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tandem.cluster.api.errors import ApiError, add_error_handlers, json_response
from tandem.cluster.api.generation.fields import ApiModel
from tandem.cluster.api.generation.job import check_token_ids
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.http import access, body, openapi, prometheus
from tandem.cluster.api.http.dashboard import dashboard_page
from tandem.cluster.api.http.status import current_status
from tandem.cluster.api.protocols.chat_completions import ChatCompletionRequest, create_chat_completion
from tandem.cluster.api.protocols.completions import CompletionRequest, Tokens, create_completion
from tandem.cluster.api.protocols.messages import MessagesRequest, count_tokens, create_message
from tandem.cluster.api.protocols.responses import ResponsesRequest, create_response


class TokenizeRequest(ApiModel):
    content: str
    add_special: bool = False
    parse_special: bool = True


class DetokenizeRequest(ApiModel):
    tokens: Tokens


def create_api(
    service: Service, host: str | None = "127.0.0.1", *, api_key: str | None = None, cors_origins: Sequence[str] = ()
) -> FastAPI:
    """Build the application. `host` is the address that clients connect to, or None behind the router."""
    # FastAPI's documentation pages are off, because they load scripts from other servers.
    app = FastAPI(title="Tandem", docs_url=None, redoc_url=None)
    app.router.route_class = body.JsonRoute
    _add_model_routes(app.router, service)
    _add_operator_routes(app.router, service)
    add_error_handlers(app)
    app.openapi = functools.cache(lambda: openapi.openapi_schema(app, bool(api_key)))  # type: ignore[method-assign]
    access.restrict_access(app, api_key, cors_origins, host)
    return app


def _add_model_routes(router: APIRouter, service: Service) -> None:
    @router.post("/v1/completions")
    async def completions(request: CompletionRequest) -> Response:
        return await create_completion(service, request)

    @router.post("/chat/completions", include_in_schema=False)  # llama.cpp's clients may leave /v1 out.
    @router.post("/v1/chat/completions")
    async def chat_completions(request: ChatCompletionRequest) -> Response:
        return await create_chat_completion(service, request)

    @router.post("/responses", include_in_schema=False)
    @router.post("/v1/responses")
    async def responses(request: ResponsesRequest) -> Response:
        return await create_response(service, request)

    @router.post("/v1/messages")
    async def messages(request: MessagesRequest) -> Response:
        return await create_message(service, request)

    @router.post("/v1/messages/count_tokens")
    async def message_tokens(request: MessagesRequest) -> Response:
        return json_response({"input_tokens": await count_tokens(service, request)})

    @router.get("/models", include_in_schema=False)
    @router.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [_model_card(service)], "has_more": False})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name != service.model.name:
            message = f"This server has one model, `{service.model.name}`."
            raise ApiError(404, message, param="model", code="model_not_found")
        return json_response(_model_card(service))

    @router.post("/tokenize")
    async def tokenize(request: TokenizeRequest) -> Response:
        def encode() -> list[int]:
            return service.model.tokenizer.encode(
                request.content, add_special=request.add_special, parse_special=request.parse_special
            )

        return json_response({"tokens": await service.preprocess(len(request.content), encode, generates=False)})

    @router.post("/detokenize")
    async def detokenize(request: DetokenizeRequest) -> Response:
        def decode() -> str:
            check_token_ids(service.model, request.tokens, "tokens")
            return service.model.tokenizer.decode(request.tokens, keep_special=True)

        return json_response({"content": await service.preprocess(len(request.tokens), decode, generates=False)})


def _add_operator_routes(router: APIRouter, service: Service) -> None:
    @router.get("/health")
    async def health() -> Response:
        service.check_health()
        return json_response({"status": "ok"})

    @router.get("/plan")
    async def plan() -> Response:
        return json_response(service.engine.plan)

    @router.get("/status")
    async def status() -> Response:
        return json_response(await current_status(service))

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        collector = prometheus.Collector(service.metrics, await current_status(service))
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    @router.get("/dashboard", response_class=HTMLResponse)
    async def dashboard() -> Response:
        return dashboard_page()

    @router.get("/", include_in_schema=False)
    async def home(request: Request) -> Response:
        return RedirectResponse(f"{request.scope.get('root_path', '').rstrip('/')}/dashboard")


def _model_card(service: Service) -> dict[str, Any]:
    model, context = service.model, service.engine.plan.max_model_len
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "tandem",
        "type": "model",  # Anthropic's client reads this key and the next three.
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.created, UTC),
        "max_input_tokens": context - 1,
        "max_model_len": context,  # vLLM's clients read this key.
        "meta": {"n_vocab": model.vocab_size},  # llama.cpp's clients read this key.
    }
