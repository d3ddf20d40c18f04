"""Decoding from a cache that is updated in place. A dense cache is one page for each sequence."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyattn._api import paged_attention, paging
from anyattn._call import inference
from anyattn._call.parsing import on_host
from anyattn._call.preparing import prepare_call
from anyattn._core.arrays import Array, Form, share_memory
from anyattn._core.checks import flag, per_batch, whole_number
from anyattn._core.errors import InputError
from anyattn._frameworks.torch import uncompiled
from anyattn._frameworks.torch.subclasses import check_writable, with_values
from anyattn._frameworks.torch.tensors import borrow_for_writing, check_tensor
from anyattn._problem.options import MAX_OFFSET, Arguments
from anyattn._problem.sequences import Integers, integer_array
from anyattn.integrations._tensors import check_dtypes
from anyattn.integrations.flash_attn._conventions import score_options, softmax_lse

_AXES = ("batch", "seqlen", "nheads", "headdim")


@uncompiled
@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the cache, then attends to it. On an error nothing is written.

    As in FlashAttention, the result has no gradient, and sequences may share slots, as the filler
    requests of a padded batch do. A slot that several write gets the last one's token.

    Args:
        q, k, v: `(batch, seqlen, nheads, headdim)`.
        k_cache, v_cache: The same, or `(num_blocks, page_block_size, nheads, headdim)`.
        rotary_cos, rotary_sin: `(seqlen_ro, rotary_dim / 2)`. They turn k and q at the positions
            from `cache_seqlens` on. Without `causal` or a window, all of q stands at the first.
        cache_seqlens: Where each sequence ends in the cache, before k. It is not changed.
        cache_batch_idx: The row of the cache that holds each sequence.
        cache_leftpad: Where each sequence starts in the cache.
        block_table: `(batch, max_blocks)`, for a paged cache.
        rotary_interleaved: Pairs neighbouring elements, and not those of the two halves.
        num_splits: Only checked. The keys are always split in a way that keeps the bits the same.
    """
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, tensor, _AXES)
    check_dtypes("q, k_cache and v_cache", q, k_cache, v_cache)
    whole_number("num_splits", num_splits, 0, MAX_OFFSET)
    interleaved = flag("rotary_interleaved", rotary_interleaved)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = flag("return_softmax_lse", return_softmax_lse)

    batch, (pages, page_size) = len(q), k_cache.shape[:2]
    table = _page_table(batch, pages, cache_batch_idx, block_table)
    capacity = table.shape[1] * page_size
    lengths = _per_batch("cache_seqlens", cache_seqlens, batch, capacity, default=capacity)
    if cache_leftpad is not None:
        options["mask"] = _after_padding(cache_leftpad, lengths, capacity, q.device)
    rotates = rotary_cos is not None or rotary_sin is not None
    if k is None and v is None:
        if rotates:
            raise InputError("rotary_cos and rotary_sin apply only when new k and v are given")
        options["q_offset"] = lengths - q.shape[1]
        result = paged_attention(q, k_cache, v_cache, table, lengths, **options)
    else:
        k, v = _new_tokens(k, v, k_cache, v_cache, batch)
        new = k.shape[1]
        _check_room(cache_seqlens, lengths, new, capacity)
        slots = paging.new_slots(table, lengths, np.full(batch, new), pages, page_size)
        if rotates:
            is_ordered = flag("causal", causal) or options["window"] is not None
            q, k = _rotate(q, k, rotary_cos, rotary_sin, lengths, interleaved, is_ordered)
        options["q_offset"] = lengths + new - q.shape[1]
        given = Arguments(
            q, k_cache, v_cache, block_table=table, kv_lengths=lengths + new, **options
        )
        # Every check is made while the cache is still as it was.
        call = prepare_call(given)
        _check_writable(k_cache, v_cache, call.inputs)
        _append(k_cache, v_cache, k, v, slots)
        result = inference.run(call, q)
    return (result[0], softmax_lse(result[1])) if return_softmax_lse else result


def _page_table(batch: int, rows: int, cache_batch_idx: Any, block_table: Any) -> Integers:
    if block_table is not None:
        if cache_batch_idx is not None:
            raise InputError("cache_batch_idx cannot be used with block_table; index the table")
        axes = ("batch", "max_blocks")
        table = integer_array("block_table", on_host("block_table", block_table), axes)
        if len(table) != batch:
            raise InputError(f"block_table must have q's {batch} rows, got shape {table.shape}")
        return table
    if cache_batch_idx is not None:
        return _per_batch("cache_batch_idx", cache_batch_idx, batch, rows - 1)[:, None]
    if rows < batch:
        raise InputError(f"k_cache must have a row for each of q's {batch} sequences, got {rows}")
    return np.arange(batch)[:, None]


def _per_batch(name: str, value: Any, batch: int, highest: int, default: int = 0) -> Integers:
    return per_batch(name, default if value is None else on_host(name, value), batch, 0, highest)


def _after_padding(leftpad: Any, lengths: Integers, capacity: int, device: torch.device) -> Tensor:
    """One row of mask for each sequence, which the kernels read as a range of keys."""
    starts = _per_batch("cache_leftpad", leftpad, len(lengths), capacity)
    for i in np.flatnonzero(starts > lengths):
        raise InputError(
            f"cache_leftpad[{i}] must be at most cache_seqlens[{i}] = {lengths[i]}, which counts "
            f"the padding too; got {starts[i]}"
        )
    return torch.from_numpy(np.arange(capacity) >= starts[:, None, None, None]).to(device)


def _new_tokens(
    k: Any, v: Any, k_cache: Tensor, v_cache: Tensor, batch: int
) -> tuple[Tensor, Tensor]:
    """Copies, since they may be views of the cache."""
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_tensor(name, new, _AXES)
        wanted = ((batch, k.shape[1], *cache.shape[2:]), cache.dtype, cache.device)
        if (tuple(new.shape), new.dtype, new.device) != wanted:
            raise InputError(
                f"{name} must be {wanted[0]}, {cache.dtype} and on {cache.device} to go into "
                f"{name}_cache; got {tuple(new.shape)}, {new.dtype} and {new.device}"
            )
    return with_values("k", k).clone(), with_values("v", v).clone()


def _check_room(cache_seqlens: Any, lengths: Integers, new: int, capacity: int) -> None:
    if cache_seqlens is None:
        raise InputError("cache_seqlens is needed with k and v, to say where they go")
    for i, length in enumerate(lengths.tolist()):
        if length + new > capacity:
            raise InputError(
                f"cache_seqlens[{i}] is {length}, so a cache of {capacity} tokens has no room "
                f"for {new} more"
            )


def _check_writable(k_cache: Tensor, v_cache: Tensor, inputs: Arguments) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_writable(name, cache)
        if cache.is_neg() or 0 in cache.stride():
            paging.check_own_slots(name, borrow_for_writing(name, cache).to_numpy())
        if cache.is_inference() and not torch.is_inference_mode_enabled():
            raise InputError(f"{name} was made under inference_mode, and can change only there")
    if _overlap(inputs.k.form, inputs.v.form, inputs.v.address - inputs.k.address):
        raise InputError("k_cache overlaps v_cache in memory; pass separate tensors")


@lru_cache(maxsize=1024)
def _overlap(first: Form, second: Form, distance: int) -> bool:
    """Only addresses are compared, so the views need no memory behind them."""
    start = 1 + max(-distance, 0)
    views = (Array(first, start, None), Array(second, start + distance, None))
    return share_memory(*(each.to_numpy() for each in views))


def _append(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, slots: paging.Slots) -> None:
    """Writes with PyTorch, which unlike `append_to_pages` reaches a GPU's memory."""
    shape, flat = tuple(k.shape[:2]), (slots[0] * k_cache.shape[1] + slots[1]).tolist()
    if len(set(flat)) < len(flat):
        # Filler requests share a scratch page. Each slot gets its last token, whatever the device.
        last = list({slot: token for token, slot in enumerate(flat)}.values())
        k, v = k.flatten(0, 1)[last], v.flatten(0, 1)[last]
        shape, slots = (len(last),), (slots[0][last], slots[1][last])
    index = tuple(torch.from_numpy(each.reshape(shape)) for each in slots)
    k_cache.index_put_(index, k)
    v_cache.index_put_(index, v)


def _rotate(
    q: Tensor, k: Tensor, cos: Any, sin: Any, starts: Integers, interleaved: bool, is_ordered: bool
) -> tuple[Tensor, Tensor]:
    """Rotary position embedding. Unless `is_ordered`, all of q stands at `starts`."""
    cos, sin = with_values("rotary_cos", cos), with_values("rotary_sin", sin)
    _check_tables(cos, sin, q.device, min(q.shape[3], k.shape[3]))
    if not cos.shape[1]:
        return q, k
    q_steps, k_steps = q.shape[1] if is_ordered else 1, k.shape[1]
    turns = _turns(cos, sin, starts, max(q_steps, k_steps), q.dtype)
    q_turns, k_turns = (
        (turns,) * 2 if q_steps == k_steps else (turns[:, :q_steps], turns[:, :k_steps])
    )
    return _turned(q, q_turns, interleaved), _turned(k, k_turns, interleaved)


def _check_tables(cos: Any, sin: Any, device: torch.device, headdim: int) -> None:
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_tensor(name, table, ("seqlen_ro", "rotary_dim / 2"))
        if not table.is_floating_point() or table.device != device:
            raise InputError(
                f"{name} must be floating and on {device}, got {table.dtype} on {table.device}"
            )
    if cos.shape != sin.shape or 2 * cos.shape[1] > headdim:
        raise InputError(
            f"rotary_cos and rotary_sin must have one shape, at most half of headdim "
            f"{headdim} wide; got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )


def _turns(cos: Tensor, sin: Tensor, starts: Integers, steps: int, dtype: torch.dtype) -> Tensor:
    """Complex numbers, `(batch, steps, 1, pairs)`, with which a turn is one product."""
    if starts.size and steps and (last := max(starts.tolist()) + steps - 1) >= cos.shape[0]:
        raise InputError(f"rotary_cos has {len(cos)} rows, but position {last} is needed")
    positions = torch.from_numpy(starts[:, None, None] + np.arange(steps)[:, None])
    wide = torch.promote_types(dtype, torch.float32)
    return torch.complex(cos[positions].to(wide), sin[positions].to(wide))


def _turned(x: Tensor, turns: Tensor, interleaved: bool) -> Tensor:
    pairs, wide = turns.shape[3], turns.dtype.to_real()
    is_whole = 2 * pairs == x.shape[3]
    part = (x if is_whole else x[..., : 2 * pairs]).to(wide)
    if interleaved:
        # A copy, since a complex view needs even strides and offsets.
        numbers = part.clone(memory_format=torch.contiguous_format).view(turns.dtype)
        part = numbers.mul_(turns).view(wide)
    else:
        numbers = torch.complex(*part.split_with_sizes((pairs, pairs), 3)).mul_(turns)
        part = torch.cat((numbers.real, numbers.imag), 3)
    part = part.to(x.dtype)
    return part if is_whole else torch.cat((part, x[..., 2 * pairs :]), 3)
