"""Holding particular GPUs in Ray, which cannot be asked for one by name.

So ask for all that a node has, see which card each grant is, and give back the others. Each GPU has a placement
group of its own, since a group cannot shrink.
"""

import logging
import os
import time
from collections.abc import Collection
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tandem.placement.request import card_names
from tandem.placement.wishes import DevicesUnavailable

log = logging.getLogger(__name__)

SETTLE_SECONDS = 3.0  # a GPU that was just given up takes Ray a moment to grant again
TASK_SECONDS = 60.0  # for Ray to start a worker and run a short task in it
_POLL_SECONDS = 0.05


def seeing_every_card() -> dict[str, Any]:
    """Options for a process that binds its card by UUID and sets its own thread count."""
    return {"num_cpus": 0, "runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}}


class Reservation:
    """Unless given back, it ends with the detached actor that made it (a Serve replica is one), or else the job."""

    def __init__(self, node: str, gpu_count: int) -> None:
        self.node = node
        self._held: dict[int, PlacementGroup] = {}  # by CUDA ordinal
        self._asked = [
            placement_group([{"GPU": 1}], bundle_label_selector=[{"ray.io/node-id": node}]) for _ in range(gpu_count)
        ]

    @property
    def ordinals(self) -> set[int]:
        return set(self._held)

    def wait(self, needed: set[int], take_all: bool, seconds: float) -> None:
        """For the cards needed; with `take_all`, for every other that is free too, and at least one."""
        start = time.monotonic()
        while True:
            self._collect()
            waited = time.monotonic() - start
            enough = bool(self._held) and needed <= self.ordinals
            if not self._asked or (enough and not take_all) or waited >= seconds:
                break
            if enough and waited >= SETTLE_SECONDS and all(map(_is_blocked, self._asked)):
                break
        if not enough:
            lacking = card_names(needed - self.ordinals) if needed else "any GPU"
            raise DevicesUnavailable(
                f"Ray did not grant {lacking} within {seconds:g} s. "
                f"Other actors or placement groups hold {len(self._asked)} of the node's "
                f"{len(self._asked) + len(self._held)} GPUs (see `ray status`); free: {card_names(self.ordinals)}."
            )
        if take_all and self._asked:
            log.warning("Planning for %s only: Ray has given the node's other GPUs away.", card_names(self.ordinals))
        self.keep(self.ordinals if take_all else needed)

    def options(self, ordinal: int, owns_card: bool) -> dict[str, Any]:
        return _options(self._held[ordinal], owns_card)

    def keep(self, ordinals: Collection[int]) -> None:
        """Gives back every other GPU, which ends the actors on it."""
        # Requests go first, or they would be granted what is given back.
        unwanted = [*self._asked, *(self._held.pop(ordinal) for ordinal in self.ordinals - set(ordinals))]
        self._asked = []
        for group in unwanted:
            remove_placement_group(group)

    def _collect(self) -> None:
        time.sleep(_POLL_SECONDS)
        granted = [group for group in self._asked if placement_group_table(group)["state"] == "CREATED"]
        asking = [_granted_ordinal.options(**_options(group, owns_card=True)).remote() for group in granted]
        ordinals = ray.get(asking, timeout=TASK_SECONDS)
        for group, ordinal in zip(granted, ordinals, strict=True):
            if ordinal in self._held:
                raise DevicesUnavailable(
                    f"Ray granted cuda:{ordinal} twice. Set CUDA_VISIBLE_DEVICES for Ray itself, not a runtime_env."
                )
            self._held[ordinal] = group
            self._asked.remove(group)


def _options(group: PlacementGroup, owns_card: bool) -> dict[str, Any]:
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=0)
    return seeing_every_card() | {"num_gpus": int(owns_card), "scheduling_strategy": strategy}


def _is_blocked(group: PlacementGroup) -> bool:
    """Ray has tried to place it and could not, as opposed to not having got to it."""
    return placement_group_table(group)["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE")


@ray.remote(max_calls=0)  # it touches no card, so its worker may be used again
def _granted_ordinal() -> int:
    """Ray's id is an entry of CUDA_VISIBLE_DEVICES where that is set, and CUDA numbers the entries from 0."""
    granted = str(ray.get_gpu_ids()[0])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(granted) if visible is None else visible.split(",").index(granted)
