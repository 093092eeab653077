"""Plans a model beside the others that its replica has loaded. It needs no Ray."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tandem.cluster.config import Config
from tandem.cluster.errors import NoRoom
from tandem.cluster.planning.device_limits import allowed_budgets, memory_caps
from tandem.cluster.planning.models import Models
from tandem.placement.hardware.selection import HEADROOM_BYTES
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.options import PlanRefused
from tandem.placement.schema.plan import Device, Plan

_UNLIMITED = 1 << 62
_KEPT_POOL = 0.8


@dataclass
class Neighbours:
    """The plans of the loaded models, by name."""

    leaves_room: bool = False  # A model without --ctx-size gets one full context, and not all the memory.
    shares_limit: bool = False  # --device-memory and --gpu-memory-utilization count all models together.
    plans: dict[str, Plan] = field(default_factory=dict)
    # These hold what each memory and each host had free when no model was in it.
    _free_bytes: dict[object, int] = field(default_factory=dict)
    _host_bytes: dict[str | None, int] = field(default_factory=dict)

    @classmethod
    def of_server(cls, config: Config) -> "Neighbours":
        leaves_room = config.has_several_models and config.models_max != 1
        return cls(leaves_room, shares_limit=bool(config.device_memory or config.gpu_memory_utilization))

    def plan(self, config: Config, budgets: Sequence[DeviceBudget], models: Models) -> Plan:
        """Return a plan with the context that the model would get alone.

        Raise NoRoom if only the other models prevent that, and PlanRefused if it would not fit even alone.
        """
        budgets = allowed_budgets(config, budgets)
        alone = models.with_config(config).plan(self._without_others(budgets))
        shrinks = self.leaves_room and not config.ctx_size and alone.ctx_size > alone.max_model_len
        if shrinks:
            config = config.model_copy(update={"ctx_size": alone.max_model_len})
        if not self.plans:
            return models.with_config(config).plan(budgets) if shrinks else alone
        for left in _fewer_and_fewer(self._beside_others(config, budgets)):
            with suppress(PlanRefused):
                if _is_as_good(beside := models.with_config(config).plan(left), alone):
                    return beside
        wanted = set(map(_identity, alone.devices))
        sharing = [name for name, plan in self.plans.items() if not wanted.isdisjoint(map(_identity, plan.devices))]
        raise NoRoom(sharing or list(self.plans))  # With no device in common, it is host memory that they hold.

    def _without_others(self, budgets: Sequence[DeviceBudget]) -> list[DeviceBudget]:
        """Return the budgets as they would be if the other models left. A model may hold more than its plan counts."""
        if not self.plans:
            self._host_bytes |= {budget.node: budget.host_bytes for budget in budgets}
        freed, counts = [], Counter(map(_memory_of, budgets))
        for budget, taken in zip(budgets, self._taken(budgets, _memory_of), strict=True):
            memory = _memory_of(budget)
            if not taken:
                self._free_bytes[memory] = budget.usable_bytes * counts[memory]
            usable = max(budget.usable_bytes + taken, self._free_bytes.get(memory, 0) // counts[memory])
            host_bytes = max(budget.host_bytes, self._host_bytes.get(budget.node, 0))
            freed.append(replace(budget, usable_bytes=min(usable, _capacity(budget)), host_bytes=host_bytes))
        return freed

    def _beside_others(self, config: Config, budgets: Sequence[DeviceBudget]) -> list[DeviceBudget]:
        """A model that is restarting holds no memory for the moment, so its plan counts as well as the survey."""
        caps = (memory_caps(config, budgets) if self.shares_limit else None) or (_UNLIMITED,)
        left = []
        for index, (budget, taken) in enumerate(zip(budgets, self._taken(budgets, _identity), strict=True)):
            limit = min(caps[min(index, len(caps) - 1)], _capacity(budget))
            usable = max(min(budget.usable_bytes, limit - taken), 0) if taken else budget.usable_bytes
            left.append(replace(budget, usable_bytes=usable))
        return left

    def _taken(self, budgets: Sequence[DeviceBudget], key: Callable[[Device | DeviceBudget], object]) -> list[int]:
        """Return the bytes that the other models plan in each budget. Budgets with one key divide them."""
        totals: Counter[object] = Counter()
        for plan in self.plans.values():
            for device in plan.devices:
                totals[key(device)] += device.total_bytes
        counts = Counter(map(key, budgets))
        return [totals[key(budget)] // counts[key(budget)] for budget in budgets]


def _fewer_and_fewer(budgets: list[DeviceBudget]) -> Iterator[list[DeviceBudget]]:
    """Yield all the budgets, and then leave out the fullest in turn, if the user did not name the devices."""
    yield budgets
    while len(optional := [budget for budget in budgets if budget.optional and not budget.draft_only]) > 1:
        fullest = min(optional, key=lambda budget: budget.usable_bytes)
        yield (budgets := [budget for budget in budgets if budget is not fullest])


def _capacity(budget: DeviceBudget) -> int:
    return max(budget.gpu_bytes - HEADROOM_BYTES, budget.usable_bytes) if budget.gpu_bytes else _UNLIMITED


def _identity(device: Device | DeviceBudget) -> object:
    return device.node, device.uuid or device.name.partition("@")[0]


def _memory_of(device: Device | DeviceBudget) -> object:
    """A node's CPU workers all draw on one memory."""
    return device.node if device.kind == "cpu" else _identity(device)


def _is_as_good(beside: Plan, alone: Plan) -> bool:
    """The planner could also make room by moving experts to host memory, shrinking their pool or dropping the tower."""
    pools = [sum(device.pool_bytes for device in plan.devices) for plan in (beside, alone)]
    keeps_experts = (
        len(beside.host_expert_layers) <= len(alone.host_expert_layers) and pools[0] >= _KEPT_POOL * pools[1]
    )
    keeps_tower = bool(beside.engine_config.vision) or not alone.engine_config.vision
    return keeps_experts and keeps_tower and beside.max_model_len >= alone.max_model_len
