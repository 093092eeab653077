"""The process that owns the drafter. It never joins the target's collectives, so it can fail alone."""

import gc
from collections.abc import Callable

import torch

from tandem.placement.plan import Plan
from tandem.workers.devices import bind, kernels_for, memory_in_use
from tandem.workers.drafters.model import ModelDrafter
from tandem.workers.drafters.remote import answer_questions
from tandem.workers.link import Link, Rendezvous


class DraftWorker:
    def __init__(self, plan: Plan, threads: int) -> None:
        assert plan.draft
        self._plan, self._threads = plan, threads
        self._planned = plan.devices[plan.draft.process.device]
        self._device: torch.device | None = None

    def load(self, progress: Callable[[float], None] | None = None) -> None:
        self._device = bind(self._planned, self._threads)
        self._drafter = ModelDrafter(self._plan, kernels_for(self._device, self._threads), progress)

    def connect(self, rendezvous: Rendezvous) -> None:
        self._link = Link.connect(rendezvous, "draft")

    def run(self) -> None:
        """Returns only by raising, as when the leader has stopped or has given up on this drafter."""
        bind(self._planned, self._threads)
        gc.freeze()
        answer_questions(self._drafter, self._link)

    def memory(self) -> dict[str, int]:
        return memory_in_use(self._device)
