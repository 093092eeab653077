"""An engine whose processes run on this machine without Ray or HTTP, for tests and benchmarks."""

import itertools
import multiprocessing
import os
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from threading import Thread
from typing import Any

import msgspec

from tandem.placement.schema.plan import Plan
from tandem.workers.actors.draft_worker import DraftWorker
from tandem.workers.actors.shard import Shard
from tandem.workers.distributed.channel import Channel
from tandem.workers.distributed.routes import routes_for
from tandem.workers.protocol.messages import EngineOutputs, Request, RequestOutput

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])  # This imports torch once for all processes.


class _Worker:
    """Runs a Shard or a DraftWorker in a child process, and calls its methods by name."""

    def __init__(self, kind: type, *arguments: Any) -> None:
        self.pipe, child_pipe = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(
            target=_serve_calls, args=(child_pipe, dict(os.environ), kind, arguments), daemon=True
        )
        self.process.start()
        child_pipe.close()

    def call(self, method: str, *arguments: Any) -> Any:
        self.pipe.send((method, arguments))
        return self.pipe.recv()


def _serve_calls(pipe: Connection, environment: dict[str, str], kind: type, arguments: tuple) -> None:
    os.environ.clear()  # The inherited environment is the fork server's, which may be out of date.
    os.environ.update(environment)
    worker = kind(*arguments)
    while True:
        method, arguments = pipe.recv()
        if method == "run":
            Thread(target=_run_until_failure, args=(worker,), daemon=True).start()
            pipe.send(None)
        else:
            pipe.send(getattr(worker, method)(*arguments))


def _run_until_failure(worker: Shard | DraftWorker) -> None:
    """Run the worker and then exit, because its peers would otherwise wait on its open channels for ever."""
    try:
        worker.run()
    except (EOFError, ConnectionError):
        pass  # Another process ended first.
    except Exception:
        traceback.print_exc()
    os._exit(1)


class StandaloneEngine:
    """Starts all of a plan's processes, and acts as their front end."""

    def __init__(self, plan: Plan, threads: int = 1, host: str = "127.0.0.1") -> None:
        self.plan, self._threads = plan, threads
        self.shards = [_Worker(Shard, plan, rank, threads) for rank in range(len(plan.shards))]
        self.draft: _Worker | None = None
        self._channel: Channel | None = None
        self._ids = itertools.count()
        try:
            self.rendezvous = self.shards[plan.leader].call("listen", host)
            self._load_shards()
            if plan.draft and not plan.draft.inline:
                self.start_drafter()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "StandaloneEngine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def channel(self) -> Channel:
        """The front end's channel. It is opened on first use, because the leader serves one front end at a time."""
        self._channel = self._channel or Channel.connect(self.rendezvous, "front")
        return self._channel

    def start_drafter(self) -> None:
        self.draft = _Worker(DraftWorker, self.plan, self._threads)
        self.draft.call("load", {} if self.plan.lender is None else self.shards[self.plan.lender].call("lend"))
        self.draft.call("connect", self.rendezvous)
        self.draft.call("run")

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, RequestOutput]]:
        """Submit the requests, and yield each output with its request's index. The requests' own ids are ignored."""
        open_requests = {next(self._ids): index for index in range(len(requests))}
        for request_id, index in open_requests.items():
            self.channel.send(msgspec.structs.replace(requests[index], id=request_id))
        while open_requests:
            for output in self.channel.receive(EngineOutputs).outputs:
                if output.id in open_requests:
                    yield (open_requests.pop(output.id) if output.finish else open_requests[output.id]), output

    def close(self) -> None:
        for worker in filter(None, [*self.shards, self.draft]):
            worker.process.kill()
            worker.process.join()

    def _load_shards(self) -> None:
        route = routes_for(self.plan, peer_access=True)[0]
        self._call_shards("join", self.rendezvous, route)
        self._call_shards("try_custom_all_reduce", route)
        self._call_shards("load")
        self._call_shards("run")

    def _call_shards(self, method: str, *arguments: Any) -> None:
        pending: list = [shard.pipe for shard in self.shards]
        for pipe in pending:
            pipe.send((method, arguments))
        while pending:  # Reading in order of completion shows a failure at once, although the others still wait.
            pending.pop(pending.index(wait(pending)[0])).recv()
