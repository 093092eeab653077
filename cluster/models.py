"""From settings to checked models and a plan. It reads headers only, and needs no Ray."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.text.template import ChatTemplate, load_template
from tandem.cluster.text.tokenizer import Tokenizer, check_same_vocabulary, load_tokenizer
from tandem.kernels.formats import DeviceKind
from tandem.placement.devices import GIB, Offer, described_offers
from tandem.placement.plan import Limits, Plan
from tandem.placement.planner import Wishes, make_plan
from tandem.placement.request import HEADROOM_BYTES, Request, local_offers
from tandem.placement.survey import Card
from tandem.workers.checkpoint.locate import locate
from tandem.workers.checkpoint.opening import open_checkpoint
from tandem.workers.drafters.model import check_can_draft
from tandem.workers.engine.footprint import footprint
from tandem.workers.models.architecture import Architecture
from tandem.workers.models.registry import describe

_LARGE_CARD_BYTES = 30 * GIB  # what an idle 32 GiB card has free, with a margin
_PREFILL_CHUNKS = {"cuda": 2048, "cpu": 256}


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    template: ChatTemplate | None


class Models:
    """Downloads what is missing. Raises CheckpointError for a model that cannot be served."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.target = _open(config.model)
        self.draft = _open(config.model_draft) if config.model_draft else None
        if self.draft:
            check_can_draft(self.draft)

    def load_text(self) -> Text:
        """Takes a second or two, and refuses a drafter whose vocabulary differs."""
        tokenizer = load_tokenizer(self.target.checkpoint)
        if self.draft:
            check_same_vocabulary(tokenizer, load_tokenizer(self.draft.checkpoint))
        return Text(tokenizer, load_template(self.target.checkpoint, tokenizer))

    def plan(self, offers: Sequence[Offer]) -> Plan:
        config, kind = self._config, offers[0].kind
        limits = _limits(config, kind, offers, self.target)
        wishes = Wishes(
            limits=limits,
            spec_type=config.drafter,
            split_mode=config.split_mode,
            tensor_parallel_size=config.tensor_parallel_size,
            tensor_split=config.tensor_split,
            ctx_size=config.ctx_size or None,
            max_model_len=config.max_model_len,
            device_memory=caps[0] if (caps := config.device_memory) and len(caps) == 1 else caps,
            device_draft=config.device_draft,
            draft_inline=config.draft_inline,
        )
        draft = footprint(self.draft, kind, limits) if self.draft else None
        return make_plan(footprint(self.target, kind, limits), draft, offers, wishes)


def offers_without_ray(config: Config, card_sizes: Sequence[int] | None) -> list[Offer]:
    """What this machine has free, or what idle cards of the given sizes would."""
    if card_sizes is None:
        return local_offers(config.device, config.device_draft)
    request = Request(config.device, config.device_draft)
    if request.names_cpu:
        raise ConfigError("--gpus describes GPUs, but --device names CPU workers")
    idle = described_offers(card_sizes)
    cards = [Card(ordinal, "", offer.usable_bytes + HEADROOM_BYTES) for ordinal, offer in enumerate(idle)]
    return [replace(offer, uuid=None) for offer in request.on_cards(cards)]


def _open(name: str) -> Architecture:
    return describe(open_checkpoint(locate(name)))


def _limits(config: Config, kind: DeviceKind, offers: Sequence[Offer], target: Architecture) -> Limits:
    if kind == "cuda" and config.cache_type == "f32":
        raise ConfigError(f"the {config.cache_type} cache is for CPU workers only; GPUs take f16, q8_0 or q4_0")
    smallest = min([*(offer.usable_bytes for offer in offers if not offer.draft_only), *(config.device_memory or ())])
    return Limits(
        parallel=config.parallel or (32 if kind == "cuda" and smallest >= _LARGE_CARD_BYTES else 4),
        prefill_chunk=config.ubatch_size or _PREFILL_CHUNKS[kind],
        draft_max=config.draft_length,
        draft_min=config.spec_draft_n_min,
        cache_type=config.cache_type,
        reuse_prefixes=not (config.no_cache_prompt or target.recurrent),
        synthetic_length=config.spec_synth_len,
    )
