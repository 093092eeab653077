"""The HTTP API as an ASGI application."""

import functools
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST

from tandem.cluster.api.errors import ApiError, handle_errors, json_response
from tandem.cluster.api.generation.fields import Fields
from tandem.cluster.api.generation.job import check_tokens, off_loop_if_long
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.http.access import restrict_access
from tandem.cluster.api.http.body import JsonRoute
from tandem.cluster.api.http.dashboard import dashboard_page
from tandem.cluster.api.http.openapi import description_of
from tandem.cluster.api.http.status import current_metrics, current_status
from tandem.cluster.api.protocols.chat_completions import ChatCompletionRequest, chat
from tandem.cluster.api.protocols.completions import CompletionRequest, Tokens, complete
from tandem.cluster.api.protocols.messages import MessagesRequest, count_tokens, create_message
from tandem.cluster.api.protocols.responses import ResponsesRequest, respond


class TokenizeRequest(Fields):
    content: str
    add_special: bool = False
    parse_special: bool = True


class DetokenizeRequest(Fields):
    tokens: Tokens


def create_api(service: Service, host: str | None = "127.0.0.1") -> FastAPI:
    """`host` is the address that clients connect to, or None behind the router."""
    # FastAPI's documentation pages load scripts from outside; /openapi.json stays.
    app = FastAPI(title="Tandem", docs_url=None, redoc_url=None)
    app.router.route_class = JsonRoute
    _add_model_routes(app.router, service)
    _add_operator_routes(app.router, service)
    handle_errors(app)
    app.openapi = functools.cache(lambda: description_of(app, bool(service.api_key)))  # type: ignore[method-assign]
    restrict_access(app, service.api_key, service.cors_origins, host)
    return app


def _add_model_routes(router: APIRouter, service: Service) -> None:
    @router.post("/v1/completions")
    async def completions(request: CompletionRequest) -> Response:
        return await complete(service, request)

    @router.post("/chat/completions", include_in_schema=False)  # llama.cpp's clients may leave /v1 out
    @router.post("/v1/chat/completions")
    async def chat_completions(request: ChatCompletionRequest) -> Response:
        return await chat(service, request)

    @router.post("/responses", include_in_schema=False)
    @router.post("/v1/responses")
    async def responses(request: ResponsesRequest) -> Response:
        return await respond(service, request)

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
        if name != service.model_name:
            message = f"This server has one model, `{service.model_name}`."
            raise ApiError(404, message, param="model", code="model_not_found")
        return json_response(_model_card(service))

    @router.post("/tokenize")
    async def tokenize(request: TokenizeRequest) -> Response:
        def encode() -> list[int]:
            return service.tokenizer.encode(
                request.content, add_special=request.add_special, parse_special=request.parse_special
            )

        return json_response({"tokens": await off_loop_if_long(service, len(request.content), encode, generates=False)})

    @router.post("/detokenize")
    async def detokenize(request: DetokenizeRequest) -> Response:
        def decode() -> str:
            check_tokens(service, request.tokens, "tokens")
            return service.tokenizer.decode(request.tokens, keep_special=True)

        return json_response({"content": await off_loop_if_long(service, len(request.tokens), decode, generates=False)})


def _add_operator_routes(router: APIRouter, service: Service) -> None:
    @router.get("/health")
    async def health() -> Response:
        service.live_engine()
        return json_response({"status": "ok"})

    @router.get("/plan")
    async def plan() -> Response:
        return json_response(service.plan)

    @router.get("/status")
    async def status() -> Response:
        return json_response(await current_status(service))

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(await current_metrics(service), media_type=CONTENT_TYPE_LATEST)

    @router.get("/dashboard", response_class=HTMLResponse)
    async def dashboard() -> Response:
        return dashboard_page()

    @router.get("/", include_in_schema=False)
    async def home(request: Request) -> Response:
        return RedirectResponse(f"{request.scope.get('root_path', '').rstrip('/')}/dashboard")


def _model_card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.created,
        "owned_by": "tandem",
        "type": "model",  # Anthropic's client reads these four
        "display_name": service.model_name,
        "created_at": datetime.fromtimestamp(service.created, UTC),
        "max_input_tokens": service.plan.max_model_len - 1,
        "max_model_len": service.plan.max_model_len,  # where vLLM has it
        "meta": {"n_vocab": service.token_limit},  # and where llama.cpp has this
    }
