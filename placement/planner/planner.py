"""Footprints, offers and wishes in; a plan or a refusal out. Pure: it reads no file and asks no device."""

from collections.abc import Sequence

from tandem.placement.memory.accounting import Bill, Ledger
from tandem.placement.memory.partition import Range
from tandem.placement.planner.advice import explain
from tandem.placement.planner.reasons import reasons, runner_up
from tandem.placement.planner.search import Choice, Problem, choose
from tandem.placement.schema.devices import DeviceBudget
from tandem.placement.schema.footprint import Footprint
from tandem.placement.schema.options import PlanOptions, PlanRefused
from tandem.placement.schema.plan import Device, Draft, Plan, Process, Tier

__all__ = ["PlanOptions", "PlanRefused", "make_plan"]


def make_plan(target: Footprint, draft: Footprint | None, budgets: Sequence[DeviceBudget], wishes: PlanOptions) -> Plan:
    problem = Problem(target, draft, budgets, wishes)
    choice = choose(problem)
    if not choice.chosen.fits:
        raise PlanRefused(explain(problem, choice.chosen))
    return _write_plan(choice, wishes)


def _write_plan(choice: Choice, wishes: PlanOptions) -> Plan:
    outcome = choice.chosen
    fitting, budgets, ctx_size = outcome.fitting, outcome.budgets, outcome.ctx_size
    split = fitting.split_for(ctx_size)
    parts, (shared_head, target, drafter, lent) = fitting.draft_parts(split, ctx_size), outcome.sharing
    used = sorted({holding.device for holding in split} | {part.device for part in parts})

    def process(
        device: int,
        layers: Range,
        bill: Bill,
        ledger: Ledger,
        runs: Sequence[Range] | None = None,
        ends: bool | None = None,
    ) -> Process:
        return Process(
            device=used.index(device),
            layers=layers,
            slices=ledger.slices(layers, runs, ends),
            weight_bytes=bill.weight_bytes,
            cache_bytes=bill.cache_bytes(ctx_size),
            scratch_bytes=bill.scratch_bytes(ctx_size),
            runtime_bytes=bill.runtime_bytes,
            total_bytes=bill.total_bytes(ctx_size),
            snapshot_bytes=ledger.snapshot_bytes(layers, runs, ends),
        )

    shards = [process(each.device, each.layers, each.bill, target, each.runs) for each in split]
    draft = None
    if drafter:
        draft = Draft(
            model=drafter.footprint.path,
            devices=tuple(budgets[part.device].name for part in parts),
            shared_head=shared_head,
            lent=lent,
            inline=wishes.draft_inline,
            parts=tuple(
                process(device, layers, bill, drafter, ends=not i) for i, (device, layers, bill) in enumerate(parts)
            ),
        )
    processes = [*shards, *draft.parts] if draft else shards

    tiers = []
    for tier in fitting.layout:
        ranks = tuple(rank for rank, holding in enumerate(split) if holding.device in tier)
        tiers.append(
            Tier(devices=tuple(budgets[each].name for each in tier), layers=split[ranks[0]].layers, ranks=ranks)
        )
    return Plan(
        model=target.footprint.path,
        spec_type=wishes.spec_type,
        ctx_size=ctx_size,
        max_model_len=min(ctx_size, outcome.context.max_positions),
        largest_ctx_size=fitting.largest_ctx_size,
        engine_config=wishes.engine_config,
        tiers=tuple(tiers),
        devices=tuple(
            _device(budgets[device], [each for each in processes if each.device == index])
            for index, device in enumerate(used)
        ),
        shards=tuple(shards),
        draft=draft,
        sharded_draft=target.footprint.sharded_draft,
        dense_weights=outcome.candidate.dense_weights,
        reasons=reasons(choice),
        runner_up=runner_up(choice),
    )


def _device(budget: DeviceBudget, processes: Sequence[Process]) -> Device:
    return Device(
        name=budget.name,
        uuid=budget.uuid,
        node=budget.node,
        usable_bytes=budget.usable_bytes,
        weight_bytes=sum(each.weight_bytes for each in processes),
        cache_bytes=sum(each.cache_bytes for each in processes),
        scratch_bytes=sum(each.scratch_bytes for each in processes),
        runtime_bytes=sum(each.runtime_bytes for each in processes),
        total_bytes=sum(each.total_bytes for each in processes),
    )
