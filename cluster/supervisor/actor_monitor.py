"""One actor, and what we know of it."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, Literal

import psutil
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from tandem.cluster.process.event_log import Journal
from tandem.cluster.process.process_tree import is_alive
from tandem.workers.actors.ray_actors import ActorStatus
from tandem.workers.device.heartbeat import Liveness
from tandem.workers.distributed.collectives import CollectiveError

_NEWS_SECONDS = 0.2
_ANSWER_SECONDS = 1
_DEATH_SECONDS = 30
_LEAVING_SECONDS = 0.5  # for a stopped actor to take its leave of Ray


class ActorFailed(RuntimeError):
    """The message names the actor and the cause. `raised` is what its own code raised, if that is how it failed."""

    def __init__(self, actor: str, cause: str, raised: BaseException | None = None) -> None:
        super().__init__(f"{actor}: {cause}")
        self.raised = raised

    @classmethod
    def of(cls, actor: str, error: RayError) -> "ActorFailed":
        if isinstance(error, RayActorError) and not error.actor_init_failed:
            return cls(actor, "its process ended")
        raised = error.cause if isinstance(error, RayTaskError) else error
        return cls(
            actor, "its link was closed" if isinstance(raised, EOFError) else str(raised) or repr(raised), raised
        )

    @property
    def blames_transport(self) -> bool:
        return isinstance(self.raised, CollectiveError)


class Member:
    def __init__(
        self, role: Literal["shard", "draft"], name: str, device: str, planned_bytes: int, handle: Any, journal: Journal
    ) -> None:
        self.name = name
        self.state = "loading"
        self.loaded: float | None = None  # from 0 to 1, while it is in `load`
        self.process: psutil.Process | None = None  # once it has started, if it is on this node
        self._facts: dict[str, Any] = {
            "role": role,
            "name": name,
            "device": device,
            "pid": None,
            "planned_bytes": planned_bytes,
        }
        self._handle = handle
        self._verdict: asyncio.Future[ActorFailed] = asyncio.get_running_loop().create_future()
        self._probing: asyncio.Future[Liveness] | None = None
        self._listening = asyncio.create_task(self._pass_on_news(journal))

    async def call(self, method: str, *arguments: object) -> Any:
        return await self.unless_it_fails(getattr(self._handle, method).remote(*arguments))

    async def load(self, *arguments: object) -> None:
        self.loaded = 0.0
        try:
            await self.call("load", *arguments)
        finally:
            self.loaded = None

    async def unless_it_fails(self, awaited: Awaitable[Any]) -> Any:
        """For what only this actor can bring to an end."""
        answer = _future(awaited)
        await asyncio.wait([answer, self._verdict], return_when=asyncio.FIRST_COMPLETED)
        if self._verdict.done():
            raise self._verdict.result()
        try:
            return answer.result()
        except RayError as error:
            raise ActorFailed.of(self.name, error) from error

    async def run(self) -> ActorFailed:
        """Wait for its end, which is always a failure."""
        self.state = "running"
        try:
            await self.call("run")
        except ActorFailed as failure:
            return failure
        finally:
            self.state = "dead"
        raise AssertionError("an actor's loop ends only by raising")

    def probe(self) -> Liveness | None:
        """The answer to the last probe, if it has come."""
        last = self._probing
        if last and not last.done():
            return None
        if last and isinstance(error := last.exception(), RayError):
            self.condemn(ActorFailed.of(self.name, error))
            return None
        self._probing = _future(self._handle.liveness.remote())
        return last.result() if last else None

    def condemn(self, failure: ActorFailed) -> None:
        """Every call raises this from now on, those that wait included."""
        if not self._verdict.done():
            self._verdict.set_result(failure)

    async def status(self) -> dict[str, Any]:
        memory, state = {}, self.state
        if state == "running":
            try:
                memory = await asyncio.wait_for(self.call("memory"), _ANSWER_SECONDS)
            except TimeoutError:
                state = "unresponsive"
            except ActorFailed:
                state = "dead"
        return self._facts | {"state": state} | memory

    async def kill(self) -> None:
        """Returns when it has gone, so that its successor finds the memory free."""
        self.state = "dead"
        self.condemn(ActorFailed(self.name, "it was stopped"))
        deadline = time.monotonic() + _DEATH_SECONDS
        # Ray hears of it first, or it reports an accident. But it would ask a frozen one to leave, and wait.
        await asyncio.wait([_future(asyncio.to_thread(ray.kill, self._handle))], timeout=_ANSWER_SECONDS)
        await asyncio.wait([self._listening], timeout=_ANSWER_SECONDS / 4 if self.process else _DEATH_SECONDS)
        self._listening.cancel()
        if self.process:
            with suppress(psutil.Error):
                if self.process.status() != psutil.STATUS_STOPPED:
                    await _gone(self.process, time.monotonic() + _LEAVING_SECONDS)
                self.process.kill()
                await _gone(self.process, deadline)

    async def _pass_on_news(self, journal: Journal) -> None:
        with suppress(RayError):
            while True:
                news: ActorStatus = await self._handle.next_status.remote()
                if self._facts["pid"] is None:
                    self._facts["pid"], self.process = news.pid, _local_process(news)
                for warning in news.warnings:
                    journal.warn(f"{self.name}: {warning}")
                if self.loaded is not None:
                    self.loaded = news.loaded
                if self.state == "loading":
                    journal.progress(self.name, news.loaded)
                await asyncio.sleep(_NEWS_SECONDS)


def _future(awaited: Awaitable[Any]) -> asyncio.Future[Any]:
    future = asyncio.ensure_future(awaited)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())  # Nobody may be left to read it.
    return future


def _local_process(news: ActorStatus) -> psutil.Process | None:
    with suppress(psutil.Error):
        if news.node == ray.get_runtime_context().get_node_id():
            process = psutil.Process(news.pid)
            return process if abs(process.create_time() - news.start_time) < 2 else None
    return None


async def _gone(process: psutil.Process, deadline: float) -> None:
    while is_alive(process) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
