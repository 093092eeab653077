"""Reserves devices through Ray, surveys them, makes the plan, and says how to start each of its processes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray

from tandem.placement.controller.nodes import Node, ask_each, living_nodes, on_node
from tandem.placement.controller.replicas import ReplicaIndex, placement_lock
from tandem.placement.controller.reservation import Gpu, Reservation, SharedGpus
from tandem.placement.hardware.host_memory import available_host_bytes
from tandem.placement.hardware.selection import HOME, DeviceName, DeviceSelection, Machine, gpu_names
from tandem.placement.hardware.survey import GpuInfo, have_peer_access, survey_gpus, with_free_memory
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.options import DevicesUnavailable, PlanRefused
from tandem.placement.schema.plan import Plan, Process

DEADLINE_SECONDS = 60.0  # The controller waits this long for GPUs that others hold.

Planner = Callable[[Sequence[DeviceBudget]], Plan]
Probe = Callable[[], list[GpuInfo]]
FileCheck = Callable[[], str | None]  # It returns what is wrong with the files of the node that it runs on.


class Placement:
    """A plan, and the GPUs reserved for it. Its Ray options start an actor, and restart it after it dies."""

    def __init__(self, plan: Plan, reservation: Reservation | None = None, machines: Sequence[Machine] = ()) -> None:
        self.plan = plan
        self.warnings: list[str] = []
        self._reservation = reservation
        self._infos = {(machine.node, info.uuid): info for machine in machines for info in machine.gpus}

    @property
    def peer_access(self) -> bool:
        """False if some machine has shards on several GPUs, and no such machine has peer access between them."""
        by_node: dict[str, set[GpuInfo]] = {}
        for shard in self.plan.shards if self._reservation else ():
            by_node.setdefault(self._gpu(shard).node, set()).add(self._info(shard))
        several = [infos for infos in by_node.values() if len(infos) > 1]
        return not several or any(map(have_peer_access, several))

    @property
    def gpus(self) -> set[Gpu]:
        return set(map(self._gpu, self.plan.processes))

    def shard_options(self, rank: int) -> dict[str, Any]:
        """Return the arguments of Ray's `.options()`: num_cpus, num_gpus, scheduling_strategy and runtime_env."""
        return self._options(self.plan.shards[rank], earlier=self.plan.shards[:rank])

    def draft_options(self) -> dict[str, Any]:
        if self.plan.draft is None or self.plan.draft.inline:
            raise ValueError("the plan has no draft actor")
        return self._options(self.plan.draft.parts[0], earlier=self.plan.shards)

    def release(self) -> None:
        """Give the GPUs back, which ends any actor still on them. CPU workers reserve nothing, so they keep running."""
        if self._reservation:
            self._reservation.keep(())

    def _options(self, process: Process, earlier: Sequence[Process]) -> dict[str, Any]:
        if self._reservation is None:
            return on_node(self.plan.devices[process.device].node or "")
        # A GPU's first process claims it in Ray. The others run beside it and request no GPU.
        gpu = self._gpu(process)
        return self._reservation.options(gpu, owns_gpu=gpu not in map(self._gpu, earlier))

    def _gpu(self, process: Process) -> Gpu:
        return Gpu(self.plan.devices[process.device].node or "", self._info(process).ordinal)

    def _info(self, process: Process) -> GpuInfo:
        device = self.plan.devices[process.device]
        return self._infos[device.node, device.uuid or ""]


class Controller:
    """Works from any process that has joined Ray, and its calls block. `probe` and `check_files` run on the nodes."""

    def __init__(
        self,
        probe: Probe = survey_gpus,
        deadline_seconds: float = DEADLINE_SECONDS,
        check_files: FileCheck | None = None,
        replica: ReplicaIndex | None = None,
        shared: SharedGpus | None = None,
    ) -> None:
        """Controllers with the same `shared` may place models on the same GPUs, but only one at a time."""
        self._shared = shared or SharedGpus()
        self._probe, self._seconds, self._check_files = probe, deadline_seconds, check_files
        self._replica = replica or ReplicaIndex()

    def place(self, devices: Sequence[str] | None, make_plan: Planner, device_draft: str | None = None) -> Placement:
        """Reserve devices and plan for them. After any error, such as `PlanRefused`, nothing stays reserved."""
        selection, cluster = DeviceSelection(devices, device_draft), living_nodes()
        on_cpu = selection.names_cpu or not (selection.names_gpus or any(node.gpus for node in cluster))
        cluster = _home_first(cluster, selection, on_cpu)
        named = {name: _node_of(name, cluster) for name in selection.names}
        unnamed = [] if devices else cluster[:1] if on_cpu else [node for node in cluster if node.gpus]
        nodes = list(dict.fromkeys([*unnamed, *named.values()]))
        errors = self._file_errors(nodes)
        if errors.keys() & named.values() or len(errors) == len(nodes):
            raise PlanRefused("\n".join(errors.values()))
        nodes = [node for node in nodes if node not in errors]
        if on_cpu:
            return Placement(make_plan(selection.budgets(self._hosts(nodes))))
        try:
            with placement_lock():
                placement = self._on_gpus(selection, nodes, named, make_plan)
        except PlanRefused as refusal:
            raise type(refusal)("\n".join([str(refusal), *errors.values()])) from refusal
        placement.warnings += [f"{error} Its GPUs are left out." for error in errors.values()]
        return placement

    def _file_errors(self, nodes: Sequence[Node]) -> dict[Node, str]:
        if not self._check_files:
            return {}
        others = [node for node in nodes if node.id != _here()]
        errors = zip(others, ask_each(others, self._check_files, "Checking the model's files"), strict=True)
        return {node: f"Ray node {node} cannot load the model: {error.rstrip('.')}." for node, error in errors if error}

    def _hosts(self, nodes: Sequence[Node]) -> list[Machine]:
        """Replicas may share a host, so each counts on only its part."""
        others = [node for node in nodes if node.id != _here()]
        free = dict(zip(others, ask_each(others, available_host_bytes, "Reading the free memory"), strict=True))
        return [
            Machine(node.hosts, node.id, host_bytes=free.get(node, available_host_bytes()) // self._replica.count)
            for node in nodes
        ]

    def _on_gpus(
        self, selection: DeviceSelection, nodes: Sequence[Node], named: Mapping[DeviceName, Node], make_plan: Planner
    ) -> Placement:
        for name, node in named.items():
            if name.ordinal >= node.gpus:
                raise DevicesUnavailable(f"There is no {name}: Ray has {gpu_names(set(range(node.gpus)), name.host)}.")
        needed = {Gpu(node.id, name.ordinal) for name, node in named.items()}
        reservation = Reservation(nodes, self._replica.group_name, self._shared)
        try:
            reservation.wait(needed, take_all=not selection.devices, seconds=self._seconds)
            machines = self._survey([node for node in nodes if reservation.ordinals(node)], reservation)
            machines = machines if selection.devices else self._replica.share(machines)
            placement = Placement(make_plan(selection.budgets(machines)), reservation, machines)
            if reservation.passed_over and self._replica.count == 1:
                placement.warnings.append(f"Planned for {reservation.names} only: Ray has given the other GPUs away.")
            reservation.keep(placement.gpus)
        except BaseException:
            reservation.keep(())
            raise
        return placement

    def _survey(self, nodes: Sequence[Node], reservation: Reservation) -> list[Machine]:
        """A survey starts a process, so this node's is made once. NVML then reads the free memory from here."""
        known = self._shared.surveyed
        surveys = {node: with_free_memory(known) for node in nodes if known and node.id == _here()}
        others = [node for node in nodes if node not in surveys]
        surveys |= dict(zip(others, ask_each(others, self._probe, "The survey of the GPUs"), strict=True))
        machines = []
        for node, machine in zip(nodes, self._hosts(nodes), strict=True):
            infos = surveys[node]
            if node.id == _here() and self._probe is survey_gpus:
                self._shared.surveyed = infos
            granted, seen, host = reservation.ordinals(node), {info.ordinal for info in infos}, node.hosts[0]
            if unseen := granted - seen:
                raise DevicesUnavailable(
                    f"Ray granted {gpu_names(unseen, host)}, but CUDA sees {gpu_names(seen, host)}. "
                    "Check the driver, CUDA_VISIBLE_DEVICES and Ray's --num-gpus."
                )
            machines.append(replace(machine, gpus=[info for info in infos if info.ordinal in granted]))
        return machines


def _here() -> str:
    return ray.get_runtime_context().get_node_id()


def _home_first(nodes: Sequence[Node], selection: DeviceSelection, on_cpu: bool) -> list[Node]:
    """Put the home node first: this node, which surely has the model's files, or else the one with the most GPUs."""
    home = next(node for node in nodes if node.id == _here())
    if not on_cpu and home.gpus <= max((name.ordinal for name in selection.names if name.host == HOME), default=0):
        home = max([home, *nodes], key=lambda node: node.gpus)
    return [replace(home, hosts=(HOME, *home.hosts)), *(node for node in nodes if node != home)]


def _node_of(name: DeviceName, nodes: Sequence[Node]) -> Node:
    for node in nodes:
        if name.host in node.hosts:
            return node
    known = ", ".join(sorted(map(str, nodes)))
    raise DevicesUnavailable(f"There is no {name}: {name.host} names no one living Ray node. Ray has {known}.")
