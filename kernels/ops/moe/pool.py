"""A cache on the device for experts whose weights are in host memory. This version is plain torch.

Eviction weighs recency and frequency, as LRFU does. An expert has the same bytes in every slot, so what the pool
holds changes no result.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tandem.kernels.ops.matmul.interface import MAX_ROUTER_ROWS

# A slot's stamp is 0 while it is empty, this after a prefill has filled it, and later its expert's stamp.
COLD = 1
_ABSENT = 1 << 41  # An extra slot has this stamp while it has no memory, so it is never chosen.
# A refresh moves an expert's stamp an eighth of the way to 32 steps ahead of the clock, and at least to the clock.
# An expert in steady use therefore outlasts one that was used once, by up to 32 steps.
LEAD_STEPS, LEAD_SHIFT = 32, 3
# A refreshed expert is evicted last for this many steps. Otherwise a small pool would miss more than LRU does.
RECENT_STEPS = 2

# Decode refreshes the experts that it uses, and counts them. "keep" only refreshes them, and a prefill does neither.
Use = Literal["prefill", "decode", "keep"]


@dataclass(frozen=True, eq=False)
class PooledLayer:
    """One layer's experts in a pool."""

    pool: "ExpertPool"
    index: int
    local: range
    stored: Sequence[Tensor]  # gate, up and down: uint8 [local experts, bytes] in host memory that the device can read
    slots: Tensor  # int32 [local experts]. It has each expert's slot, or -1.
    prefetch_tokens: int  # A prefill of this many tokens is expected to use nearly every expert.

    def fetch(self, expert_ids: Tensor, decode: bool, copy: bool = True) -> None:
        """Bring the routed experts into the pool. A long prefill also starts to copy the next layer.

        A long prefill takes the whole layer, so that the step's later parts need no copy and wait for none.
        Without `copy`, a decode step only gets the slots, and the caller fills them.
        """
        pool = self.pool
        if not decode and pool.whole and pool.whole[0] is self:
            pool.whole = self, expert_ids
            return
        if pool.whole or not decode:
            pool.wait()
        is_long = not decode and len(expert_ids) >= self.prefetch_tokens
        pool.assign(self, None if is_long else expert_ids, "decode" if decode else "prefill")
        if copy:
            pool.copy(self)
        if not is_long:
            return
        pool.whole = self, expert_ids
        if self is not pool.layers[-1]:
            pool.prefetch(pool.layers[self.index + 1], self)

    @functools.cached_property
    def cached(self) -> Sequence[Tensor]:
        """The first slot's gate, up and down. Kernels add a slot's offset to their addresses."""
        return self.in_slot(0)

    def in_slot(self, slot: int) -> Sequence[Tensor]:
        """Return a slot's gate, up and down, with this layer's sizes."""
        sizes = [each.shape[1] for each in self.stored]
        return self.pool.slot(slot)[: sum(sizes)].split(sizes)

    def for_tuning(self) -> "PooledLayer":
        """Map every expert to one that `add` has cached. This is valid until the first `fetch`."""
        filled = self.slots[self.slots >= 0]
        return replace(self, slots=filled.repeat(-(-len(self.local) // len(filled)))[: len(self.local)])


class ExpertPool:
    """Slots of equal size that all layers share. There must be enough for any two layers, and one for each layer.

    `extend` adds up to `extra` more slots in other memory, until `shrink`.
    """

    def __init__(self, slots: int, slot_bytes: int, layers: int, device: torch.device, extra: int = 0) -> None:
        self.layers: list[PooledLayer] = []
        self.data = torch.empty(slots, slot_bytes, dtype=torch.uint8, device=device)
        self.offsets = torch.arange(slots + extra, device=device) * slot_bytes  # These count bytes from `data`.
        self.extra_slots: list[Tensor] | None = None
        self._slots = torch.full((layers, MAX_ROUTER_ROWS), -1, dtype=torch.int32, device=device)
        self._owners = self._slots.new_full((slots + extra,), -1)  # Each is an index into the flattened `_slots`.
        self._stamps = torch.zeros_like(self.offsets)
        self._stamps[slots:] = _ABSENT
        self._expert_stamps = torch.zeros_like(self._slots, dtype=torch.int64)  # They outlive an eviction.
        self._recent_until = torch.zeros_like(self._stamps)
        self._lead, self._recent = LEAD_STEPS * layers, RECENT_STEPS * layers  # The clock ticks once for each layer.
        # These are the clock, the hits and the misses of decode, and the experts that any step has copied.
        self._counters = torch.tensor([COLD, 0, 0, 0], device=device)
        self._copies = self._slots.new_zeros(1 + 2 * MAX_ROUTER_ROWS)  # A count is followed by (expert, slot) pairs.
        # Each miss, and the last layer, repeats the three counts here, so the host reads them without synchronising.
        self._report = torch.zeros(3, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._prefetching: PooledLayer | None = None
        self.whole: tuple[PooledLayer, Tensor] | None = None  # A long prefill's running layer, and its latest routes.

    def add(self, stored: Sequence[Tensor], local: range, prefetch_tokens: int) -> PooledLayer:
        """Add the next layer of the forward pass, and fill its share of the slots with its first experts."""
        index, sizes, (slots, slot_bytes) = len(self.layers), [each.shape[1] for each in stored], self.data.shape
        together = len(local) + sum(len(each.local) for each in self.layers[-1:])
        if slots < max(together, len(self._slots)) or sum(sizes) > slot_bytes:
            raise ValueError(f"{slots} slots of {slot_bytes} bytes are too small a pool for layer {index}")
        layer = PooledLayer(self, index, local, stored, self._slots[index, : len(local)], prefetch_tokens)
        self.layers.append(layer)
        self.assign(layer, self._slots.new_tensor(local[: slots // len(self._slots)]), "prefill")
        self.copy(layer)
        return layer

    def slot(self, index: int) -> Tensor:
        return self.data[index] if index < len(self.data) else (self.extra_slots or [])[index - len(self.data)]

    def extend(self, blocks: Sequence[Tensor]) -> None:
        """Divide blocks of uint8 into empty slots. Captured graphs use them too."""
        first, size = self.data.shape
        rows = [row for block in blocks for row in block[: len(block) // size * size].view(-1, size)]
        self.extra_slots = rows = rows[: len(self.offsets) - first]
        offsets = torch.tensor([row.data_ptr() - self.data.data_ptr() for row in rows], dtype=torch.int64)
        self.offsets[first : first + len(rows)].copy_(offsets, non_blocking=True)
        self._stamps[first : first + len(rows)] = 0

    def shrink(self) -> None:
        """Release the extra slots. Their experts replace those that the other slots would evict sooner.

        This waits for the device.
        """
        rows, self.extra_slots, first = self.extra_slots, None, len(self.data)
        if not rows:
            return
        ages = self._ages(int(self._counters[0]) + 1)[: first + len(rows)].cpu()
        dropped, kept = ages.argsort(stable=True).split([len(rows), first])
        freed, moved = dropped[dropped < first], kept[kept >= first]
        for target, source in zip(freed.tolist(), moved.tolist(), strict=True):
            self.data[target].copy_(rows[source - first])
        freed, moved = freed.to(self.data.device), moved.to(self.data.device)
        for each, absent in ((self._owners, -1), (self._stamps, _ABSENT), (self._recent_until, 0)):
            each[freed], each[first:] = each[moved], absent
        (filled,) = (self._owners >= 0).nonzero().unbind(1)
        self._slots.fill_(-1).view(-1)[self._owners[filled].long()] = filled.int()

    def counts(self) -> tuple[int, int]:
        """Return how often a decode step has found an expert in the pool, and how often not. Any thread may ask."""
        hits, misses, _ = self._report.tolist()
        return hits, misses

    def reset_counts(self) -> None:
        """Forget the hits and misses so far. This waits for the device."""
        self._counters[1:3] = 0
        self._report.copy_(self._counters[1:])

    def copied(self) -> int:
        """Return how many copies the device has begun. Any thread may ask, also while a CUDA graph runs."""
        return int(self._report[2])

    def prefetch(self, layer: PooledLayer, running: PooledLayer) -> None:
        """Start to copy all missing experts of a layer, on a GPU's second stream. `running` keeps its slots."""
        self.assign(layer, None, "prefill", running)
        self._prefetching = layer
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self.data.device))
            with torch.cuda.stream(self._stream):
                self.copy(layer)

    def wait(self) -> None:
        """End a long prefill's layer, and wait for the prefetch. A graph cannot, so call this before a decode step.

        The experts that a prefill copies are evicted first. A long one keeps those of its last tokens, because the
        prompt's next chunk and the reply will use many of them again.
        """
        layer, self._prefetching = self._prefetching, None
        if layer and self._stream:
            torch.cuda.current_stream(self.data.device).wait_stream(self._stream)
        elif layer:
            self.copy(layer)
        if self.whole:
            (layer, expert_ids), self.whole = self.whole, None
            last = max(len(self.data) // len(self.layers) // expert_ids.shape[1], 1)  # They fit in the layer's share.
            self.assign(layer, expert_ids[-last:], "keep")
            self.copy(layer)

    def assign(self, layer: PooledLayer, expert_ids: Tensor | None, use: Use, kept: PooledLayer | None = None) -> None:
        """Give a slot to each of these experts, or to all, and list those that `copy` must bring.

        Missing experts, in order, take the slots with the lowest stamps, and recent ones after all others. A tie goes
        to the first slot.
        A prefetch, which names the `kept` layer, takes later layers' refreshed slots last. It would copy them again.
        """
        count = len(layer.local)
        needed = torch.arange(count) if expert_ids is None else expert_ids.unique().long() - layer.local.start
        needed = needed[(needed >= 0) & (needed < count)]
        slots = layer.slots[needed].long()
        missing, hit = needed[slots < 0], slots[slots >= 0]
        if use == "decode":
            self._counters[1:3] += torch.tensor([len(hit), len(missing)])
        stamps, now = self._expert_stamps[layer.index], int(self._counters[0]) + 1
        if use != "prefill":
            self._counters[0], last = now, stamps[needed]
            stamps[needed] = (last + ((now + self._lead - last) >> LEAD_SHIFT)).clamp(min=now)
            self._stamps[hit], self._recent_until[hit] = stamps[needed[slots >= 0]], now + self._recent
        self._counters[3] += len(missing)
        self._copies[0] = len(missing)
        if len(missing) or self._is_last(layer):
            self._report.copy_(self._counters[1:])
        if not len(missing):
            return
        in_use = torch.cat([hit, kept.slots[kept.slots >= 0].long()]) if kept else hit
        later = (self._owners // MAX_ROUTER_ROWS > layer.index) & (self._stamps > COLD) & bool(kept)
        ages = self._ages(now) + (later.long() << 40)
        victims = ages.index_fill(0, in_use, torch.iinfo(torch.int64).max).argsort(stable=True)[: len(missing)]
        evicted = self._owners[victims]
        self._slots.view(-1)[evicted[evicted >= 0]] = -1
        layer.slots[missing], self._owners[victims] = victims.int(), (layer.index * MAX_ROUTER_ROWS + missing).int()
        self._stamps[victims] = COLD if use == "prefill" else stamps[missing]
        self._recent_until[victims] = 0 if use == "prefill" else now + self._recent
        self._copies[1 : 1 + 2 * len(missing)] = torch.stack([missing, victims], 1).flatten()

    def copy(self, layer: PooledLayer) -> None:
        """Copy the experts that the latest `assign` has listed."""
        for expert, slot in self._copies[1 : 1 + 2 * int(self._copies[0])].view(-1, 2).tolist():
            for stored, cached in zip(layer.stored, layer.in_slot(slot), strict=True):
                cached.copy_(stored[expert])

    def _ages(self, now: int) -> Tensor:
        """Return a key for each slot. The lowest is evicted first."""
        return self._stamps + ((self._recent_until > now).long() << 39)

    def _is_last(self, layer: PooledLayer) -> bool:
        return layer.index == len(self._slots) - 1
