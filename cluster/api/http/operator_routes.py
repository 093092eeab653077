"""The routes that list, load and unload models, and those that show the server's state. No GET here loads a model."""

import asyncio
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tandem.cluster.api.errors import ApiError, json_response
from tandem.cluster.api.generation.fields import ApiModel
from tandem.cluster.api.http import prometheus
from tandem.cluster.api.http.dashboard import dashboard_page
from tandem.cluster.api.http.dependencies import Named
from tandem.cluster.api.http.status import model_state, model_status, server_status
from tandem.cluster.api.pool.model import PooledModel
from tandem.cluster.api.pool.pool import ModelPool


class ModelRequest(ApiModel):
    model: str | None = None


def add_operator_routes(router: APIRouter, pool: ModelPool) -> None:
    _add_model_list(router, pool)
    _add_monitoring(router, pool)


def _add_model_list(router: APIRouter, pool: ModelPool) -> None:
    @router.get("/models", include_in_schema=False)
    @router.get("/v1/models")
    async def models() -> Response:
        cards = [_model_card(pool, each) for each in pool.models.values()]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        card = _model_card(pool, pool.find(name))
        if not pool.by_name and name != card["id"]:
            raise ApiError(404, f"This server has one model, `{card['id']}`.", param="model", code="model_not_found")
        return json_response(card)

    @router.post("/models/load")
    async def load_model(request: ModelRequest, model: Named) -> Response:
        await asyncio.shield(pool.load(model))
        return json_response({"success": True})

    @router.post("/models/unload")
    async def unload_model(request: ModelRequest, model: Named) -> Response:
        await asyncio.shield(pool.unload(model))  # Serve's proxy cancels a request whose client has left.
        return json_response({"success": True})


def _add_monitoring(router: APIRouter, pool: ModelPool) -> None:
    def chosen(name: str | None) -> PooledModel:
        return pool.find(name) if name else pool.latest

    @router.get("/health")
    async def health() -> Response:
        if pool.closed:
            raise ApiError(503, "The server is shutting down.", code="engine_unavailable")
        if not pool.by_name and (only := pool.latest).state == "loaded" and only.service:
            only.service.check_health()
        return json_response({"status": "ok"})

    @router.get("/plan")
    async def plan(model: str | None = None) -> Response:
        if not (service := chosen(model).service):
            raise ApiError(404, "The model has no plan, because it has not been loaded.", code="model_not_loaded")
        return json_response(service.engine.plan)

    @router.get("/status")
    async def status(request: Request, model: str | None = None) -> Response:
        log = getattr(request.app.state, "request_log", None)
        recent = {"recent_requests": list(log.recent) if log else []}
        return json_response(await model_status(chosen(model)) | server_status(pool) | recent)

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics(model: str | None = None) -> Response:
        models = [pool.find(model)] if model else list(pool.models.values())
        statuses = await asyncio.gather(*map(model_status, models))
        collector = prometheus.Collector(dict(zip(models, statuses, strict=True)), pool.by_name)
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    @router.get("/dashboard", response_class=HTMLResponse)
    async def dashboard() -> Response:
        return dashboard_page()

    @router.get("/", include_in_schema=False)
    async def home(request: Request) -> Response:
        return RedirectResponse(f"{request.scope.get('root_path', '').rstrip('/')}/dashboard")


def _model_card(pool: ModelPool, pooled: PooledModel) -> dict[str, Any]:
    """The keys that depend on the plan are missing until the model's first load."""
    service = pooled.service
    name, created = (service.model.name, service.model.created) if service else (pooled.name, int(pool.started_at))
    card = {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "tandem",
        "type": "model",  # Anthropic's client reads this key, the next two and `max_input_tokens`.
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC),
        "aliases": list(pooled.aliases),  # llama.cpp's clients read this key, the next and `meta`.
        "status": model_state(pooled),
    }
    if not service:
        return card
    context = service.engine.plan.max_model_len  # vLLM's clients read it as `max_model_len`.
    sizes = {"max_input_tokens": context - 1, "max_model_len": context}
    return card | sizes | {"meta": {"n_vocab": service.model.vocab_size}}
