"""What the server is doing now. /status, /metrics and /dashboard all show this one value."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tandem.cluster.api.generation.metrics import Scrape, totals
from tandem.cluster.api.generation.service import Service
from tandem.placement.schema.plan import Plan

_UNREAD = {"used_bytes": None, "utilisation": None}


async def current_status(service: Service) -> dict[str, Any]:
    live = msgspec.to_builtins(await service.status())
    metrics, plan = service.metrics, service.plan
    return {
        "model": service.model_name,
        "spec_type": plan.spec_type,
        "tiers": [{"devices": tier.devices, "layers": tier.layers} for tier in plan.tiers],
        **live,
        "devices": _devices(plan, live.get("devices", {})),
        "load": _load(service),
        "tokens": {
            "prompt": metrics.prompt_tokens,
            "cached": metrics.cached_tokens,
            "generated": metrics.generated_tokens,
        },
        "latency": {"first_token": totals(metrics.first_token_seconds), "token": totals(metrics.token_seconds)},
        "acceptance": metrics.acceptance.summary(plan.engine_config.draft_max, plan.max_model_len),
    }


async def current_metrics(service: Service) -> bytes:
    return Scrape(service.metrics, await current_status(service)).text()


def _load(service: Service) -> dict[str, Any]:
    report = service.engine.latest if service.engine else None
    return {
        "ready": service.ready,
        "running": report.running if report else 0,
        "waiting": report.waiting if report else 0,
        "parallel": service.plan.engine_config.parallel,
        "cache_tokens_used": report.cache_tokens_used if report else 0,
        "cache_tokens": service.plan.ctx_size,
    }


def _devices(plan: Plan, readings: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """One for each name: two ranks on a card are two of the plan's devices."""
    found = []
    for name in dict.fromkeys(device.name for device in plan.devices):
        devices = [device for device in plan.devices if device.name == name]
        shards = [shard for shard in plan.shards if plan.devices[shard.device].name == name]
        taken = sum(device.total_bytes for device in devices)
        planned = {
            "weights": sum(shard.weight_bytes for shard in shards),
            "cache": sum(shard.cache_bytes for shard in shards),
            "drafter": taken - sum(shard.total_bytes for shard in shards),
            "working": sum(shard.scratch_bytes + shard.runtime_bytes for shard in shards),
            "free": sum(device.usable_bytes for device in devices) - taken,
        }
        found.append({"name": name, "planned_bytes": planned, **readings.get(name, _UNREAD)})
    return found
