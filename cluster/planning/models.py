"""Opens the target and draft models that the settings name, and plans them. It reads no weights and needs no Ray."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from tandem.cluster.config import Config
from tandem.cluster.errors import ConfigError
from tandem.cluster.planning.cache_type import cache_type_for
from tandem.cluster.planning.desktop import plan_beside_desktop
from tandem.cluster.planning.device_limits import allowed_budgets, memory_caps
from tandem.cluster.planning.host_experts import (
    cpu_moe_layers,
    gpu_moe_layers,
    may_move_experts,
    warn_of_unmoved_weights,
)
from tandem.cluster.planning.ollama_layers import warn_of_unused_layers
from tandem.cluster.planning.remedies import config_changes
from tandem.cluster.planning.vision import Vision, open_vision, plan_with_vision
from tandem.cluster.text.chat.template import ChatTemplate, load_template
from tandem.cluster.text.tokenizer.tokenizer import Tokenizer, check_same_vocabulary, load_tokenizer
from tandem.kernels.batch import PAGE_TOKENS
from tandem.kernels.quant.formats import DeviceKind
from tandem.placement.memory.context import FIT_CTX_SIZE
from tandem.placement.planner.host_pages import host_pages
from tandem.placement.planner.planner import has_plan, make_plan
from tandem.placement.planner.snapshots import check_host_memory, default_snapshots
from tandem.placement.schema.devices import GIB, DeviceBudget
from tandem.placement.schema.footprint import Footprint
from tandem.placement.schema.options import DoesNotFit, PlanOptions, PlanRefused
from tandem.placement.schema.plan import EngineConfig, Plan
from tandem.workers.checkpoint.base import Checkpoint, CheckpointError
from tandem.workers.checkpoint.rope_overrides import with_rope
from tandem.workers.checkpoint.schemes.config import stored_method
from tandem.workers.draft_models.footprint import footprints
from tandem.workers.draft_models.registry import describe_drafter
from tandem.workers.models.registry import describe
from tandem.workers.sources.header_copies import HeaderCopies
from tandem.workers.sources.locate import locate_models
from tandem.workers.sources.opening import open_checkpoint
from tandem.workers.vision.footprint import vision_config, with_tower

_LARGE_GPU_BYTES = 30 * GIB  # An idle 32 GiB GPU has at least this much free.
_ALL_REDUCE_PRECISIONS = {"cuda": "bf16", "cpu": "f32"}
_PREFILL_CHUNKS = {"cuda": 2048, "cpu": 256}
# An int8 prefill quantises the weights once for each chunk, so GPUs of this size take longer chunks. A pipeline
# does not, because it overlaps chunks and cannot pause them.
_LONG_CHUNK_GPU_BYTES, _LONG_CHUNK = 60 * GIB, 8192
# A shorter chunk's smaller scratch can keep a tensor split balanced. Each is tried only below this balanced context.
_SHORT_CHUNKS = {1024: 131_072, 512: 32_768}
_HOST_CHUNKS = (8192, 4096)  # Each chunk copies nearly all of the host experts that the pool lacks.
_NGRAM_LENGTH, _LOOKUP_LENGTH = 7, 32
_CACHE_DISK_BYTES = 32 * GIB
_MIN_SLOTS, _MORE_SLOTS = 4, (32, 16, 8)
_KEPT_CONTEXT = 0.8  # A longer chunk and more slots must each leave this fraction of the context and the pool.
_KEPT_POOL_IN_PREFILL = 0.5  # A longer chunk's scratch memory may take the rest, since decode gets it back.


class Models:
    """The target model and its drafter, as their headers describe them.

    The constructor downloads missing files, or with `headers` only their headers. It raises CheckpointError for a model
    that cannot be served.
    """

    def __init__(self, config: Config, headers: HeaderCopies | None = None) -> None:
        model, path = locate_models(config.model, config.model_draft, config.spec_type, headers, config.finds_mmproj)
        self._config, self.draft_path = config, path
        self.target = describe(with_rope(open_checkpoint(model), config.rope_overrides))
        _check_quantization(config.quantization, self.target.checkpoint)
        self._cache_type = cache_type_for(config, self.target)
        warn_of_unused_layers(config, self.target.checkpoint)
        warn_of_unmoved_weights(config, self.target)
        self.vision = open_vision(config, self.target, headers, lambda: self._tokenizer)
        self.draft = describe_drafter(self.target, path, config.spec_type, config.spec_draft_window)
        self.spec_type = self.draft.spec_type if self.draft else config.spec_type or "none"
        self._draft_length = self._check_draft_length()
        if config.spec_draft_window and not (self.draft and self.draft.aux_layers):
            raise ConfigError(f"--spec-draft-window is for DFlash, DSpark and EAGLE-3 drafters, not {self.spec_type}")
        apart = config.device_draft or config.draft_inline or config.split_mode_draft != "auto"
        if apart and (path or config.device_draft or config.draft_inline) and self.draft and self.draft.sharded:
            flags = "--device-draft, --draft-inline and --split-mode-draft"
            raise ConfigError(f"this drafter is split with the target and runs in its ranks, so {flags} do not apply")

    @property
    def checkpoints(self) -> list[Checkpoint]:
        towers = [self.vision.tower.checkpoint] if self.vision else []
        return [self.target.checkpoint, *([self.draft.architecture.checkpoint] if self.draft else []), *towers]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.target.checkpoint)

    def with_config(self, config: Config) -> "Models":
        """Return the same models, to be planned with other settings."""
        other = copy.copy(self)
        other._config = config
        if config.cache_type != self._config.cache_type:
            other._cache_type = cache_type_for(config, self.target)
        return other

    def load_text(self) -> tuple[Tokenizer, ChatTemplate | None]:
        """Return the target's tokenizer and its own chat template. A drafter with another vocabulary is refused."""
        tokenizer = self._tokenizer
        if self.draft and self.draft_path:
            checkpoint = self.draft.architecture.checkpoint
            # A hidden-state drafter is published without a tokenizer, but its GGUF gets the target's.
            if not self.draft.encoder or "tokenizer.ggml.tokens" in checkpoint.metadata:
                check_same_vocabulary(tokenizer, load_tokenizer(checkpoint))
        return tokenizer, load_template(self.target.checkpoint, tokenizer)

    def plan(self, budgets: Sequence[DeviceBudget]) -> Plan:
        """Plan the models on these devices. The chunk, slot and snapshot counts that no flag sets are chosen here."""

        def plan(vision: Vision | None) -> Plan:
            other = copy.copy(self)
            other.vision = vision
            return plan_beside_desktop(self._config, budgets, other._plan)

        return plan_with_vision(self.vision, plan)

    def _plan(self, budgets: Sequence[DeviceBudget]) -> Plan:
        config, kind = self._config, budgets[0].kind
        budgets = allowed_budgets(config, budgets)
        try:
            plan = self._plan_with(self._engine_config(kind), budgets)
        except DoesNotFit as refusal:
            remedies = [*refusal.remedies, *self._remedies(budgets)] or list(self._paired_remedies(budgets))
            raise DoesNotFit(refusal.shortage, remedies, refusal.otherwise) from None
        if config.ctx_size == 0 and not config.fit_ctx and plan.host_expert_layers:  # llama.cpp takes 0 as full length.
            length = config.max_model_len or self.target.max_positions
            return self.with_config(config.model_copy(update={"fit_ctx": length}))._plan(budgets)
        sizes = [budget.usable_bytes for budget in budgets if not budget.draft_only]
        gpu_bytes = min([*sizes, *(config.device_memory or ())]) if kind == "cuda" else 0
        if not config.ubatch_size and kind == "cuda" and plan.host_expert_layers:
            chunks = [replace(plan.engine_config, prefill_chunk=n) for n in _HOST_CHUNKS]
            plan = self._enlarged(plan, budgets, chunks, _KEPT_POOL_IN_PREFILL)
        elif not config.ubatch_size and gpu_bytes >= _LONG_CHUNK_GPU_BYTES and len(plan.tiers) == 1:
            plan = self._enlarged(plan, budgets, [replace(plan.engine_config, prefill_chunk=_LONG_CHUNK)])
        if not config.ubatch_size and kind == "cuda" and not plan.host_expert_layers:
            plan = self._rebalanced(plan, budgets)
        if not config.parallel and gpu_bytes >= _LARGE_GPU_BYTES:
            plan = self._enlarged(plan, budgets, [replace(plan.engine_config, parallel=n) for n in _MORE_SLOTS])
        if plan.engine_config.snapshots and config.ctx_checkpoints is None:
            engine_config = replace(plan.engine_config, snapshots=default_snapshots(plan, budgets))
            plan = (
                self._plan_with(engine_config, budgets) if kind == "cpu" else replace(plan, engine_config=engine_config)
            )
        check_host_memory(plan, budgets)
        pages = host_pages(plan, budgets, None if config.cache_ram is None else config.cache_ram << 20, PAGE_TOKENS)
        return replace(plan, engine_config=replace(plan.engine_config, host_pages=pages))

    def _remedies(self, budgets: Sequence[DeviceBudget]) -> Iterator[str]:
        """Yield the changes that fit, among those that the planner cannot try because they change its inputs."""
        for words, other in self._changed():
            with contextlib.suppress(ConfigError, CheckpointError):  # Another flag or the drafter may rule it out.
                if has_plan(*other._inputs(other._engine_config(budgets[0].kind), budgets)):
                    yield words

    def _paired_remedies(self, budgets: Sequence[DeviceBudget]) -> Iterator[str]:
        """Yield each of those changes that is not enough alone, with the planner's first remedy for what it leaves."""
        for words, other in self._changed():
            with contextlib.suppress(ConfigError, CheckpointError, PlanRefused):
                try:
                    other._plan_with(other._engine_config(budgets[0].kind), budgets)
                except DoesNotFit as refusal:
                    yield from (f"{remedy}, and {words}" for remedy in refusal.remedies[:1])

    def _changed(self) -> Iterator[tuple[str, "Models"]]:
        for words, config in config_changes(self._config, self.target):
            yield words, self.with_config(config)
        if self.draft and self.draft.sharded:
            alone = copy.copy(self)
            alone.draft, alone.spec_type, alone._draft_length = None, "none", 0
            flags = ["--spec-type"] * bool(self._config.spec_type) + ["-md"] * bool(self._config.model_draft)
            yield f"drop {' and '.join(flags)}", alone

    def _enlarged(
        self,
        base: Plan,
        budgets: Sequence[DeviceBudget],
        candidates: Sequence[EngineConfig],
        kept_pool: float = _KEPT_CONTEXT,
    ) -> Plan:
        """Return the plan of the first candidate that keeps the layout and most of the context, or else `base`."""
        least = max(_KEPT_CONTEXT * base.ctx_size, min(self._config.fit_ctx or FIT_CTX_SIZE, base.ctx_size))
        for engine_config in candidates:
            with contextlib.suppress(PlanRefused):
                plan = self._plan_with(engine_config, budgets)
                keeps_pool = _pool_bytes(plan) >= kept_pool * _pool_bytes(base)
                keeps_pool &= _decode_pool_bytes(plan) >= _KEPT_CONTEXT * _decode_pool_bytes(base)
                if _same_layout(plan, base) and keeps_pool and plan.ctx_size >= least:
                    return replace(plan, largest_ctx_size=self._largest_ctx_size(plan, base, budgets))
        return base

    def _largest_ctx_size(self, plan: Plan, base: Plan, budgets: Sequence[DeviceBudget]) -> int:
        """Return what the plan's split holds with the settings of `base`, which a larger `-c` brings back."""
        if plan.dense_weights == base.dense_weights:
            return base.largest_ctx_size
        alike = self.with_config(self._config.model_copy(update={"dense_weights": plan.dense_weights}))
        return alike._plan_with(base.engine_config, budgets).largest_ctx_size

    def _rebalanced(self, base: Plan, budgets: Sequence[DeviceBudget]) -> Plan:
        """If a balanced split lacks room for the context, return a plan with a shorter chunk that gives it much more.

        An uneven split slows both decode and prefill, and a shorter chunk only prefill.
        """
        config = self._config
        wanted = min(config.ctx_size or config.max_model_len or self.target.max_positions, base.largest_ctx_size)

        def held(plan: Plan) -> int:
            return min(plan.balanced_ctx_size or 0, wanted)

        best = base
        for chunk, enough in _SHORT_CHUNKS.items():
            if held(best) >= min(_KEPT_CONTEXT * wanted, enough):
                break
            with contextlib.suppress(PlanRefused):
                plan = self._plan_with(replace(base.engine_config, prefill_chunk=chunk), budgets)
                fits_when_asked = plan.ctx_size <= base.largest_ctx_size
                if _same_layout(plan, base) and fits_when_asked and held(best) < _KEPT_CONTEXT * held(plan):
                    best = plan
        # A context that `-c` asks for must fit with the first chunk size.
        return replace(best, largest_ctx_size=base.largest_ctx_size)

    def _plan_with(self, engine_config: EngineConfig, budgets: Sequence[DeviceBudget]) -> Plan:
        return make_plan(*self._inputs(engine_config, budgets))

    def _inputs(
        self, engine_config: EngineConfig, budgets: Sequence[DeviceBudget]
    ) -> tuple[Footprint, Footprint | None, Sequence[DeviceBudget], PlanOptions]:
        config, kind = self._config, budgets[0].kind
        options = PlanOptions(
            engine_config=engine_config,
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
            cpu_moe_layers=cpu_moe_layers(config, self.target),
            gpu_moe_layers=gpu_moe_layers(config, self.target),
            moe_cache_mib=config.moe_cache_mib,
            fit=may_move_experts(config, self.target),
            fit_target=config.fit_target,
            fit_ctx=config.fit_ctx,
        )
        target, draft = footprints(self.target, self.draft, kind, engine_config)
        target = with_tower(target, self.vision.tower if self.vision else None, kind, engine_config)
        return target, draft, budgets, options

    def _check_draft_length(self) -> int:
        """Return the maximum draft length. As in llama.cpp, it is clamped to the drafter's block size."""
        config, draft = self._config, self.draft
        default = draft.default_length if draft else _NGRAM_LENGTH * (self.spec_type == "ngram")
        length = config.spec_draft_n_max or max(default, config.spec_draft_n_min)
        length = min(length, draft.max_length) if draft and draft.max_length else length
        if config.spec_synth_len and config.spec_synth_len > length + 1:
            raise ConfigError(f"--spec-synth-len is at most {length + 1}: the drafted tokens and one more")
        return length

    def _lookup_length(self) -> int:
        """Return the maximum length of a copied draft. `--spec-draft-n-max` also limits those of the n-gram drafter."""
        config = self._config
        is_fixed = config.spec_draft_n_min >= self._draft_length
        if config.spec_lookup_n_max is None:
            return 0 if is_fixed or (self.spec_type == "ngram" and config.spec_draft_n_max) else _LOOKUP_LENGTH
        if is_fixed and config.spec_lookup_n_max:
            raise ConfigError("--spec-lookup-n-max does not apply when --spec-draft-n-min fixes the draft length")
        return config.spec_lookup_n_max

    def _engine_config(self, kind: DeviceKind) -> EngineConfig:
        """Return the engine's settings.

        Slot and snapshot counts that no flag sets start low, and `plan` raises them.
        """
        config, draft = self._config, self.draft
        if kind == "cuda" and config.cache_type == "f32":
            raise ConfigError(f"the {config.cache_type} cache is for CPU workers only; GPUs take f16, q8_0 or q4_0")
        keeps_state = self.target.keeps_state or bool(draft and draft.keeps_state)
        checkpoints = 1 if config.ctx_checkpoints is None else config.ctx_checkpoints
        reuse_prefixes = not config.no_cache_prompt and (checkpoints > 0 or not keeps_state)
        if config.cache_disk and not reuse_prefixes:
            flag = "--no-cache-prompt" if config.no_cache_prompt else "--ctx-checkpoints 0"
            raise ConfigError(f"--cache-disk needs the prefix cache, which {flag} turns off; drop one of them")
        return EngineConfig(
            parallel=config.parallel or _MIN_SLOTS,
            prefill_chunk=config.ubatch_size or max(_PREFILL_CHUNKS[kind], self.vision.min_chunk if self.vision else 1),
            draft_max=self._draft_length,
            lookup_max=self._lookup_length(),
            draft_min=min(config.spec_draft_n_min, self._draft_length),
            adaptive=config.spec_draft_n_min < self._draft_length,
            draft_window=config.spec_draft_window,
            aux_layers=draft.aux_layers if draft else (),
            cache_type=self._cache_type,
            reuse_prefixes=reuse_prefixes,
            snapshots=checkpoints if reuse_prefixes and keeps_state else 0,
            cache_disk=config.cache_disk,
            cache_disk_bytes=(config.cache_disk_size or _CACHE_DISK_BYTES) if config.cache_disk else 0,
            eager=config.enforce_eager,
            synthetic_length=config.spec_synth_len,
            int8_prefill=kind == "cuda" and config.prefill_precision == "int8",
            bf16_all_reduce=(config.all_reduce_precision or _ALL_REDUCE_PRECISIONS[kind]) == "bf16",
            decode_share=config.decode_share,
            rope=config.rope_overrides,
            vision=vision_config(self.vision.tower, self.vision.max_tokens) if self.vision else None,
        )


def _same_layout(one: Plan, other: Plan) -> bool:
    same_tiers = [tier.devices for tier in one.tiers] == [tier.devices for tier in other.tiers]
    return same_tiers and one.host_expert_layers == other.host_expert_layers


def _pool_bytes(plan: Plan) -> int:
    return sum(shard.pool_bytes for shard in plan.shards)


def _decode_pool_bytes(plan: Plan) -> int:
    """Between prefills, a pool also has most of the scratch memory."""
    return sum(shard.pool_bytes + shard.scratch_bytes for shard in plan.shards if shard.pool_bytes)


def _check_quantization(given: str | None, checkpoint: Checkpoint) -> None:
    """vLLM's names may add a kernel or an algorithm to the method's, as awq_marlin and modelopt_fp4 do."""
    if (name := (given or "none").lower().removeprefix("auto_")) == "none":
        return
    method = stored_method(checkpoint)
    if method not in (("awq", "gptq") if name in ("moe_wna16", "marlin") else (name.partition("_")[0],)):
        stored = f"stored as {method}" if method else "not quantised"
        raise ConfigError(f"--quantization {given}: weights are served as stored, and {checkpoint.path} is {stored}")
