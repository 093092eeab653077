"""How replicas share a cluster's GPUs: they place one at a time, and each takes its part of those that are free."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ray.exceptions import RaySystemError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from tandem.placement.request import Machine, equal_part
from tandem.placement.wishes import DevicesUnavailable

_TURN = "tandem-placing"
_WAIT_SECONDS = 900.0
_POLL_SECONDS = 0.1


@contextmanager
def taking_turn() -> Iterator[None]:
    """The lock is a named placement group: Ray allows one of a name, and removes it if its holder dies."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            lock = placement_group([{"memory": 1}], name=_TURN)
            break
        except (RaySystemError, ValueError) as error:
            if "already exists" not in str(error):
                raise
        if time.monotonic() > deadline:
            raise DevicesUnavailable(f"Another replica has held the placement group {_TURN} for {_WAIT_SECONDS:g} s.")
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        remove_placement_group(lock)


@dataclass(frozen=True)
class Seat:
    """One of an application's replicas."""

    application: str = ""
    index: int = 0
    count: int = 1

    def group_name(self) -> str:
        """A new name for a placement group, by which the other replicas can tell whose it is."""
        return f"{self._prefix}{self.index}/{secrets.token_hex(8)}"

    def share(self, machines: Sequence[Machine]) -> list[Machine]:
        """An equal part of the free cards for each replica that has none yet."""
        if self.count == 1:
            return list(machines)
        groups = (each["name"] for each in placement_group_table().values() if each["state"] != "REMOVED")
        owners = {name.removeprefix(self._prefix).partition("/")[0] for name in groups if name.startswith(self._prefix)}
        return equal_part(machines, max(self.count - len(owners - {str(self.index)}), 1))

    @property
    def _prefix(self) -> str:
        return f"tandem/{self.application}/{self.count}/"
