"""A decode step that never waits for the GPU. What is there is checked there, before any write."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anyattn._api.routing import attend
from anyattn._core.checks import whole_number
from anyattn._core.errors import InputError
from anyattn._frameworks.torch.private import assert_async
from anyattn._frameworks.torch.subclasses import with_values
from anyattn._problem.options import replaced
from anyattn.integrations.flash_attn._conventions import (
    require_pages,
    sequence_of_tokens,
)
from anyattn.integrations.flash_attn._kvcache.step import (
    Step,
    check_before_writing,
    check_room,
    page_table,
    per_sequence,
)
from anyattn.integrations.flash_attn.ops.triton.rotary import positions_of, rotated

_INTEGERS = (torch.int32, torch.int64)


def run(step: Step) -> Any:
    (q, k_cache, v_cache), k, batch = step.attention[:3], step.k, step.batch
    device, table, offsets = q.device, _table(step), step.cu_seqlens_k_new
    capacity = table.shape[1] * k_cache.shape[1]
    new = k.shape[1] if k is not None and offsets is None else 0
    given = capacity if step.cache_seqlens is None else step.cache_seqlens
    if not getattr(given, "is_cuda", False):
        check_room(per_sequence("cache_seqlens", given, batch, capacity), new, capacity)
    lengths = _per_sequence_on(device, "cache_seqlens", given, batch, capacity - new)
    ends, mask = lengths + new if new else lengths, None
    if k is not None and offsets is not None:
        offsets = _checked_offsets("cu_seqlens_k_new", offsets, k)
        ends = lengths + offsets.diff()
        assert_async(ends <= capacity, "the cache has no room for the new tokens")
    if step.attention.cu_seqlens_q is not None:
        _checked_offsets("cu_seqlens_q", step.attention.cu_seqlens_q, q)
    if step.block_table is not None:
        require_pages(table, ends, k_cache)
    if step.cache_leftpad is not None:
        starts = _per_sequence_on(device, "cache_leftpad", step.cache_leftpad, batch, capacity)
        assert_async(starts <= lengths, "cache_leftpad must be at most cache_seqlens")
        mask = torch.arange(capacity, device=device) >= starts[:, None, None, None]
    places = {"block_table": table, "kv_lengths": ends, "mask": mask, "validate": False}
    attention = replaced(step.attention, places)
    if k is None or not k.numel():
        return attend(attention)

    check_before_writing(attention)
    positions = positions_of(k, lengths, offsets).long()
    # Copies, since they may be views of the cache.
    k, v = with_values("k", k).clone(), with_values("v", step.v).clone()
    if (rotary := step.rotary) and rotary.cos.shape[1]:
        cos, sin = with_values("rotary_cos", rotary.cos), with_values("rotary_sin", rotary.sin)
        of_q = positions_of(q, lengths, None, int(rotary.is_ordered))
        q = rotated(q, cos, sin, of_q, rotary.is_interleaved)
        k = rotated(k, cos, sin, positions, rotary.is_interleaved)
    columns, slots = positions // k_cache.shape[1], positions % k_cache.shape[1]
    if offsets is None:
        pages = table.gather(1, columns)
    else:
        pages = table[sequence_of_tokens(len(k), offsets), columns]
    k_cache.index_put_((pages, slots), k)
    v_cache.index_put_((pages, slots), v)
    return attend(replaced(attention, {"q": q}))


def _table(step: Step) -> Any:
    (q, k_cache, _), table, batch = step.attention[:3], step.block_table, step.batch
    if (rows := step.cache_batch_idx) is not None:
        return _per_sequence_on(q.device, "cache_batch_idx", rows, batch, len(k_cache) - 1)[:, None]
    if table is None:
        return torch.arange(batch, device=q.device)[:, None]
    if not getattr(table, "is_cuda", False):
        return torch.from_numpy(page_table(table, batch)).to(q.device)
    if table.dim() != 2 or len(table) != batch or table.dtype not in _INTEGERS:
        raise InputError(
            f"block_table must hold integers, shaped ({batch}, max_blocks); "
            f"got {table.dtype} {tuple(table.shape)}"
        )
    return table


def _per_sequence_on(
    device: torch.device, name: str, value: Any, batch: int, highest: int
) -> Tensor:
    if type(value) is int:
        return torch.full((batch,), whole_number(name, value, 0, highest), device=device)
    if not getattr(value, "is_cuda", False):
        return torch.from_numpy(per_sequence(name, value, batch, highest)).to(device)
    if value.shape not in ((), (1,), (batch,)) or value.dtype not in _INTEGERS:
        raise InputError(
            f"{name} must be one integer or {batch} of them, got {value.dtype} {tuple(value.shape)}"
        )
    if highest < 0:
        raise InputError(f"the cache is too small for any {name}")
    assert_async(value.clamp(0, highest) == value, f"{name} must lie from 0 to {highest}")
    return value.expand(batch)  # type: ignore[no-any-return]


def _checked_offsets(name: str, offsets: Tensor, tokens: Tensor) -> Tensor:
    if offsets.dtype not in _INTEGERS:
        raise InputError(f"{name} must hold integers, got {offsets.dtype}")
    offsets = offsets.to(tokens.device)
    is_whole = (offsets[0] == 0) & (offsets[-1] == len(tokens))
    assert_async(
        is_whole & (offsets.diff() >= 0), f"{name} must rise from 0 to the number of tokens"
    )
    return offsets
