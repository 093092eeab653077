"""The living nodes of a Ray cluster, the names that they answer to, and short tasks on them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tandem.placement.hardware.selection import HOME
from tandem.placement.schema.options import DevicesUnavailable

TASK_SECONDS = 60.0  # for Ray to start a worker and run a short task in it

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Node:
    id: str
    hosts: tuple[str, ...]  # the names that only it has, its address first; and HOME before that, if it is home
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
    """The names of nodes that Ray has lost, but for those that a living node now answers to."""
    names: dict[bool, set[str]] = {True: set(), False: set()}
    for record in ray.nodes():
        names[record["Alive"]].update(_names(record), [record["NodeID"]])
    return names[False] - names[True]


def _names(record: Mapping[str, Any]) -> list[str]:
    given = (record[field].lower() for field in ("NodeManagerAddress", "NodeManagerHostname", "NodeName"))
    return list(dict.fromkeys([*filter(None, given), record["NodeID"][:8]]))


def seeing_every_card() -> dict[str, Any]:
    """Options for a process that binds its card by UUID and sets its own thread count."""
    return {"num_cpus": 0, "runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}}


def on_node(node: str) -> dict[str, Any]:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return seeing_every_card() | {"num_gpus": 0, "scheduling_strategy": strategy}


def ask_each(nodes: Sequence[Node], question: Callable[[], Answer], doing: str) -> list[Answer]:
    """All at once. `doing` begins the message if one fails."""
    asked: list[ray.ObjectRef] = [_run.options(**on_node(node.id)).remote(question) for node in nodes]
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


@ray.remote(max_calls=1)  # CUDA reads its environment once, and a worker that has opened the driver keeps it open
def _run(question: Callable[[], Any]) -> Any:
    return question()
