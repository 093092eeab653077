"""Loads the model that a request names, and unloads others to make room or when they are idle.

Loads and unloads happen one at a time, in the order in which they were asked for. A model that must leave takes no new
request and finishes those that it has. A load admits every request that waited for it before the next load may begin.
So no request is lost, and none starves.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.pool.model import Loader, PooledModel, State
from tandem.cluster.errors import NoRoom
from tandem.cluster.process.event_log import EventLog
from tandem.placement.schema.options import PlanRefused

CHECK_SECONDS = 0.25  # The pool looks for idle and failed models this often.

_NAMED_IN_ERRORS = 20

_Result = TypeVar("_Result")

logger = logging.getLogger("ray.serve")


class _Unwanted(Exception):
    """Every request that waited for a load has left."""


class ModelPool:
    """The models of one replica. All calls must come from one event loop.

    If `by_name` is false there is one model, and it answers to any name. `max_loaded` is 0 for no limit.
    """

    def __init__(
        self,
        models: Iterable[PooledModel],
        *,
        by_name: bool,
        max_loaded: int = 0,
        max_queue: int = 1024,
        autoload: bool = True,
        events: EventLog | None = None,
    ) -> None:
        self.models = {model.name: model for model in models}
        self.by_name, self.closed, self.started_at = by_name, False, time.time()
        self._max_loaded, self._max_queue, self._autoload = max_loaded, max_queue, autoload
        self._events = events or EventLog()
        self._turn = asyncio.Lock()  # asyncio grants a lock in the order of asking.
        self._changed = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None

    @classmethod
    def of(cls, service: Service) -> "ModelPool":
        """Return a pool of one model, whose engine something else has started."""
        return cls([PooledModel(service.model.name, Loader(), state="loaded", service=service)], by_name=False)

    def start(self) -> None:
        """Begin to unload idle models. The time that a model took to load does not count as idle."""
        for model in self.models.values():
            model.last_used = time.monotonic() if model.state == "loaded" else model.last_used
        self._watching = asyncio.create_task(self._watch())

    def find(self, name: object) -> PooledModel:
        """Return the model of this name. The name is only ever compared with those that the server was given."""
        if not self.by_name:
            return next(iter(self.models.values()))
        if not isinstance(name, str) or not name:
            raise ApiError(400, f"`model` must name one of {self._names()}.", param="model", code="invalid_value")
        if name in self.models:
            return self.models[name]
        for spell in (str, lambda text: text.casefold().removesuffix(".gguf")):
            wanted = spell(name)
            for model in self.models.values():
                if wanted in map(spell, (model.name, *model.aliases)):
                    return model
        message = f"There is no model of that name. This server has {self._names()}."
        raise ApiError(404, message, param="model", code="model_not_found")

    @property
    def latest(self) -> PooledModel:
        """The loaded model that was used last, or else any that was used last."""
        return max(self.models.values(), key=lambda model: (model.state == "loaded", model.last_used))

    async def acquire(self, model: PooledModel, *, explicit: bool = False) -> Service:
        """Wait until the model is loaded, and hold it until `release`. `explicit` loads it even without autoload."""
        if model.state == "loaded" and not (self.by_name and model.has_failed):
            model.users += 1
        elif model.state in ("unloaded", "unloading") and not (self._autoload or explicit):
            message = "That model is not loaded, and the server has --no-models-autoload. POST /models/load loads it."
            raise ApiError(400, message, param="model", code="model_not_loaded")
        else:
            await self._wait_for_load(model)
        assert model.service
        model.last_used = time.monotonic()
        return model.service

    def release(self, model: PooledModel) -> None:
        model.users -= 1
        model.last_used = time.monotonic()
        self._changed.set()

    async def load(self, model: PooledModel) -> None:
        await self.acquire(model, explicit=True)
        self.release(model)

    async def unload(self, model: PooledModel) -> None:
        """Unload the model after its requests have finished."""
        if not self._watching:
            raise ApiError(503, "The server is starting. Try again shortly.", code="engine_unavailable")
        async with self._turn:
            if model.state == "loaded":
                await self._unload(model, "unloaded", "as asked")
            elif model.state == "sleeping":
                model.state = "unloaded"

    async def close(self, drain: bool = True) -> None:
        """Refuse new requests and those that wait for a load, and stop every model."""
        self.closed = True
        tasks = [task for task in (self._watching, *(model.loading for model in self.models.values())) if task]
        for task in tasks:
            task.cancel()
        for model in self.models.values():
            self._answer(model, _shutting_down())
            if model.service:
                model.service.draining = True
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(model.loader.drain() for model in self.models.values() if drain))
        await asyncio.gather(*(model.loader.stop() for model in self.models.values()))

    async def _wait_for_load(self, model: PooledModel) -> None:
        if self.closed:
            raise _shutting_down()
        if len(model.waiters) > self._max_queue:
            message = f"The server is busy: {len(model.waiters)} requests wait for this model to load (--max-queue)."
            raise ApiError(429, message, code="queue_full")
        model.waiters.append(waiter := asyncio.get_running_loop().create_future())
        model.loading = model.loading or asyncio.create_task(self._load_for_waiters(model))
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter in model.waiters:
                model.waiters.remove(waiter)
                self._changed.set()
            elif not waiter.cancelled() and not waiter.exception():  # It was admitted as its client left.
                self.release(model)
            raise

    def _answer(self, model: PooledModel, error: ApiError | None = None) -> None:
        """Admit the model's waiting requests, or fail them."""
        waiters, model.waiters = [each for each in model.waiters if not each.done()], []
        for waiter in waiters:
            if error:
                waiter.set_exception(error)
            else:
                model.users += 1
                waiter.set_result(None)

    async def _load_for_waiters(self, model: PooledModel) -> None:
        try:
            if model.state in ("unloaded", "sleeping"):  # A download or a bad file must not hold up other loads.
                async with self._shown_as_loading(model):
                    await _open(model)
                    async with self._turn:
                        await self._load(model)
                        return self._answer(model)
            async with self._turn:
                if model.state == "loaded" and model.has_failed:
                    await self._unload(model, "unloaded", "since its engine has failed")
                if model.state != "loaded":  # Otherwise the load that it was leaving for was given up.
                    async with self._shown_as_loading(model):
                        await _open(model)
                        await self._load(model)
                self._answer(model)
        except _Unwanted:
            pass
        except Exception as error:
            self._fail(model, error)
        finally:
            model.loading = None

    @asynccontextmanager
    async def _shown_as_loading(self, model: PooledModel) -> AsyncIterator[None]:
        before, model.state = model.state, "loading"
        try:
            yield
        except BaseException:
            model.state = before
            raise

    async def _load(self, model: PooledModel) -> None:
        """Make room for the model and start it. The caller holds the turn."""
        while True:
            if not model.waiters:
                raise _Unwanted
            blockers = [name for name, each in self.models.items() if each.state == "loaded"]
            if not 0 < self._max_loaded <= len(blockers):
                try:
                    await _timed(model, "plan", model.loader.place())
                    break
                except NoRoom as refusal:
                    blockers = list(refusal.models)
            await _timed(model, "unload", self._make_room(model, blockers))
        try:
            model.service = await _timed(model, "start", model.loader.start())
        except Exception:
            await model.loader.stop()
            raise
        model.state, model.error, model.last_used = "loaded", None, time.monotonic()
        model.loads["ok"] += 1
        self._events.note(f"Loaded {model.name} in {sum(model.load_seconds.values()):.1f} s.")

    async def _make_room(self, model: PooledModel, blockers: Collection[str]) -> None:
        """Unload the least recently used of the blockers. One that is serving a request is in use now."""
        leaving = min((self.models[name] for name in blockers), key=lambda each: (each.users > 0, each.last_used))
        await self._unload(leaving, "unloaded", f"to make room for {model.name}", lambda: bool(model.waiters))

    async def _unload(
        self, model: PooledModel, state: State, why: str, is_needed: Callable[[], bool] = lambda: True
    ) -> None:
        """Drain the model and stop it, unless the need passes while it drains. The caller holds the turn."""
        model.state = "unloading"
        while model.users and is_needed():
            self._changed.clear()
            await self._changed.wait()
        if not is_needed():
            model.state = "loaded"
            return
        try:
            await model.loader.stop()
        finally:
            model.state = state
        self._events.note(f"Unloaded {model.name} {why}.")

    def _fail(self, model: PooledModel, error: Exception) -> None:
        if not isinstance(error, ValueError | RuntimeError):
            logger.error("A load failed in an unexpected way.", exc_info=error)
        model.error = str(error) or repr(error)
        model.loads["failed"] += 1
        message = f"{model.name} could not be loaded: {model.error}"
        self._events.warn(message)
        status = 503 if isinstance(error, PlanRefused) else 500  # Another program may give its memory back.
        self._answer(model, ApiError(status, message, param="model", code="model_load_failed"))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            for model in filter(self._should_leave, list(self.models.values())):
                async with self._turn:
                    try:
                        await self._leave_if_due(model)
                    except Exception:
                        logger.exception("An unload failed.")

    async def _leave_if_due(self, model: PooledModel) -> None:
        if not self._should_leave(model):
            return
        if model.has_failed:
            model.error = "its engine has failed; the server's log has the cause"
            await self._unload(model, "unloaded", "since its engine has failed")
        else:
            await self._unload(model, "sleeping", f"after {model.sleep_idle_seconds:g} s without a request")

    def _should_leave(self, model: PooledModel) -> bool:
        """With a single model, a failed engine is Serve's to handle: it replaces the replica."""
        if model.state != "loaded" or model.has_failed:
            return model.state == "loaded" and self.by_name
        limit = model.sleep_idle_seconds
        return limit is not None and not model.users and time.monotonic() - model.last_used >= limit

    def _names(self) -> str:
        names = [f"`{name}`" for name in self.models]
        return ", ".join(names[:_NAMED_IN_ERRORS]) + " and more (see /v1/models)" * (len(names) > _NAMED_IN_ERRORS)


async def _open(model: PooledModel) -> None:
    model.load_seconds = dict.fromkeys(("open", "unload", "plan", "start"), 0.0)
    await _timed(model, "open", model.loader.open())


async def _timed(model: PooledModel, part: str, work: Awaitable[_Result]) -> _Result:
    began = time.monotonic()
    try:
        return await work
    finally:
        model.load_seconds[part] += time.monotonic() - began


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="engine_unavailable")
