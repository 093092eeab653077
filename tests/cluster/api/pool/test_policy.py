"""Who loads, who drains and who waits, without Ray."""

import asyncio
import functools
import random
from types import SimpleNamespace

import pytest

from support.servers.pool import Device, pool_with
from tandem.cluster.api.errors import ApiError
from tandem.cluster.api.pool import pool as pool_module


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        asyncio.run(asyncio.wait_for(test(*arguments, **named), 60))

    return run


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(pool_module, "CHECK_SECONDS", 0.001)


def started(room, sizes, **options):
    device = Device(room)
    pool = pool_with(device, sizes, lambda name: SimpleNamespace(draining=False, ready=True), **options)
    pool.start()
    return pool, device, *pool.models.values()


async def settle(turns=50):
    for _ in range(turns):
        await asyncio.sleep(0)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@in_a_loop
async def test_models_that_fit_stay_and_the_least_recently_used_leaves():
    pool, device, a, b, c, large = started(2, dict(a=1, b=1, c=1, large=2))
    for model in (a, b, a, b, a):
        await pool.load(model)
    assert device.events == ["+a", "+b"]
    for model in (c, large):
        await pool.load(model)
    assert device.events[2:] == ["-b", "+c", "-a", "-c", "+large"]


@in_a_loop
async def test_models_max_counts_too_and_an_idle_model_leaves_before_a_busy_one():
    pool, device, a, b, c = started(9, dict(a=1, b=1, c=1), max_loaded=2)
    await pool.acquire(a)
    await pool.load(b)
    await pool.load(c)
    assert device.events == ["+a", "+b", "-b", "+c"]


@in_a_loop
async def test_a_model_finishes_its_requests_before_it_leaves_and_later_ones_wait_their_turn():
    pool, device, a, b = started(1, dict(a=1, b=1))
    await pool.acquire(a)
    for_b = asyncio.create_task(pool.acquire(b))
    await settle()
    for_a = asyncio.create_task(pool.acquire(a))
    await settle()
    assert (a.state, b.state, device.events, for_a.done()) == ("unloading", "loading", ["+a"], False)
    pool.release(a)
    await for_b
    await settle()
    assert (device.events, for_a.done()) == (["+a", "-a", "+b"], False)
    pool.release(b)
    await for_a
    assert device.events[3:] == ["-b", "+a"]


@in_a_loop
async def test_a_model_stays_if_the_client_that_wanted_its_room_leaves():
    pool, device, a, b = started(1, dict(a=1, b=1))
    await pool.acquire(a)
    for_b = asyncio.create_task(pool.acquire(b))
    await settle()
    for_a = asyncio.create_task(pool.acquire(a))
    await settle()
    for_b.cancel()
    await for_a
    assert (a.state, a.users, b.state, b.error, device.events) == ("loaded", 2, "unloaded", None, ["+a"])


@pytest.mark.parametrize("seed", range(20))
@in_a_loop
async def test_no_request_is_lost_or_starved_among_random_clients(seed):
    """A request waits for at most one load of each other model, and runs only on a loaded model."""
    rng = random.Random(seed)
    pool, device, *models = started(rng.choice([2, 3]), dict(a=1, b=2, c=1, d=2), max_loaded=rng.choice([0, 1, 2]))

    def loads():
        return sum(event[0] == "+" for event in device.events)

    async def request(model):
        before = loads()
        await pool.acquire(model)
        try:
            assert loads() - before <= len(models) + 1
            await settle(rng.randrange(20))
            assert model.name in device.held
        finally:
            pool.release(model)

    async def client():
        for _ in range(20):
            task = asyncio.create_task(request(rng.choice(models)))
            if rng.random() < 0.2:
                await settle(rng.randrange(30))
                task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or task.result() is None

    async def operator():
        for _ in range(10):
            await settle(rng.randrange(100))
            await pool.unload(rng.choice(models))

    await asyncio.gather(operator(), *(client() for _ in range(6)))
    await settle(200)
    assert loads() > 10
    assert [(each.users, each.waiters, each.loading, each.error) for each in models] == [(0, [], None, None)] * 4
    assert {each.name for each in models if each.state != "unloaded"} == device.held.keys()


@pytest.mark.parametrize(("step", "events"), [("open", ["+a"]), ("start", ["+a", "-a", "-b"])])
@in_a_loop
async def test_a_failed_load_fails_only_its_own_requests_and_is_tried_again(step, events):
    pool, device, a, b, large = started(1, dict(a=1, b=1, large=2))
    await pool.load(a)
    b.loader.faults[step] = ValueError("the file is cut")
    failures = await asyncio.gather(pool.load(large), pool.load(b), pool.load(b), return_exceptions=True)
    assert [each.status for each in failures] == [503, 500, 500]
    assert str(failures[1]) == "b could not be loaded: the file is cut"
    assert (device.events, b.state, b.loads["failed"]) == (events, "unloaded", 1)
    await pool.load(a)
    b.loader.faults.clear()
    await pool.load(b)
    assert (b.state, b.error) == ("loaded", None)


@in_a_loop
async def test_a_model_sleeps_only_when_idle_and_wakes_even_without_autoload():
    pool, device, a = started(1, dict(a=1), idle=0.005, autoload=False)
    with pytest.raises(ApiError, match="not loaded"):
        await pool.acquire(a)
    await pool.acquire(a, explicit=True)
    await asyncio.sleep(0.05)
    assert a.state == "loaded"
    pool.release(a)
    await until(lambda: a.state == "sleeping")
    assert (a.available, device.held) == (True, {})
    await pool.acquire(a)
    assert device.events == ["+a", "-a", "+a"]


@in_a_loop
async def test_a_model_whose_engine_has_given_up_is_unloaded_and_loads_again():
    pool, device, a, b = started(2, dict(a=1, b=1))
    await asyncio.gather(pool.load(a), pool.load(b))
    a.loader.faults["health"] = RuntimeError()
    await pool.load(a)
    b.loader.faults["health"] = RuntimeError()
    await until(lambda: b.state == "unloaded")
    assert device.events == ["+a", "+b", "-a", "+a", "-b"]


@in_a_loop
async def test_the_queue_for_a_load_is_bounded_and_ends_when_the_server_stops():
    pool, device, a = started(1, dict(a=1), max_queue=1)
    a.loader.may_start.clear()
    requests = [asyncio.create_task(pool.acquire(a)) for _ in range(3)]
    await settle()
    await pool.close()
    failures = await asyncio.gather(*requests, pool.acquire(a), return_exceptions=True)
    assert ([each.status for each in failures], device.held) == ([503, 503, 429, 503], {})
