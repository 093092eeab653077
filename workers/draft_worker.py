"""The process that owns the drafter. It never joins the target's collectives, so it can fail alone."""

import gc
from collections import Counter

import torch

from tandem.placement.plan import Plan
from tandem.workers.checkpoint.opening import open_checkpoint
from tandem.workers.devices import bind, kernels_for, memory_in_use, tune_kernels
from tandem.workers.drafters.catalogue import planned_drafter
from tandem.workers.drafters.feed import Outlet
from tandem.workers.drafters.loading import load_drafter
from tandem.workers.drafters.remote import all_on_gpus, answer_questions
from tandem.workers.engine.startup import Progress, make_ready
from tandem.workers.lending import Loans, take_up
from tandem.workers.link import Link, Rendezvous
from tandem.workers.models.registry import describe
from tandem.workers.pulse import PULSE


class DraftWorker:
    def __init__(self, plan: Plan, threads: int) -> None:
        assert plan.draft
        self._plan, self._parts, self._threads = plan, plan.draft.parts, threads
        self._devices: list[torch.device] = []

    def load(self, loans: Loans, progress: Progress | None = None) -> None:
        plan, devices = self._plan, self._bind()
        blueprint = planned_drafter(plan, describe(open_checkpoint(plan.model)))
        assert blueprint
        by_device = {device: kernels_for(device, self._threads) for device in set(devices)}
        kernels = [by_device[device] for device in devices]
        self._drafter = load_drafter(plan, blueprint, kernels, take_up(loans), progress)
        for each in by_device.values():
            tune_kernels(each, plan.limits.prefill_chunk)
        make_ready([self._drafter], zip(devices, self._parts, strict=True))
        self._outlet, self._devices = Outlet(devices[0], kernels[0].activation_dtype), devices

    def connect(self, rendezvous: Rendezvous) -> None:
        self._link = Link.connect(rendezvous, "draft")

    def run(self) -> None:
        """Returns only by raising, as when the leader has stopped or has given up on this drafter."""
        PULSE.start(self._bind()[0])
        gc.freeze()
        answer_questions(self._drafter, self._link, self._outlet, all_on_gpus(self._plan))

    def memory(self) -> dict[str, int]:
        return dict(sum((Counter(memory_in_use(device)) for device in set(self._devices)), Counter()))

    def _bind(self) -> list[torch.device]:
        """Each part's device. The first is left current."""
        return [bind(self._plan.devices[part.device], self._threads) for part in reversed(self._parts)][::-1]
