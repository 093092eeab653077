"""How a route gets its model. The name is `model` in a POST's body, or else in the query."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request
from fastapi.exceptions import RequestValidationError

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.http.request_log import record_of
from tandem.cluster.api.pool.model import PooledModel
from tandem.cluster.api.pool.pool import ModelPool


async def _named(request: Request) -> PooledModel:
    pool: ModelPool = request.app.state.pool
    name = (await request.json()).get("model") if request.method == "POST" else None
    name, record = request.query_params.get("model") if name is None else name, record_of(request.scope)
    record.model_name = name if isinstance(name, str) else None
    model = pool.find(name)
    record.model_name = model.name
    return model


async def _loaded(request: Request) -> AsyncIterator[Service]:
    model = await _named(request)
    service = await _acquire(request, model)
    record_of(request.scope).model = service.model
    try:
        yield service
    finally:
        request.app.state.pool.release(model)


async def _opened(request: Request) -> Service:
    model = await _named(request)
    if service := model.service:
        return service
    if request.method == "GET":  # Any web page can make a browser send a GET, and a load may unload another model.
        raise ApiError(400, "That model has never been loaded. POST /models/load loads it.", code="model_not_loaded")
    service = await _acquire(request, model)
    request.app.state.pool.release(model)
    return service


async def _acquire(request: Request, model: PooledModel) -> Service:
    """Hold the model. A client that leaves while it waits no longer counts as a reason to load it."""
    pool: ModelPool = request.app.state.pool
    if model.state == "loaded":
        return await pool.acquire(model)
    # FastAPI validates a body only after the dependencies have run, and a malformed request must unload no model.
    if errors := request.scope["route"].body_field.validate(await request.json(), loc=("body",))[1]:
        raise RequestValidationError(errors)

    async def expire_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        waiting.reschedule(0)

    try:
        async with asyncio.timeout(None) as waiting:
            watcher = asyncio.create_task(expire_on_disconnect())
            try:
                return await pool.acquire(model)
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ApiError(499, "The client left while the model was loading.", code="cancelled") from None


Named = Annotated[PooledModel, Depends(_named)]  # The model is not loaded for this.
Loaded = Annotated[Service, Depends(_loaded)]  # The model is loaded, and held until the response has been sent.
Opened = Annotated[Service, Depends(_opened)]  # The model is loaded only if it never was, so its engine may be absent.
