"""From settings to checked models and a plan. It reads headers only, and needs no Ray."""

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.planning.device_limits import allowed_offers, memory_caps
from tandem.cluster.text.chat.template import ChatTemplate, load_template
from tandem.cluster.text.tokenizer.tokenizer import Tokenizer, check_same_vocabulary, load_tokenizer
from tandem.kernels.quant.formats import DeviceKind
from tandem.placement.planner.planner import make_plan
from tandem.placement.planner.snapshots import check_host_memory, default_snapshots
from tandem.placement.schema.devices import GIB, DeviceBudget
from tandem.placement.schema.options import PlanOptions, PlanRefused
from tandem.placement.schema.plan import EngineConfig, Plan
from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.draft_models.footprint import footprints
from tandem.workers.draft_models.registry import describe_drafter
from tandem.workers.models.registry import describe
from tandem.workers.sources.locate import locate
from tandem.workers.sources.opening import open_checkpoint

_LARGE_CARD_BYTES = 30 * GIB  # what an idle 32 GiB card has free, with a margin
_PREFILL_CHUNKS = {"cuda": 2048, "cpu": 256}
_NGRAM_LENGTH = 7
_FEWEST_SLOTS, _MORE_SLOTS = 4, (32, 16, 8)
_KEPT_CONTEXT = 0.8  # More slots must leave this share of the context that the fewest get.


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    template: ChatTemplate | None


class Models:
    """Downloads what is missing. Raises CheckpointError for a model that cannot be served."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.target = describe(open_checkpoint(locate(config.model)))
        path = locate(config.model_draft) if config.model_draft else None
        self.draft = describe_drafter(self.target, path, config.spec_type, config.spec_draft_window)
        self.spec_type = self.draft.spec_type if self.draft else config.spec_type or "none"
        self._draft_length = self._check_draft_length()
        if config.spec_draft_window and not (self.draft and self.draft.aux_layers):
            raise ConfigError(f"--spec-draft-window is for DFlash, DSpark and EAGLE-3 drafters, not {self.spec_type}")
        apart = config.device_draft or config.draft_inline or config.split_mode_draft != "auto"
        if apart and path and self.draft and self.draft.sharded:
            flags = "--device-draft, --draft-inline and --split-mode-draft"
            raise ConfigError(f"this drafter is split with the target and runs in its ranks, so {flags} do not apply")

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.target.checkpoint, *([self.draft.architecture.checkpoint] if self.draft else [])]

    def under(self, config: Config) -> "Models":
        """The same files, to be placed by other settings."""
        other = copy.copy(self)
        other._config = config
        return other

    def load_text(self) -> Text:
        """Takes a second or two, and refuses a drafter whose vocabulary differs."""
        tokenizer = load_tokenizer(self.target.checkpoint)
        if self.draft and self._config.model_draft:
            checkpoint = self.draft.architecture.checkpoint
            # A drafter that reads features is published without a tokenizer, and gains the target's in a GGUF.
            if not self.draft.encoder or "tokenizer.ggml.tokens" in checkpoint.metadata:
                check_same_vocabulary(tokenizer, load_tokenizer(checkpoint))
        return Text(tokenizer, load_template(self.target.checkpoint, tokenizer))

    def plan(self, budgets: Sequence[DeviceBudget]) -> Plan:
        config, kind = self._config, budgets[0].kind
        budgets = allowed_offers(config, budgets)
        plan = self._plan_with(self._limits(kind), budgets)
        if not config.parallel and kind == "cuda":
            plan = self._with_more_slots(plan, budgets)
        if plan.engine_config.snapshots and config.ctx_checkpoints is None:
            limits = replace(plan.engine_config, snapshots=default_snapshots(plan, budgets))
            plan = self._plan_with(limits, budgets) if kind == "cpu" else replace(plan, engine_config=limits)
        check_host_memory(plan, budgets)
        return plan

    def _with_more_slots(self, fewest: Plan, budgets: Sequence[DeviceBudget]) -> Plan:
        """Large cards get the most slots that keep the layout and most of the context."""
        sizes = [budget.usable_bytes for budget in budgets if not budget.draft_only]
        if min([*sizes, *(self._config.device_memory or ())]) < _LARGE_CARD_BYTES:
            return fewest
        for parallel in _MORE_SLOTS:
            with contextlib.suppress(PlanRefused):
                plan = self._plan_with(replace(fewest.engine_config, parallel=parallel), budgets)
                same_layout = [tier.devices for tier in plan.tiers] == [tier.devices for tier in fewest.tiers]
                if same_layout and plan.ctx_size >= _KEPT_CONTEXT * fewest.ctx_size:
                    return plan
        return fewest

    def _plan_with(self, limits: EngineConfig, budgets: Sequence[DeviceBudget]) -> Plan:
        config, kind = self._config, budgets[0].kind
        wishes = PlanOptions(
            engine_config=limits,
            spec_type=self.spec_type,
            split_mode=config.split_mode,
            tensor_parallel_size=config.tier_width,
            tensor_split=config.tensor_split,
            ctx_size=config.ctx_size or None,
            max_model_len=config.max_model_len,
            device_memory=caps[0] if (caps := memory_caps(config, budgets)) and len(caps) == 1 else caps,
            device_draft=config.device_draft,
            draft_inline=config.draft_inline,
            split_mode_draft=config.split_mode_draft,
            shared_head=config.shared_head,
            dense_weights=config.dense_weights,
        )
        return make_plan(*footprints(self.target, self.draft, kind, limits), budgets, wishes)

    def _check_draft_length(self) -> int:
        """As in llama.cpp, a length beyond the drafter's block is cut down to it."""
        config, draft = self._config, self.draft
        usual = draft.default_length if draft else _NGRAM_LENGTH * (self.spec_type == "ngram")
        length = config.spec_draft_n_max or max(usual, config.spec_draft_n_min)
        length = min(length, draft.max_length) if draft and draft.max_length else length
        if config.spec_synth_len and config.spec_synth_len > length + 1:
            raise ConfigError(f"--spec-synth-len is at most {length + 1}: the drafted tokens and one more")
        return length

    def _limits(self, kind: DeviceKind) -> EngineConfig:
        """Slots and checkpoints that the flags leave open start at their fewest, and `plan` raises them."""
        config, draft = self._config, self.draft
        if kind == "cuda" and config.cache_type == "f32":
            raise ConfigError(f"the {config.cache_type} cache is for CPU workers only; GPUs take f16, q8_0 or q4_0")
        keeps_state = self.target.keeps_state or bool(draft and draft.keeps_state)
        checkpoints = 1 if config.ctx_checkpoints is None else config.ctx_checkpoints
        reuse_prefixes = not config.no_cache_prompt and (checkpoints > 0 or not keeps_state)
        return EngineConfig(
            parallel=config.parallel or _FEWEST_SLOTS,
            prefill_chunk=config.ubatch_size or _PREFILL_CHUNKS[kind],
            draft_max=self._draft_length,
            draft_min=min(config.spec_draft_n_min, self._draft_length),
            adaptive=config.spec_draft_n_min < self._draft_length,
            draft_window=config.spec_draft_window,
            aux_layers=draft.aux_layers if draft else (),
            cache_type=config.cache_type,
            reuse_prefixes=reuse_prefixes,
            snapshots=checkpoints if reuse_prefixes and keeps_state else 0,
            eager=config.enforce_eager,
            synthetic_length=config.spec_synth_len,
        )
