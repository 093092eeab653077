"""The settings after a node has left. `tests/e2e/deployment/test_machines.py` loses a real node."""

import pytest

from tandem.cluster.config import Config
from tandem.cluster.supervisor.placement import relax_settings, without_devices
from tandem.placement.schema.devices import GIB, DeviceBudget
from tandem.placement.schema.options import PlanRefused

NAMED = {"model": "m", "model_draft": "d", "device": "cuda:0@b,cuda:0,cuda:1", "tensor_split": "3,2,1"}


def test_a_lost_device_is_removed_from_the_tensor_split_and_the_memory_limits():
    config = Config.parse(NAMED | {"device_draft": "cuda:0@c", "device_memory": "1g,2g,3g,4g"})
    rest = without_devices(config, ["cuda:0@b"])
    assert (rest.device, rest.tensor_split, rest.device_draft) == (("cuda:0", "cuda:1"), (2, 1), "cuda:0@c")
    assert rest.device_memory == (2 * GIB, 3 * GIB, 4 * GIB)
    rest = without_devices(config, ["cuda:0@c"])
    assert (rest.device, rest.device_draft, rest.device_memory) == (config.device, None, (GIB, 2 * GIB, 3 * GIB))
    assert without_devices(Config.parse(NAMED | {"device_memory": "5g"}), ["cuda:0@b"]).device_memory == (5 * GIB,)


def test_losing_every_named_device_is_refused():
    with pytest.raises(PlanRefused, match="cuda:0@b have left the cluster"):
        without_devices(Config.parse({"model": "m", "device": "cuda:0@b"}), ["cuda:0@b"])


def test_only_settings_that_need_more_devices_are_dropped():
    config = Config.parse(
        {"model": "m", "tensor_split": "3,2,1", "device_memory": "3g,2g,4g", "pipeline_parallel_size": 3}
    )
    budgets = [DeviceBudget(f"cuda:{at}", GIB) for at in range(3)]
    assert relax_settings(config, budgets) == config
    rest = relax_settings(config, budgets[:2])
    assert (rest.tensor_split, rest.device_memory) == (None, (2 * GIB,))
    assert (rest.pipeline_parallel_size, rest.tier_width) == (None, 1)
