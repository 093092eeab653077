"""The settings and the memory that a vision tower adds to an engine."""

from dataclasses import replace

from tandem.kernels.quant.formats import DeviceKind
from tandem.placement.schema.footprint import Footprint
from tandem.placement.schema.options import PlanRefused
from tandem.placement.schema.plan import EngineConfig, VisionConfig
from tandem.workers.vision.tower import Tower
from tandem.workers.vision.weights import COMPUTE_TYPES

_CACHED_IMAGES, _MAX_CACHE_ROWS = 8, 8192


def vision_config(tower: Tower, max_tokens: int) -> VisionConfig:
    return VisionConfig(
        mmproj=str(tower.checkpoint.path),
        max_tokens=max_tokens,
        token_side=tower.token_side,
        bidirectional=tower.bidirectional,
        cache_rows=max(max_tokens, min(_CACHED_IMAGES * max_tokens, _MAX_CACHE_ROWS)),
    )


def with_tower(target: Footprint, tower: Tower | None, kind: DeviceKind, config: EngineConfig) -> Footprint:
    """The tower runs before the layers, so the two share their scratch memory."""
    if not (tower and (vision := config.vision)):
        return target
    if vision.bidirectional and config.prefill_chunk < vision.max_tokens:
        raise PlanRefused(f"A prefill chunk must hold an image of {vision.max_tokens} tokens: raise -ub.")
    row_bytes = tower.output_size * COMPUTE_TYPES[kind].itemsize
    scratch_bytes = max(target.embedding.scratch_bytes, tower.scratch_bytes(kind, vision.max_tokens))
    return replace(
        target,
        tower_bytes=tower.weight_bytes(kind, vision.max_tokens) + vision.cache_rows * row_bytes,
        embedding=replace(target.embedding, scratch_bytes=scratch_bytes),
        fixed_bytes=target.fixed_bytes + config.prefill_chunk * row_bytes,  # A step's rows stay for the drafter.
    )
