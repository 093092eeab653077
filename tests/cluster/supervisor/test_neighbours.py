"""Planning a model beside others, on described GPUs."""

from dataclasses import replace

import pytest

from support.models.tiny import tiny_model
from tandem.cluster.config import Config
from tandem.cluster.errors import NoRoom
from tandem.cluster.planning.gpu_specs import budgets_without_ray, parse_gpus
from tandem.cluster.planning.models import Models
from tandem.cluster.supervisor.neighbours import Neighbours
from tandem.placement.schema.options import PlanRefused


class Machine:
    """Its survey misses what the loaded models plan. The tiny model takes little more than a process, 832 MiB."""

    def __init__(self, gpus, **server):
        self.gpus, self.server = parse_gpus(gpus), server
        self.neighbours = Neighbours.of_server(Config.parse({"models_dir": "any", **server}))

    def load(self, name, restarting=(), **settings):
        settings |= {key: value for key, value in self.server.items() if key != "models_max"}
        config = Config.parse({"model": tiny_model("qwen3", 2).gguf, "ubatch_size": 32, **settings})
        held = [
            each for other, plan in self.neighbours.plans.items() if other not in restarting for each in plan.devices
        ]
        budgets = [
            replace(each, usable_bytes=each.usable_bytes - sum(d.total_bytes for d in held if d.name == each.name))
            for each in budgets_without_ray(config, self.gpus)
        ]
        self.neighbours.plans[name] = plan = self.neighbours.plan(config, budgets, Models(config))
        return plan

    def blockers(self, name, **settings):
        with pytest.raises(NoRoom) as refusal:
            self.load(name, **settings)
        return refusal.value.models


def test_a_model_takes_one_full_context_unless_it_will_always_be_alone():
    shared, alone = Machine("8GiB").load("a"), Machine("8GiB", models_max=1).load("a")
    assert shared.ctx_size == shared.max_model_len == alone.max_model_len == alone.ctx_size // 4


def test_only_the_models_on_the_wanted_gpu_are_in_the_way():
    machine = Machine("2x3GiB")
    for name, device in dict(a="cuda:0", b="cuda:1", c="cuda:1").items():
        machine.load(name, device=device)
    assert machine.blockers("d", device="cuda:1") == ["b", "c"]
    assert machine.load("d").tiers[0].devices == ("cuda:0",)


def test_a_model_is_not_squeezed_into_a_shorter_context():
    machine = Machine("8GiB", device_memory="4GiB")
    first = machine.load("a", ctx_size=4096)
    machine = Machine("8GiB", device_memory=f"{first.devices[0].total_bytes * 2 - 65536}B")
    machine.load("a", ctx_size=4096)
    assert machine.blockers("b", ctx_size=4096) == ["a"]
    assert machine.load("b", ctx_size=256).ctx_size == 256


def test_a_models_own_limit_does_not_count_the_others():
    machine = Machine("8GiB")
    assert [len(machine.load(name, device_memory="1GiB").shards) for name in "abc"] == [1, 1, 1]


def test_a_model_that_is_restarting_keeps_its_room():
    machine = Machine("2GiB")
    machine.load("a")
    assert machine.blockers("b", restarting=["a"]) == ["a"]


def test_a_model_that_would_not_fit_alone_has_no_blockers():
    machine = Machine("2GiB")
    machine.load("a")
    with pytest.raises(PlanRefused):
        machine.load("b", ctx_size="500m")
