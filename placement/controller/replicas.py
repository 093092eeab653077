"""Shares a cluster's GPUs among replicas. They place one at a time, and each takes its part of the free GPUs."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ray.exceptions import RaySystemError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from tandem.placement.hardware.selection import Machine, equal_part
from tandem.placement.schema.options import DevicesUnavailable

_PLACEMENT_LOCK = "tandem-placing"
_WAIT_SECONDS = 900.0
_POLL_SECONDS = 0.25


@contextmanager
def placement_lock() -> Iterator[None]:
    _, lock = _lock_any([_PLACEMENT_LOCK])
    try:
        yield
    finally:
        remove_placement_group(lock)


@dataclass(frozen=True)
class ReplicaIndex:
    """Identifies one of an application's replicas."""

    application: str = ""
    index: int = 0
    count: int = 1

    @classmethod
    def claim(cls, application: str, count: int) -> "ReplicaIndex":
        """Take the lowest free index until this actor dies.

        Serve's own ranks would not do, because it renumbers them.
        """
        if count == 1:
            return cls(application)
        index, _ = _lock_any([f"tandem-seat/{application}/{index}" for index in range(count)])
        return cls(application, index, count)

    def group_name(self) -> str:
        """Return a new name for a placement group, from which the other replicas can tell whose it is."""
        return f"{self._prefix}{self.index}/{secrets.token_hex(8)}"

    def share(self, machines: Sequence[Machine]) -> list[Machine]:
        """Return this replica's part of the free GPUs, which the replicas that have none yet divide equally."""
        if self.count == 1:
            return list(machines)
        groups = (each["name"] for each in placement_group_table().values() if each["state"] != "REMOVED")
        owners = {name.removeprefix(self._prefix).partition("/")[0] for name in groups if name.startswith(self._prefix)}
        return equal_part(machines, max(self.count - len(owners - {str(self.index)}), 1))

    @property
    def _prefix(self) -> str:
        return f"tandem/{self.application}/{self.count}/"


def _lock_any(names: Sequence[str]) -> tuple[int, PlacementGroup]:
    """A lock is a named placement group, since Ray allows only one of each name and removes it if its holder dies."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        for index, name in enumerate(names):
            try:
                return index, placement_group([{"memory": 1}], name=name)
            except (RaySystemError, ValueError) as error:
                if "already exists" not in str(error):
                    raise
        time.sleep(_POLL_SECONDS)
    raise DevicesUnavailable(f"Others have held the placement group {' and '.join(names)} for {_WAIT_SECONDS:g} s.")
