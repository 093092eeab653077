"""The process that owns the drafter. It never joins the target's collectives, so it can fail alone."""

import gc
from collections import Counter

import torch

from tandem.placement.schema.plan import Plan
from tandem.workers.device.devices import bind_device, kernels_for, memory_in_use, tune_kernels
from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.distributed.channel import Channel, Rendezvous
from tandem.workers.draft_models.loading import load_drafter
from tandem.workers.draft_models.registry import planned_drafter
from tandem.workers.models.registry import describe
from tandem.workers.runner.startup import Progress, make_ready
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.speculative.hidden_states import HiddenStateReceiver
from tandem.workers.speculative.remote import all_on_gpus, answer_questions
from tandem.workers.weights.lending import WeightHandles, open_handles


class DraftWorker:
    def __init__(self, plan: Plan, threads: int) -> None:
        assert plan.draft
        self._plan, self._parts, self._threads = plan, plan.draft.parts, threads
        self._devices: list[torch.device] = []

    def load(self, loans: WeightHandles, progress: Progress | None = None) -> None:
        plan, devices = self._plan, self._bind()
        blueprint = planned_drafter(plan, describe(open_checkpoint(plan.model)))
        assert blueprint
        by_device = {device: kernels_for(device, self._threads) for device in set(devices)}
        kernels = [by_device[device] for device in devices]
        self._drafter = load_drafter(plan, blueprint, kernels, open_handles(loans), progress)
        for each in by_device.values():
            tune_kernels(each, plan.engine_config.prefill_chunk)
        make_ready([self._drafter], zip(devices, self._parts, strict=True))
        self._outlet, self._devices = HiddenStateReceiver(devices[0], kernels[0].activation_dtype), devices

    def connect(self, rendezvous: Rendezvous) -> None:
        self._link = Channel.connect(rendezvous, "draft")

    def run(self) -> None:
        """Returns only by raising, as when the leader has stopped or has given up on this drafter."""
        HEARTBEAT.start(self._bind()[0])
        gc.freeze()
        answer_questions(self._drafter, self._link, self._outlet, all_on_gpus(self._plan))

    def memory(self) -> dict[str, int]:
        return dict(sum((Counter(memory_in_use(device)) for device in set(self._devices)), Counter()))

    def _bind(self) -> list[torch.device]:
        """Each part's device. The first is left current."""
        return [bind_device(self._plan.devices[part.device], self._threads) for part in reversed(self._parts)][::-1]
