"""Decoding from a cache that is updated in place. A dense cache is one page for each sequence."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyattn._api.routing import attend
from anyattn._backends.cpu.slots import Appended, Purpose
from anyattn._call import appending, host_arrays, inference
from anyattn._call.parsing import on_host
from anyattn._call.preparing import prepare_call
from anyattn._core.arrays import Array, Form, share_memory
from anyattn._core.checks import flag, per_batch, whole_number
from anyattn._core.dtypes import dtype_of
from anyattn._core.errors import InputError
from anyattn._frameworks.torch import uncompiled
from anyattn._frameworks.torch.private import set_grad_enabled
from anyattn._frameworks.torch.subclasses import check_writable, with_values
from anyattn._frameworks.torch.tensors import allocate, borrow_for_writing, check_tensor
from anyattn._problem.options import MAX_OFFSET, PLACES, Arguments, replaced
from anyattn._problem.sequences import Integers, integer_array
from anyattn.integrations._tensors import check_dtypes
from anyattn.integrations.flash_attn._conventions import (
    require_on_device,
    require_pages,
    score_options,
    softmax_lse,
)
from anyattn.integrations.flash_attn.ops.triton.rotary import rotated

_AXES = ("batch", "seqlen", "nheads", "headdim")
_SHARED_PAGES = int(Purpose.SHARED_PAGES)
_Q_LENGTHS, _KV_LENGTHS, _BLOCK_TABLE = map(
    PLACES.__getitem__, ("q_lengths", "kv_lengths", "block_table")
)
_INTEGERS = (torch.int32, torch.int64)


@uncompiled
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
    requests of a padded batch do. A slot that several write gets the last one's token, or on a GPU
    any one's.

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
    settings = (
        softmax_scale, causal, window_size, softcap, alibi_slopes, rotary_interleaved, num_splits,
        return_softmax_lse,
    )  # fmt: skip
    given = (
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
        block_table,
    )  # fmt: skip
    had_gradients = torch.is_grad_enabled()
    try:
        set_grad_enabled(False)  # `torch.no_grad` would cost a tenth of a short decode.
        result = _warm_step(*given, settings) if cache_leftpad is None else None
        if result is None:
            result = _checked_step(*given, cache_leftpad, settings)
    finally:
        set_grad_enabled(had_gradients)
    return (result[0], softmax_lse(result[1])) if return_softmax_lse else result


class _Rotary(NamedTuple):
    cos: Any
    sin: Any
    is_interleaved: bool
    is_ordered: bool
    """If not, all of q stands at the first new position."""


class _Settings(NamedTuple):
    blank: Arguments
    """The call of attention, without its tensors and lengths."""
    is_interleaved: bool
    is_ordered: bool


def _parse_settings(*settings: Any) -> _Settings:
    scale, causal, window_size, softcap, slopes, interleaved, num_splits, return_lse = settings
    whole_number("num_splits", num_splits, 0, MAX_OFFSET)
    options = score_options(scale, causal, window_size, softcap, slopes)
    return _Settings(
        Arguments(None, None, None, return_lse=flag("return_softmax_lse", return_lse), **options),
        flag("rotary_interleaved", interleaved),
        flag("causal", causal) or options["window"] is not None,
    )


_known_settings = lru_cache(maxsize=64, typed=True)(_parse_settings)


def _warm_step(
    q: Any, k_cache: Any, v_cache: Any, k: Any, v: Any, cos: Any, sin: Any, lengths: Any,
    rows: Any, table: Any, settings: tuple[Any, ...],
) -> Any:  # fmt: skip
    """Leaves the checks to generated code. Gives None, with nothing written, if that refuses."""
    if not (
        type(q) is type(k_cache) is type(v_cache) is type(k) is type(v) is Tensor
        and (cos is sin is None or type(cos) is type(sin) is Tensor)
        and q.dtype is k_cache.dtype is v_cache.dtype
        and q.is_cpu
        and len(shape := q.shape) == 4
        and not (_is_frozen(k_cache) or _is_frozen(v_cache))
    ):
        return None
    if rows is not None:
        if table is not None or type(rows) is not Tensor or rows.dim() != 1:
            return None
        table = rows.unsqueeze(1)
    elif table is None:
        table = _own_rows(shape[0])
    try:
        blank, is_interleaved, is_ordered = _known_settings(*settings)
    except TypeError:  # One of them cannot be hashed.
        blank, is_interleaved, is_ordered = _parse_settings(*settings)

    source, turned = (None, None) if cos is None else (q, torch.empty_like(q))
    # Named tuples would take ten times as long to make. This has the fields of an `Appended`.
    call = (
        _SHARED_PAGES, k_cache, v_cache, k, v, table, lengths, "bshd", None, None, None,
        source, turned, cos, sin, is_interleaved, is_ordered,
    )  # fmt: skip
    frame, ends = appending.warm(call), np.empty(shape[0], np.int64)
    if not (frame and frame.accepts(ends)):
        return None
    values = list(blank)
    values[:3] = (q := q if turned is None else turned), k_cache, v_cache
    # With q_lengths, the queries end where the keys do, however few those are.
    values[_Q_LENGTHS], values[_KV_LENGTHS], values[_BLOCK_TABLE] = shape[1], ends, table
    attention = tuple(values)
    try:
        inference.check(attention)  # It reads no value of q, which is not turned yet.
    except InputError:
        return None
    frame.write(call)
    return inference.infer(attention, q)


def _checked_step(
    q: Any, k_cache: Any, v_cache: Any, k: Any, v: Any, cos: Any, sin: Any, cache_seqlens: Any,
    rows: Any, block_table: Any, leftpad: Any, settings: tuple[Any, ...],
) -> Any:  # fmt: skip
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, tensor, _AXES)
    check_dtypes("q, k_cache and v_cache", q, k_cache, v_cache)
    blank, is_interleaved, is_ordered = _parse_settings(*settings)
    rotary = None if cos is sin is None else _Rotary(cos, sin, is_interleaved, is_ordered)
    if k is not None or v is not None:
        _check_new_tokens(k, v, k_cache, v_cache, len(q))
        if cache_seqlens is None:
            raise InputError("cache_seqlens is needed with k and v, to say where they go")
        if rotary:
            _check_tables(cos, sin, q.device, min(q.shape[3], k.shape[3]))
    elif rotary:
        raise InputError("rotary_cos and rotary_sin apply only when new k and v are given")
    if rows is not None and block_table is not None:
        raise InputError("cache_batch_idx cannot be used with block_table; index the table")
    if rows is None and block_table is None and len(k_cache) < len(q):
        raise InputError(
            f"k_cache must have a row for each of q's {len(q)} sequences, got {len(k_cache)}"
        )
    step = _step_on_host if k_cache.is_cpu else _step_on_device
    given = replaced(blank, {"q": q, "k": k_cache, "v": v_cache})
    return step(given, k, v, rotary, cache_seqlens, rows, block_table, leftpad)


def _step_on_host(
    given: Arguments, k: Any, v: Any, rotary: _Rotary | None, cache_seqlens: Any, rows: Any,
    block_table: Any, leftpad: Any,
) -> Any:  # fmt: skip
    q, k_cache, v_cache = given[:3]
    batch, (pages, page_size) = len(q), k_cache.shape[:2]
    table = _page_table(batch, pages, rows, block_table)
    capacity = table.shape[1] * page_size
    lengths = _per_batch("cache_seqlens", cache_seqlens, batch, capacity, default=capacity)
    mask = None if leftpad is None else _after_padding(leftpad, lengths, capacity)

    def attention(ends: Integers) -> Arguments:
        places = {"block_table": table, "kv_lengths": ends, "q_offset": ends - q.shape[1]}
        return replaced(given, {"mask": mask, **places})

    if k is None:
        return attend(attention(lengths))
    new = k.shape[1]
    _check_room(lengths, new, capacity)
    _check_new_pages(table, lengths, new, pages, page_size)
    if rotary:
        _check_positions(rotary, lengths, q.shape[1], new)
    given = attention(lengths + new)
    # Every check is made while the cache is still as it was.
    _check_writable(k_cache, v_cache, prepare_call(given).inputs)
    turned = _append_on_host(q, k_cache, v_cache, k, v, table, lengths, rotary)
    return inference.infer(given._replace(q=turned), turned)


def _step_on_device(
    given: Arguments, k: Any, v: Any, rotary: _Rotary | None, cache_seqlens: Any, rows: Any,
    block_table: Any, leftpad: Any,
) -> Any:  # fmt: skip
    """Never waits for the GPU. What is there is checked there, before anything is written."""
    q, k_cache, v_cache = given[:3]
    batch, (pages, page_size), device = len(q), k_cache.shape[:2], q.device
    if block_table is not None:
        table = _table_on(device, block_table, batch)
    elif rows is not None:
        table = _per_batch_on(device, "cache_batch_idx", rows, batch, pages - 1)[:, None]
    else:
        table = torch.arange(batch, device=device)[:, None]
    capacity, new = table.shape[1] * page_size, 0 if k is None else k.shape[1]
    if cache_seqlens is None:
        cache_seqlens = capacity
    elif not getattr(cache_seqlens, "is_cuda", False):
        _check_room(_per_batch("cache_seqlens", cache_seqlens, batch, capacity), new, capacity)
    lengths = _per_batch_on(device, "cache_seqlens", cache_seqlens, batch, capacity - new)
    ends, mask = lengths + new if new else lengths, None
    if block_table is not None:
        require_pages(table, ends, k_cache)
    if leftpad is not None:
        starts = _per_batch_on(device, "cache_leftpad", leftpad, batch, capacity)
        require_on_device(starts <= lengths, "cache_leftpad must be at most cache_seqlens")
        mask = torch.arange(capacity, device=device) >= starts[:, None, None, None]
    places = {"block_table": table, "kv_lengths": ends, "mask": mask, "validate": False}
    given = replaced(given, places)
    if new:
        _check_writable(k_cache, v_cache, prepare_call(given).inputs)
        positions = lengths[:, None] + torch.arange(new, device=device)
        # Copies, since they may be views of the cache.
        k, v = with_values("k", k).clone(), with_values("v", v).clone()
        if rotary and rotary.cos.shape[1]:
            cos, sin = with_values("rotary_cos", rotary.cos), with_values("rotary_sin", rotary.sin)
            steps = torch.arange(q.shape[1] if rotary.is_ordered else 1, device=device)
            q = rotated(q, cos, sin, lengths[:, None] + steps, rotary.is_interleaved)
            k = rotated(k, cos, sin, positions, rotary.is_interleaved)
        slots = table.gather(1, positions // page_size), positions % page_size
        k_cache.index_put_(slots, k)
        v_cache.index_put_(slots, v)
    return attend(replaced(given, {"q": q}))


def _table_on(device: torch.device, table: Any, batch: int) -> Tensor:
    if not getattr(table, "is_cuda", False):
        return torch.from_numpy(_page_table(batch, 0, None, table)).to(device)
    if table.dim() != 2 or len(table) != batch or table.dtype not in _INTEGERS:
        raise InputError(
            f"block_table must hold integers, shaped ({batch}, max_blocks); "
            f"got {table.dtype} {tuple(table.shape)}"
        )
    return table  # type: ignore[no-any-return]


def _per_batch_on(device: torch.device, name: str, value: Any, batch: int, highest: int) -> Tensor:
    if type(value) is int:
        return torch.full((batch,), whole_number(name, value, 0, highest), device=device)
    if not getattr(value, "is_cuda", False):
        return torch.from_numpy(_per_batch(name, value, batch, highest)).to(device)
    if value.shape not in ((), (1,), (batch,)) or value.dtype not in _INTEGERS:
        raise InputError(
            f"{name} must be one integer or {batch} of them, got {value.dtype} {tuple(value.shape)}"
        )
    if highest < 0:
        raise InputError(f"the cache is too small for any {name}")
    require_on_device(value.clamp(0, highest) == value, f"{name} must lie from 0 to {highest}")
    return value.expand(batch)  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def _own_rows(batch: int) -> Integers:
    return np.arange(batch, dtype=np.int64)[:, None]


def _page_table(batch: int, rows: int, cache_batch_idx: Any, block_table: Any) -> Integers:
    if block_table is not None:
        axes = ("batch", "max_blocks")
        table = integer_array("block_table", on_host("block_table", block_table), axes)
        if len(table) != batch:
            raise InputError(f"block_table must have q's {batch} rows, got shape {table.shape}")
        return table
    if cache_batch_idx is not None:
        return _per_batch("cache_batch_idx", cache_batch_idx, batch, rows - 1)[:, None]
    return _own_rows(batch)


def _per_batch(name: str, value: Any, batch: int, highest: int, default: int = 0) -> Integers:
    return per_batch(name, default if value is None else on_host(name, value), batch, 0, highest)


def _after_padding(leftpad: Any, lengths: Integers, capacity: int) -> Tensor:
    """One row of mask for each sequence, which the kernels read as a range of keys."""
    starts = _per_batch("cache_leftpad", leftpad, len(lengths), capacity)
    for i in np.flatnonzero(starts > lengths):
        raise InputError(
            f"cache_leftpad[{i}] must be at most cache_seqlens[{i}] = {lengths[i]}, which counts "
            f"the padding too; got {starts[i]}"
        )
    return torch.from_numpy(np.arange(capacity) >= starts[:, None, None, None])


def _check_new_tokens(k: Any, v: Any, k_cache: Tensor, v_cache: Tensor, batch: int) -> None:
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_tensor(name, new, _AXES)
        _, _, heads, size = cache.shape
        wanted = (batch, k.shape[1], heads, size)
        if new.shape != wanted or new.dtype != cache.dtype or new.device != cache.device:
            raise InputError(
                f"{name} must be {wanted}, {cache.dtype} and on {cache.device} to go into "
                f"{name}_cache; got {tuple(new.shape)}, {new.dtype} and {new.device}"
            )


def _check_new_pages(
    table: Integers, lengths: Integers, new: int, pages: int, page_size: int
) -> None:
    columns = (lengths[:, None] + np.arange(new)) // page_size
    numbers = np.take_along_axis(table, columns, 1)
    for row, token in np.argwhere((numbers < 0) | (numbers >= pages)):
        raise InputError(appending.bad_page(table, row, columns[row, token], pages))


def _check_room(lengths: Integers, new: int, capacity: int) -> None:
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
            appending.check_own_slots(name, borrow_for_writing(name, cache).to_numpy())
        if _is_frozen(cache):
            raise InputError(f"{name} was made under inference_mode, and can change only there")
    if _overlap(inputs.k.form, inputs.v.form, inputs.v.address - inputs.k.address):
        raise InputError("k_cache overlaps v_cache in memory; pass separate tensors")


def _is_frozen(cache: Tensor) -> bool:
    return cache.is_inference() and not torch.is_inference_mode_enabled()


@lru_cache(maxsize=1024)
def _overlap(first: Form, second: Form, distance: int) -> bool:
    """Only addresses are compared, so the views need no memory behind them."""
    start = 1 + max(-distance, 0)
    views = (Array(first, start, None), Array(second, start + distance, None))
    return share_memory(*(each.to_numpy() for each in views))


def _append_on_host(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, table: Integers,
    lengths: Integers, rotary: _Rotary | None,
) -> Tensor:  # fmt: skip
    """Returns q, turned."""
    caches = [
        host_arrays.view(name, cache, writing=True)
        for name, cache in (("k_cache", k_cache), ("v_cache", v_cache))
    ]

    def source(name: str, tensor: Tensor) -> Any:
        return appending.apart(host_arrays.floats(name, tensor), caches)

    k_pages, v_pages = caches
    new = source("k", k), source("v", v)
    call = Appended(_SHARED_PAGES, k_pages, v_pages, *new, table.astype(np.int64), lengths, "bshd")
    if rotary:
        turned = allocate(dtype_of((values := source("q", q)).dtype), values.shape)
        tables = source("rotary_cos", rotary.cos), source("rotary_sin", rotary.sin)
        call = call._replace(
            q=values, q_pages=turned.to_numpy(), **_Rotary(*tables, *rotary[2:])._asdict()
        )
        q = turned.owner
    frame = appending.checked(call, k_cache)
    if not frame.accepts(np.empty_like(lengths)):
        raise frame.error(call)
    frame.write(call)
    return q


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


def _check_positions(rotary: _Rotary, starts: Integers, queries: int, new: int) -> None:
    steps, (rows, pairs) = max(queries if rotary.is_ordered else 1, new), rotary.cos.shape
    if starts.size and steps and pairs and (last := max(starts.tolist()) + steps - 1) >= rows:
        raise InputError(f"rotary_cos has {rows} rows, but position {last} is needed")
