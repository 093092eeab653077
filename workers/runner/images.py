"""The images of a step on one rank: their embeddings, and the positions of their tokens."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.batch import Batch
from tandem.kernels.ops.attention.check import check_attention, check_last_visible, check_mrope
from tandem.kernels.ops.check import Check
from tandem.placement.schema.plan import Plan
from tandem.workers.checkpoint.base import CheckpointError
from tandem.workers.device.devices import check_kernels
from tandem.workers.device.heartbeat import HEARTBEAT
from tandem.workers.distributed.collectives import Collectives
from tandem.workers.models.architecture import Architecture
from tandem.workers.protocol.images import Image, PromptImage, SpanImages
from tandem.workers.protocol.step import Step, TokenSpan
from tandem.workers.runner.transfers import upload
from tandem.workers.vision import positions
from tandem.workers.vision.registry import describe_tower
from tandem.workers.vision.weights import COMPUTE_TYPES


class ImageInputs:
    """Every rank of a model with a vision tower has one. One rank of the first tier holds the tower's weights."""

    def __init__(
        self, plan: Plan, rank: int, target: Architecture, kernels: Kernels[Any], collectives: Collectives
    ) -> None:
        config, vision = plan.engine_config, plan.engine_config.vision
        assert vision
        if not (tower := describe_tower(Path(vision.mmproj), target)):
            raise CheckpointError(f"{vision.mmproj} no longer holds a vision tower")
        self._tower, self._vision, self._collectives, self._device = tower, vision, collectives, kernels.device
        self._longest_span = min(config.prefill_chunk, plan.max_model_len)
        check_kernels(kernels, self._checks(target.checks(config)))
        self._holds_tower, self._dtype = bool(plan.shards[rank].tower_bytes), COMPUTE_TYPES[kernels.device.type]
        self._offsets = [0] * (config.parallel + 1)
        self._rope_offsets = torch.zeros(len(self._offsets), dtype=torch.int32, device=kernels.device)
        self._spans: Sequence[TokenSpan] = ()  # These are the latest prefill step's, if any of them has images.
        self._fields: dict[str, Any] = {}
        self._rows: list[tuple[int, Tensor]] = []  # Each run of image rows has its index in that step.

    def load(self) -> None:
        if self._holds_tower:
            self._weights = self._tower.load(self._device, self._vision.max_tokens)
            shape = self._vision.cache_rows, self._tower.output_size
            self._cache = torch.zeros(shape, dtype=self._dtype, device=self._device)

    def prepare(self, spans: Sequence[TokenSpan]) -> None:
        """Take the spans of a prefill step. A sequence's last one sets the RoPE offset of its decode steps."""
        self._spans, self._fields, self._rows = spans if any(span.images for span in spans) else (), {}, []
        if self._tower.uses_mrope:
            for span in spans:
                if self._offsets[span.slot] != (offset := positions.rope_offset(span)):
                    self._offsets[span.slot] = offset
                    upload(self._offsets, self._rope_offsets)
            if self._spans:
                self._fields["rope_positions"] = self._for_each_token(positions.rope_positions)
        if self._vision.bidirectional and any(span.images and span.images.images for span in spans):
            self._fields["last_visible"] = self._for_each_token(positions.last_visible)

    def for_pass(self, batch: Batch) -> tuple[Batch, Callable[[Tensor], None] | None]:
        """Return the batch with the positions that images have changed, and `Model.embed`'s `add_images`.

        The batch is a decode step's, or the prepared step's.
        """
        if batch.invariant:
            return replace(batch, rope_offsets=self._rope_offsets) if self._tower.uses_mrope else batch, None
        return (replace(batch, **self._fields), self._overwrite) if self._spans else (batch, None)

    def encode(self, pause: Callable[[], None] | None) -> None:
        """Give every rank of the first tier the prepared step's image rows. All of those ranks must call this."""
        first = 0
        for span in self._spans:
            for each, cache_row in zip(span.images.images, span.images.cache_rows, strict=True) if span.images else ():
                if each.image.pixels:
                    self._run_tower(each.image, cache_row, pause)
                start, end = max(each.start, span.start), min(each.end, span.end)
                self._rows.append((first + start - span.start, self._read(cache_row + start - each.start, end - start)))
            first += len(span.tokens)

    def warm_up_steps(self) -> Iterator[Step]:
        """Yield prefills of several lengths with the largest image, which the first of them encodes."""
        if self._device.type != "cuda":
            return
        rows = math.isqrt(tokens := self._vision.max_tokens)
        image = Image(rows, tokens // rows, b"", bytes(3 * rows * (tokens // rows) * self._vision.token_side**2))
        for length in sorted({min(n, self._longest_span) for n in (9, 17, 33, 200, self._longest_span)} - {1}):
            images = SpanImages(0, [PromptImage(1, image)], [0])
            yield Step(prefill=True, spans=[TokenSpan(0, 0, [0] * length, images=images)])
            image = image.without_pixels()

    def _overwrite(self, embeddings: Tensor) -> None:
        for first, rows in self._rows:
            embeddings[first : first + len(rows)] = rows

    def _run_tower(self, image: Image, cache_row: int, pause: Callable[[], None] | None) -> None:
        def after_block() -> None:
            # This keeps the ranks in step, so that the leader's clock and each rank's heartbeat follow the tower.
            self._collectives.all_reduce(torch.zeros(1, self._tower.output_size, device=self._device), False)
            HEARTBEAT.mark(image.num_tokens)
            if pause:
                pause()

        if not self._holds_tower:
            for _ in range(self._tower.blocks):
                after_block()
            return
        side = self._vision.token_side
        pixels = torch.empty(image.rows * side, image.columns * side, 3, dtype=torch.uint8, device=self._device)
        upload(np.frombuffer(bytearray(image.pixels), np.uint8).reshape(pixels.shape), pixels)
        self._cache[cache_row : cache_row + image.num_tokens] = self._tower.encode(self._weights, pixels, after_block)

    def _read(self, cache_row: int, count: int) -> Tensor:
        """Return a copy of these rows of the encoder cache. The ranks that lack the tower add zeros to it."""
        rows = torch.zeros(count, self._tower.output_size, device=self._device)
        if self._holds_tower:
            rows.copy_(self._cache[cache_row : cache_row + count])
        return self._collectives.all_reduce(rows, False).to(self._dtype)

    def _for_each_token(self, values_of: Callable[[TokenSpan], np.ndarray]) -> Tensor:
        values = np.concatenate([values_of(span) for span in self._spans])
        return upload(values, torch.empty(values.shape, dtype=torch.int32, device=self._device))

    def _checks(self, text_checks: Sequence[Check]) -> Iterator[Check]:
        for head_dim, _, cache_type, mask, *_ in (
            each.arguments for each in text_checks if each.function is check_attention
        ):
            if self._tower.uses_mrope:
                yield Check(check_mrope, (head_dim, cache_type))
            if self._vision.bidirectional and mask.window:
                yield Check(check_last_visible, (head_dim, cache_type, mask))
