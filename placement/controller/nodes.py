"""Lists the living nodes of a Ray cluster with their names, and runs short tasks on them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tandem.placement.hardware.selection import HOME
from tandem.placement.schema.options import DevicesUnavailable

TASK_SECONDS = 60.0  # Ray gets this long to start a worker and run a short task in it.

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Node:
    id: str
    # These names are unique to the node. Its address is first, after HOME if it is the home node.
    hosts: tuple[str, ...]
    gpus: int

    def __str__(self) -> str:
        return next(host for host in self.hosts if host != HOME)


def living_nodes() -> list[Node]:
    records = [record for record in ray.nodes() if record["Alive"]]
    names = list(map(_names, records))
    uses = Counter(name for each in names for name in each)
    return [
        Node(
            record["NodeID"],
            (*(name for name in own if uses[name] == 1), record["NodeID"]),
            int(record["Resources"].get("GPU", 0)),
        )
        for record, own in zip(records, names, strict=True)
    ]


def this_node() -> Node:
    return next(node for node in living_nodes() if node.id == ray.get_runtime_context().get_node_id())


def departed_hosts() -> set[str]:
    """Return the names of nodes that Ray has lost, except those that a living node now answers to."""
    names: dict[bool, set[str]] = {True: set(), False: set()}
    for record in ray.nodes():
        names[record["Alive"]].update(_names(record), [record["NodeID"]])
    return names[False] - names[True]


def _names(record: Mapping[str, Any]) -> list[str]:
    given = (record[field].lower() for field in ("NodeManagerAddress", "NodeManagerHostname", "NodeName"))
    return list(dict.fromkeys([*filter(None, given), record["NodeID"][:8]]))


def with_all_gpus_visible() -> dict[str, Any]:
    """Return Ray options for a process that selects its GPU by UUID and sets its own thread count."""
    return {"num_cpus": 0, "runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}}


def on_node(node: str) -> dict[str, Any]:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return with_all_gpus_visible() | {"num_gpus": 0, "scheduling_strategy": strategy}


def ask_each(nodes: Sequence[Node], task: Callable[[], Answer], doing: str) -> list[Answer]:
    """Run the task on all nodes at once and return the results. `doing` begins the message if one fails."""
    asked: list[ray.ObjectRef] = [_run.options(**on_node(node.id)).remote(task) for node in nodes]
    answers = []
    for node, answer in zip(nodes, asked, strict=True):
        try:
            answers.append(ray.get(answer, timeout=TASK_SECONDS))
        except GetTimeoutError:
            raise DevicesUnavailable(f"{doing} on Ray node {node} did not finish within {TASK_SECONDS:g} s.") from None
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            raise DevicesUnavailable(f"{doing} on Ray node {node} failed: {cause}") from error
    return answers


@ray.remote(max_calls=1)  # CUDA reads its environment once, and a worker that has opened the driver keeps it open.
def _run(task: Callable[[], Any]) -> Any:
    return task()
