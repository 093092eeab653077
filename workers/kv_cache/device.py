"""The tensors in which a model remembers its sequences. The host decides which pages and slots are in use."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from tandem.kernels.batch import PAGE_TOKENS, Batch
from tandem.kernels.ops.attention.kv_cache import CACHE_TYPES
from tandem.placement.schema.footprint import ShardAxis
from tandem.placement.schema.plan import EngineConfig
from tandem.workers.kv_cache.sliding_window import SlidingWindowTable


class KVCache:
    """Allocates and lists every paged cache and per-slot state of one model on one rank."""

    def __init__(self, config: EngineConfig, num_tokens: int, device: torch.device, identity: bytes = b"") -> None:
        self.identity = identity  # The disk cache finds this model's files under it.
        self.config, self.cache_type = config, CACHE_TYPES[config.cache_type]
        self.paged: list[Tensor] = []  # Each is [pages, ...], and the page table addresses it.
        self.states: list[Tensor] = []  # Each is [slots, ...]. A snapshot copies one slot's part of them all.
        self.replays: list[Callable[[Batch], None]] = []  # `LongSpanReplay` calls one for each recurrent layer.
        # A layer that reads another layer's keys and values finds them here, under that layer's heads.
        self.attention: dict[ShardAxis, tuple[Tensor, SlidingWindowTable | None]] = {}
        self._num_pages, self._device = num_tokens // PAGE_TOKENS, device
        self._window_tables: dict[int, SlidingWindowTable] = {}

    def add_paged(self, page_shape: tuple[int, ...]) -> Tensor:
        """Allocate [pages, *page_shape] in the cache's dtype."""
        self.paged.append(torch.zeros(self._num_pages, *page_shape, dtype=self.cache_type.dtype, device=self._device))
        return self.paged[-1]

    def add_state(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocate state whose first dimension is the slot, such as a recurrent layer's."""
        state = torch.zeros(shape, dtype=dtype, device=self._device)
        if state.numel():
            self.states.append(state)
        return state

    def add_attention(self, axis: ShardAxis, kv_heads: int, head_dim: int) -> None:
        """Allocate the keys and values of a full attention layer."""
        self.paged.append(self.cache_type.zeros(self._num_pages, kv_heads, head_dim, self._device))
        self.attention[axis] = self.paged[-1], None

    def add_sliding_window(self, axis: ShardAxis, kv_heads: int, head_dim: int, ring: int, spare: int) -> None:
        """Allocate a sliding-window layer's keys and values: `ring` pages for each slot, then `spare` shared pages."""
        slots = self.config.parallel
        cache = self.cache_type.zeros(slots * ring + spare, kv_heads, head_dim, self._device)
        self.states.append(cache[: slots * ring].unflatten(0, (slots, ring)))
        if ring not in self._window_tables:
            self._window_tables[ring] = SlidingWindowTable(slots, ring, self._num_pages, self._device)
        self.attention[axis] = cache, self._window_tables[ring]

    def for_drafter(self) -> "KVCache":
        """Return an empty cache for a drafter in the same rank, whose layers may read this one's attention layers."""
        other = copy.copy(self)
        other.paged, other.states, other.identity = [], [], self.identity + b"drafter"
        return other

    def on(self, device: torch.device) -> "KVCache":
        """Return a view that allocates on another device and adds its tensors to this cache's lists."""
        view = copy.copy(self)
        view._device, view._window_tables = device, {}
        return view
