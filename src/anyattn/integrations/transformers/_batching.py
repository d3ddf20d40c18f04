"""Continuous batching: attends to transformers' paged cache where it lies, request by request."""

from __future__ import annotations

import copy
import inspect
import warnings
from functools import cache, wraps
from typing import Any

import torch

from anyattn._api import paged_attention, varlen_attention
from anyattn._core.errors import UnsupportedError
from anyattn.integrations.transformers._private import implementation_of
from anyattn.integrations.transformers._stored import PagedStates
from anyattn.integrations.transformers._visibility import NAME

PAGED_NAME = f"paged|{NAME}"


class Requests:
    """One step's requests, as all the layers of one type see them."""

    def __init__(self, q_offsets: torch.Tensor, k_offsets: torch.Tensor, size: int | None) -> None:
        """`size` is that of a sliding window. A compiled step pads its tensors past the offsets."""
        self.q_offsets, self.k_offsets = q_offsets, k_offsets
        self.queries, self.keys = int(q_offsets[-1]), int(k_offsets[-1])
        self.window = None if size is None else (size - 1, None)
        self.awaits_attention = False
        self.block_table: torch.Tensor | None = None

    def find_pages(self, allocator: Any, given: dict[str, Any]) -> None:
        """Sets `block_table`, if the keys can be read in place. `given` are a layer's keywords."""
        # A window is a ring, in which several new tokens overwrite keys that the first one sees.
        self.slots = given["read_index"][allocator.index][: self.keys]
        if not len(self.slots) or (self.window and given["max_length_q"] > 1):
            return
        self.lengths, self.page_size = self.k_offsets.diff(), allocator.tokens_per_page
        if self.window:
            # The ring may start in the middle of a page, and lists a stand-in for the new token.
            new_slots = given["write_index"][allocator.index]
            self.slots = self.slots.masked_scatter(
                self.slots == allocator.sentinel_index, new_slots
            )
            self.page_size = 1
        firsts = torch.arange(0, int(self.lengths.max()), self.page_size, device=self.slots.device)
        entries = (self.k_offsets[:-1, None] + firsts).clamp(max=self.keys - 1)
        self.block_table = self.slots[entries] // self.page_size

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        refused: dict[str, Any],
        **options: Any,
    ) -> torch.Tensor:
        """Takes `(1, H, S, D)` tensors, and returns `(1, S, H, D)`."""
        for name, given in refused.items():
            if given is not None:
                raise _refusal(f"this model gives its attention `{name}`")
        self.awaits_attention = False
        q, padding = query[0].transpose(0, 1), query.shape[2] - self.queries
        if padding:
            q = q[: self.queries]
        out: torch.Tensor
        if type(key) is PagedStates and type(value) is PagedStates:
            assert self.block_table is not None
            cached = (key.pages, value.pages, self.block_table, self.lengths)
            out = paged_attention(q, *cached, cu_seqlens_q=self.q_offsets, causal=True, **options)
        else:
            k, v = (x[0, :, : self.keys].transpose(0, 1) for x in (key, value))
            offsets = (self.q_offsets, self.k_offsets)
            out = varlen_attention(q, k, v, *offsets, causal=True, window=self.window, **options)
        return (torch.nn.functional.pad(out, (0, 0, 0, 0, 0, padding)) if padding else out)[None]


def gathered(
    layer: Any, key: torch.Tensor, value: torch.Tensor, given: dict[str, Any]
) -> tuple[Requests, torch.Tensor, torch.Tensor]:
    """Older releases leave it to attention to update their paged cache, which gathers the keys."""
    paged, index = given["cache"], layer.layer_idx
    key, value = paged.update(key, value, index, given["read_index"], given["write_index"])
    size = paged.sliding_windows[index]  # It is 1 in a layer without a window.
    if isinstance(k_offsets := given["cu_seq_lens_k"], dict):
        k_offsets = k_offsets["sliding_attention" if size > 1 else "full_attention"]
    requests = Requests(given["cu_seq_lens_q"], k_offsets, size if size > 1 else None)
    return requests, key.transpose(0, 1)[None], value.transpose(0, 1)[None]


def _refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(f"continuous batching cannot run on {NAME}: {cause}; use generate()")


def _without_cuda_graphs(start: Any) -> Any:
    """transformers captures any attention that needs no mask, but `Requests` reads its offsets."""

    @wraps(start)
    def start_uncaptured(*arguments: Any, **keywords: Any) -> None:
        call = inspect.signature(start).bind(*arguments, **keywords)
        given, model = call.arguments, call.arguments["model"]
        if implementation_of(model.config.get_text_config()) in (NAME, PAGED_NAME):
            name = "continuous_batching_config"
            name = name if name in given else "generation_config"
            if getattr(given[name], "use_cuda_graph", None) not in (None, False, (False, False)):
                warnings.warn(f"continuous batching on {NAME} ignores use_cuda_graph", stacklevel=2)
            given[name] = copy.copy(given[name])
            given[name].use_cuda_graph = False
        start(*call.args, **call.kwargs)

    return start_uncaptured


@cache
def watch_batching() -> None:
    """Has continuous batching accept anyattn, and leave keys and values in their pages.

    An older transformers, whose paged cache works otherwise, switches the model to `PAGED_NAME`.
    """
    try:
        from transformers.generation.continuous_batching import (
            ContinuousBatchingManager,
            PagedAttentionCache,
        )

        start = _without_cuda_graphs(ContinuousBatchingManager.__init__)
        ContinuousBatchingManager.__init__ = start  # type: ignore[method-assign]
        from transformers.generation.continuous_batching.cache_allocators import (
            FullAttentionCacheAllocator,
            SlidingAttentionCacheAllocator,
        )

        switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    except (ImportError, AttributeError):
        return
    update = PagedAttentionCache.update
    if list(inspect.signature(update).parameters)[3:] != ["layer_idx", "kwargs"]:
        return

    @wraps(switch)
    def keep_ours(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        if implementation_of(model.config.get_text_config()) != NAME:
            switch(manager, model, *arguments, **keywords)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def write(paged: Any, k: Any, v: Any, index: int, given: Any, is_compiled: bool) -> Any:
        allocator = paged.layer_to_allocator[index]
        by_type = vars(paged).setdefault("_anyattn_requests", {})
        step, requests = by_type.get(allocator.index, (None, None))
        if step is not given["read_index"]:  # transformers makes this list afresh for each step.
            offsets = given["cu_seq_lens_q"], given["cu_seq_lens_k"][allocator.layer_type]
            requests = Requests(*offsets, getattr(allocator, "sliding_window", None))
            by_type[allocator.index] = given["read_index"], requests
            # MLA's latents are expanded by the model, so transformers may as well gather them.
            kinds = (FullAttentionCacheAllocator, SlidingAttentionCacheAllocator)
            if type(allocator) in kinds and not is_compiled:
                requests.find_pages(allocator, given)
        elif requests.awaits_attention:
            raise _refusal("this model's layers do not hand their requests to its attention")
        requests.awaits_attention, given["anyattn_requests"] = True, requests
        if requests.block_table is None:
            return update(paged, k, v, index, given)

        states = []
        slots = given["write_index"][allocator.index]
        both = FullAttentionCacheAllocator.get_cache_for_block_table(allocator, index)
        for pages, new in zip(both, (k, v), strict=True):
            tokens = pages.flatten(0, 1)
            tokens.index_copy_(0, slots, new[0].transpose(0, 1))
            held = tokens[:, None] if requests.page_size == 1 else pages
            states.append(PagedStates(held, requests.slots))
        return tuple(states)

    def update_in_place(
        paged: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: dict[str, Any]
    ) -> Any:
        if implementation_of(paged.config) != NAME:
            return update(paged, key_states, value_states, layer_idx, kwargs)
        is_compiled = torch.compiler.is_compiling()
        return write(paged, key_states, value_states, layer_idx, kwargs, is_compiled)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_ours  # type: ignore[method-assign,assignment]
    PagedAttentionCache.update = update_in_place  # type: ignore[method-assign]
