"""A pool whose models load at once onto an imagined device, for tests of who loads and who leaves."""

import asyncio
import contextlib
import socket
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import uvicorn

from support.servers.api import Engine, Script, model_with
from tandem.cluster.api.generation.service import Service
from tandem.cluster.api.http.request_log import RequestLog
from tandem.cluster.api.http.routes import create_api
from tandem.cluster.api.pool.model import Loader, PooledModel
from tandem.cluster.api.pool.pool import ModelPool
from tandem.cluster.config import Config
from tandem.cluster.errors import NoRoom
from tandem.cluster.process.event_log import EventLog
from tandem.cluster.text.chat.template import load_template
from tandem.cluster.text.tokenizer.tokenizer import load_tokenizer
from tandem.placement.schema.options import PlanRefused
from tandem.workers.sources.opening import open_checkpoint


class Device:
    """It has room for this many units, and records each start and stop."""

    def __init__(self, room):
        self.room, self.held, self.events = room, {}, []


class FakeLoader(Loader):
    def __init__(self, name, size, device, service):
        self.name, self.size, self.device, self.service = name, size, device, service
        self.faults = {}  # A step of this name raises this error.
        self.may_start = asyncio.Event()
        self.may_start.set()

    async def _step(self, name):
        await asyncio.sleep(0)
        if name in self.faults:
            raise self.faults[name]

    async def open(self):
        await self._step("open")

    async def place(self):
        await self._step("place")
        if self.size > self.device.room:
            raise PlanRefused("it is too large")
        if self.size + sum(self.device.held.values()) > self.device.room:
            raise NoRoom(list(self.device.held))
        self.device.held[self.name] = self.size

    async def start(self):
        await self.may_start.wait()
        await self._step("start")
        self.device.events.append(f"+{self.name}")
        return self.service

    async def stop(self):
        await self._step("stop")
        self.faults.pop("health", None)
        if self.device.held.pop(self.name, None):
            self.device.events.append(f"-{self.name}")

    def check_health(self):
        if "health" in self.faults:
            raise self.faults["health"]


def pool_with(device, sizes, service_for, idle=None, **options):
    models = [
        PooledModel(name, FakeLoader(name, size, device, service_for(name)), sleep_idle_seconds=idle)
        for name, size in sizes.items()
    ]
    return ModelPool(models, **{"by_name": True} | options)


@contextlib.contextmanager
def serving_pool(plan, names, room=1, api_key=None, port=0, images=None, **settings):
    """Serve a pool over HTTP, with the request log. Each model's engine is a `Script`."""
    checkpoint = open_checkpoint(plan.model)
    model = replace(model_with(load_template(checkpoint, load_tokenizer(checkpoint))), images=images)
    scripts = {name: Script() for name in names}
    engines = {name: Engine(plan, script.front) for name, script in scripts.items()}
    pool = pool_with(
        Device(room), dict.fromkeys(names, 1), lambda name: Service(replace(model, name=name), engines[name])
    )
    config = Config.parse({"model": "any", **settings})
    config.check_log_files()
    RequestLog(config, EventLog()).attach(app := create_api(pool, api_key=api_key))
    listener = socket.create_server(("127.0.0.1", port))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=0.1))

    async def serve():
        pool.start()
        await server.serve([listener])

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    try:
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            transport = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", http_client=transport)
            log_file = config.log_file and Path(config.log_file)
            yield SimpleNamespace(
                pool=pool, scripts=scripts, url=url, port=port, http=http, client=client, log_file=log_file
            )
    finally:
        server.should_exit = True
        thread.join()
        for name, script in scripts.items():
            engines[name].client.close()
            script.link.close()
