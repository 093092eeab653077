"""The order in which a group loads its actors, with fake actors."""

import asyncio
from types import SimpleNamespace

import pytest

from tandem.cluster.supervisor import actor_group
from tandem.cluster.supervisor.actor_group import ActorGroup, RouteFailed
from tandem.cluster.supervisor.actor_monitor import ActorDied, ActorFailed
from tandem.workers.distributed.collectives import CollectiveError
from tandem.workers.distributed.routes import GLOO


class FakeActor:
    def __init__(self):
        self.calls, self.may_load = [], asyncio.Event()

    async def load_step(self, method, *arguments):
        if method == "load":
            await self.may_load.wait()

    async def call(self, method, *arguments):
        self.calls.append(method)

    async def run(self):
        self.calls.append("run")


def test_a_restart_does_not_wait_for_a_slow_drafter_and_connects_it_later(monkeypatch):
    async def restart():
        group = object.__new__(ActorGroup)
        group._plan, group._is_local = SimpleNamespace(leader=0, lender=None), True
        group._check_files = lambda actor: asyncio.sleep(0)
        group.shards, group.draft = [FakeActor()], FakeActor()
        group.shards[0].may_load.set()
        await group.load(GLOO, needs_draft=False)
        running = asyncio.create_task(group.run_draft())
        await asyncio.sleep(0)
        assert group.draft.calls == []
        group.draft.may_load.set()
        await running
        assert group.draft.calls == ["connect", "run"]

    monkeypatch.setattr(actor_group, "_DRAFT_SECONDS", 0.01)
    asyncio.run(asyncio.wait_for(restart(), 60))


def test_a_file_that_changes_during_the_load_fails_the_start():
    async def check_files(actor):
        if actor.may_load.is_set():
            raise ValueError("the file has changed")
        actor.may_load.set()

    async def start():
        group = object.__new__(ActorGroup)
        group._plan, group._is_local, group._check_files = SimpleNamespace(leader=0), True, check_files
        group.shards, group.draft = [FakeActor()], None
        await group.load(GLOO, needs_draft=True)

    with pytest.raises(ValueError, match="has changed"):
        asyncio.run(asyncio.wait_for(start(), 60))


@pytest.mark.parametrize("step", ["join", "try_custom_all_reduce", "load"])
@pytest.mark.parametrize(
    ("failure", "blames_route"),
    [
        (ActorFailed("shard 1", "wrong", CollectiveError()), True),
        (ActorDied("shard 1", "its process ended"), True),
        (ActorFailed("shard 1", "the GPU is not visible", RuntimeError()), False),
        (ActorFailed("shard 1", "it was stopped"), False),
    ],
)
def test_only_a_failure_in_the_routes_test_is_blamed_on_the_route(step, failure, blames_route):
    class Failing(FakeActor):
        async def load_step(self, method, *arguments):
            if method == step:
                raise failure

    with pytest.raises(ActorFailed, match=str(failure)) as raised:
        load_two_shards(Failing)
    assert isinstance(raised.value, RouteFailed) == (blames_route and step != "load")
    assert not isinstance(raised.value, RouteFailed) or raised.value.in_custom_all_reduce == (step != "join")


def test_a_hang_in_the_routes_test_is_blamed_on_the_route(monkeypatch):
    class Hanging(FakeActor):
        async def load_step(self, method, *arguments):
            await self.may_load.wait()

    monkeypatch.setattr(actor_group, "_TEST_SECONDS", 0.01)
    with pytest.raises(RouteFailed, match="did not finish"):
        load_two_shards(Hanging)


def load_two_shards(second):
    async def start():
        group = object.__new__(ActorGroup)
        group._plan, group._is_local = SimpleNamespace(leader=0), True
        group._check_files = lambda actor: asyncio.sleep(0)
        group.shards, group.draft = [FakeActor(), second()], None
        await group.load(GLOO, needs_draft=True)

    asyncio.run(asyncio.wait_for(start(), 60))
