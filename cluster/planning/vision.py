"""Chooses the vision tower and its token budget, and decides whether the plan has room for it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.images.fetching import is_public
from tandem.cluster.images.processor import ImageProcessor
from tandem.cluster.text.tokenizer.tokenizer import Tokenizer
from tandem.kernels.batch import PAGE_TOKENS
from tandem.placement.memory.accounting import round_up
from tandem.placement.schema.options import PlanRefused
from tandem.placement.schema.plan import Plan
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.models.architecture import Architecture
from tandem.workers.sources.header_copies import HeaderCopies
from tandem.workers.sources.projector import given_projector, own_projector
from tandem.workers.vision.registry import describe_tower
from tandem.workers.vision.tower import Tower

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vision:
    tower: Tower
    min_tokens: int
    max_tokens: int
    required: bool  # A flag asked for images, so the tower is never left out.

    @property
    def min_chunk(self) -> int:
        """A prefill chunk must hold a whole image if its tokens see each other."""
        return round_up(self.max_tokens, PAGE_TOKENS) if self.tower.bidirectional else 1

    def processor(self, config: Config, tokenizer: Tokenizer) -> ImageProcessor:
        fetches = is_public if config.media_allow_urls else None
        may_fetch = (lambda address: True) if config.media_allow_private_urls else fetches
        return ImageProcessor(self.tower, tokenizer, (self.min_tokens, self.max_tokens), config.max_images, may_fetch)


def open_vision(
    config: Config, target: Architecture, headers: HeaderCopies | None, tokenizer: Callable[[], Tokenizer]
) -> Vision | None:
    """Return the tower that --mmproj names, or else the one that comes with the model if it can be used."""
    if not config.wants_images:
        return None
    try:
        path = given_projector(config.mmproj, headers) if config.mmproj else own_projector(target.checkpoint, headers)
        tower = describe_tower(path, target) if path else None
        vision = _with_budget(config, tower) if tower else None
        if vision:
            _check_tokens(config, vision, tokenizer)
    except CheckpointError as error:
        if config.requires_mmproj:
            raise
        _log.warning("Only text is served: %s", error)
        return None
    if config.requires_mmproj and not vision:
        raise CheckpointError(f"--mmproj: {path} holds no vision tower")
    return vision


def plan_with_vision(vision: Vision | None, plan: Callable[[Vision | None], Plan]) -> Plan:
    """Leave out a tower that no flag asked for if the GPUs hold the model, or twice the context, only without it."""
    if not vision:
        return plan(None)
    try:
        with_tower = plan(vision)
    except PlanRefused as refusal:
        if not vision.required:
            return _text_only(plan(None), "the vision tower does not fit")
        try:
            plan(None)
        except PlanRefused:
            raise refusal from None
        raise PlanRefused(f"{refusal}\nIt also fits without the vision tower: use --no-mmproj.") from None
    if vision.required:
        return with_tower
    without = plan(None)
    if with_tower.host_expert_layers and not without.host_expert_layers:
        return _text_only(without, "the vision tower would move experts to host RAM")
    if 2 * with_tower.max_model_len < without.max_model_len:
        return _text_only(without, f"the vision tower would leave a context of {with_tower.max_model_len:,} tokens")
    return with_tower


def _check_tokens(config: Config, vision: Vision, tokenizer: Callable[[], Tokenizer]) -> None:
    """Raise CheckpointError if the tokenizer lacks the tokens that mark an image."""
    try:
        loaded = tokenizer()
    except CheckpointError:
        return  # A plan needs no tokenizer, and a server reports this error when it loads one.
    vision.processor(config, loaded)


def _text_only(plan: Plan, cause: str) -> Plan:
    advice = f"only text is served, because {cause}; --mmproj or --image-max-tokens keeps it"
    return replace(plan, reasons=(*plan.reasons, advice))


def _with_budget(config: Config, tower: Tower) -> Vision:
    least, most = tower.default_tokens
    chunk = config.ubatch_size if tower.bidirectional else None
    most = config.image_max_tokens or max(min(most, tower.token_limit, chunk or most), config.image_min_tokens or 1)
    if most > tower.token_limit:
        raise ConfigError(f"this vision tower takes images of at most {tower.token_limit:,} tokens, not {most:,}")
    if chunk and chunk < most:
        raise ConfigError(f"this model prefills an image in one step, so -ub must be at least {most}, its most tokens")
    required = bool(config.requires_mmproj or config.image_min_tokens or config.image_max_tokens)
    return Vision(tower, config.image_min_tokens or min(least, most), most, required)
