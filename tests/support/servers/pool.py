"""A pool whose models load at once onto an imagined device, for tests of who loads and who leaves."""

import asyncio

from tandem.cluster.api.pool.model import Loader, PooledModel
from tandem.cluster.api.pool.pool import ModelPool
from tandem.cluster.errors import NoRoom
from tandem.placement.schema.options import PlanRefused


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
