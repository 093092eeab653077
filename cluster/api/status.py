"""What the server is doing now."""

from typing import Any

import msgspec

from tandem.cluster.api.metrics import Load
from tandem.cluster.api.service import Service


def current_load(service: Service) -> Load:
    engine, cache_tokens = service.engine, service.plan.ctx_size
    if engine is None or not engine.alive:
        return Load(False, 0, 0, 0, cache_tokens)
    report = engine.latest
    return Load(True, report.running, report.waiting, report.cache_tokens_used, cache_tokens)


async def current_status(service: Service) -> dict[str, Any]:
    metrics = service.metrics
    return {
        "model": service.model_name,
        **msgspec.to_builtins(await service.status()),
        "load": msgspec.to_builtins(current_load(service)),
        "tokens": {"prompt": metrics.prompt_tokens, "generated": metrics.generated_tokens},
        "acceptance": {
            "draft_n": metrics.drafted,
            "draft_n_accepted": metrics.accepted,
            "rate": metrics.accepted / metrics.drafted if metrics.drafted else None,
        },
    }
