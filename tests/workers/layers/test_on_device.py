"""A drafter's layer on a second GPU, with tensors that only pretend to be on GPUs."""

from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from tandem.workers.layers import on_device
from tandem.workers.layers.base import LoadedSublayer

HOST, FIRST, SECOND = map(torch.device, ("cpu", "cuda:0", "cuda:1"))


class Pretending(torch.Tensor):
    device = HOST


@dataclass
class Positions:
    values: torch.Tensor


@pytest.mark.parametrize("broken", [None, (FIRST, SECOND), (SECOND, FIRST)])
def test_copies_go_through_the_host_only_where_direct_ones_lose_their_data(monkeypatch, broken):
    copies = []

    def to(tensor, device):
        copies.append((tensor.device, device))
        copy = (tensor * (copies[-1] != broken)).as_subclass(Pretending)
        copy.device = device
        return copy

    def on(device, *values):
        return torch.tensor(values).to(device)

    def load(loader, kv_cache):
        return LoadedSublayer(norm=on(SECOND, 5), modules=(lambda x, batch: on(SECOND, (x + batch.values).item()),))

    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(on_device, "device_guard", lambda device: nullcontext())
    monkeypatch.setattr(on_device, "copies_work", on_device.copies_work.__wrapped__)
    first, second = (SimpleNamespace(kernels=SimpleNamespace(device=device)) for device in (FIRST, SECOND))
    loaded = on_device.OnDevice(SimpleNamespace(load=load), second, None).load(first, None)
    copies.clear()
    output = loaded.modules[0](on(FIRST, 1), Positions(on(FIRST, 2)))
    assert (loaded.norm.item(), output.item(), output.device) == (5, 3, FIRST)
    assert ((FIRST, SECOND) in copies) == (broken is None)
