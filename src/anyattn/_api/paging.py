"""Writes new keys and values into a paged cache."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._api import quantising
from anyattn._call import host_arrays
from anyattn._core import checks
from anyattn._core.arrays import share_memory
from anyattn._core.dtypes import FLOATING, QUANTISED, dtype_of
from anyattn._core.errors import InputError
from anyattn._frameworks.torch import uncompiled

Slots = tuple[NDArray[np.int64], NDArray[np.int64]]
"""The page of each new token, and its place in that page."""


class _Write(NamedTuple):
    name: str
    target: NDArray[Any]
    rows: NDArray[Any]


@uncompiled
def append_to_pages(
    k_pages: Any,
    v_pages: Any,
    k: Any,
    v: Any,
    block_table: Any,
    kv_lengths: Any,
    *,
    cu_seqlens: Any = None,
    layout: str = "bhsd",
    k_scale: Any = None,
    v_scale: Any = None,
) -> Any:
    """Writes k and v after each sequence's last token, in place. On an error nothing is written.

    It refuses to write a slot that is live in another sequence of the call, and a value that
    unscaled pages cannot hold.

    Args:
        k_pages, v_pages: `(pages, page_size, Hkv, D)`, floating or quantised.
        k, v: The new tokens' real values, floating: `(B, Hkv, S, D)`, or as `layout` says.
        block_table: `(B, max_pages)`. Entries past the new lengths may hold anything.
        kv_lengths: The tokens that each sequence holds so far. It is not changed.
        cu_seqlens: B + 1 offsets, to give the sequences different numbers of new tokens. k and v
            are then `(tokens, Hkv, D)` in either layout.
        layout: "bhsd", or "bshd" for `(B, S, Hkv, D)`.
        k_scale, v_scale: What `paged_attention` is given. An array with an entry for each slot,
            `(pages, page_size, Hkv or 1, 1)`, is filled in, as by `quantise`. A number or a
            coarser array is only read, and values beyond its range saturate. Integer pages need
            one or the other.

    Returns:
        The new lengths: an array like `kv_lengths`, or a NumPy array if that was not one.
    """
    k_target, v_target = _pages("k_pages", k_pages), _pages("v_pages", v_pages)
    if k_target.shape[:3] != v_target.shape[:3]:
        raise InputError(
            "k_pages and v_pages must agree in pages, page size and heads; "
            f"got shapes {k_target.shape} and {v_target.shape}"
        )
    table = host_arrays.integers("block_table", block_table)
    if table.ndim != 2:
        raise InputError(f"block_table must be (B, max_pages), got shape {table.shape}")
    k_rows, v_rows, counts = _new_tokens(k, v, len(table), cu_seqlens, layout)
    pages, page_size = k_target.shape[:2]
    given_lengths = host_arrays.integers("kv_lengths", kv_lengths)
    capacity = table.shape[1] * page_size
    lengths = checks.per_batch("kv_lengths", given_lengths, len(table), 0, capacity)
    slots = new_slots(table, lengths, counts, pages, page_size)
    _check_ownership(table, lengths, counts, slots, pages, page_size)
    writes = [
        *_writes("k", k_target, k_rows, k_scale, slots),
        *_writes("v", v_target, v_rows, v_scale, slots),
    ]
    _check_separate(writes)
    new_lengths = _like_lengths(kv_lengths, given_lengths.dtype, lengths + counts)
    for write in writes:
        write.target[slots] = write.rows
    return new_lengths


def _pages(name: str, array: Any) -> NDArray[Any]:
    pages = host_arrays.view(name, array, writing=True)
    if pages.ndim != 4 or not pages.shape[1]:
        raise InputError(
            f"{name} must be (pages, page_size, Hkv, D) with a page size of at least 1, "
            f"got shape {pages.shape}"
        )
    if dtype_of(pages.dtype) not in (*FLOATING, *QUANTISED):
        names = ", ".join(map(str, (*FLOATING, *QUANTISED)))
        raise InputError(f"{name} must be one of {names}; got dtype {pages.dtype}")
    check_own_slots(name, pages)
    return pages


def check_own_slots(name: str, pages: NDArray[Any]) -> None:
    if without_repeats(pages).shape != pages.shape:
        raise InputError(f"{name} is a broadcast view; pass an array with memory for every slot")


def _new_tokens(
    k: Any, v: Any, batch: int, cu_seqlens: Any, layout: Any
) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.int64]]:
    """k and v as `(tokens, Hkv, D)`, and each sequence's number of those tokens."""
    if str(layout) not in ("bhsd", "bshd"):
        raise InputError(f'layout must be "bhsd" or "bshd", got {checks.shown(layout)}')
    k, v = host_arrays.floats("k", k), host_arrays.floats("v", v)
    if k.shape[:-1] != v.shape[:-1]:
        raise InputError(f"k and v may differ only in head size, got {k.shape} and {v.shape}")
    if cu_seqlens is not None:
        if k.ndim != 3:
            raise InputError(f"with cu_seqlens, k must be (tokens, Hkv, D); got shape {k.shape}")
        return k, v, _counts(cu_seqlens, batch, len(k))
    if k.ndim != 4 or len(k) != batch:
        raise InputError(
            f"k must have 4 axes and block_table's batch size of {batch}, or be (tokens, Hkv, D) "
            f"with cu_seqlens; got shape {k.shape}"
        )
    if layout == "bhsd":
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    each = k.shape[1]
    k, v = (array.reshape(batch * each, *array.shape[2:]) for array in (k, v))
    return k, v, np.full(batch, each, np.int64)


def _counts(cu_seqlens: Any, batch: int, tokens: int) -> NDArray[np.int64]:
    offsets = host_arrays.integers("cu_seqlens", cu_seqlens)
    if offsets.shape != (batch + 1,):
        raise InputError(
            f"cu_seqlens must have one more entry than block_table has rows, shape ({batch + 1},); "
            f"got shape {offsets.shape}"
        )
    if offsets[0] != 0 or offsets[-1] != tokens or (offsets[1:] < offsets[:-1]).any():
        raise InputError(
            f"cu_seqlens must run from 0 to k's {tokens} tokens and never decrease, "
            f"got {checks.shown(offsets.tolist())}"
        )
    return np.diff(offsets).astype(np.int64)


def new_slots(
    table: NDArray[Any],
    lengths: NDArray[np.int64],
    counts: NDArray[np.int64],
    pages: int,
    page_size: int,
) -> Slots:
    for full in np.flatnonzero(lengths + counts > table.shape[1] * page_size):
        raise InputError(
            f"sequence {full} would have {lengths[full] + counts[full]} tokens, but block_table "
            f"has room for {table.shape[1]} pages of {page_size}; pass a wider table"
        )
    sequences = np.repeat(np.arange(len(table)), counts)
    starts = np.cumsum(counts) - counts
    columns, places = np.divmod(
        np.arange(len(sequences)) + (lengths - starts)[sequences], page_size
    )
    numbers = table[sequences, columns]
    for token in np.flatnonzero((numbers < 0) | (numbers >= pages)):
        raise InputError(
            f"block_table[{sequences[token]}, {columns[token]}] must be a page number "
            f"from 0 to {pages - 1}, got {numbers[token]}"
        )
    return numbers.astype(np.int64), places


def _check_ownership(
    table: NDArray[Any],
    lengths: NDArray[np.int64],
    counts: NDArray[np.int64],
    slots: Slots,
    pages: int,
    page_size: int,
) -> None:
    """Refuses a slot that is written twice, or is another sequence's. One may reuse its own."""
    numbers, places = slots
    written = numbers * page_size + places
    order = written.argsort()
    written = written[order]
    for slot in written[1:][written[1:] == written[:-1]]:
        raise InputError(
            f"block_table sends two new tokens to slot {slot % page_size} of page "
            f"{slot // page_size}; copy a shared page before appending to it"
        )
    if len(table) < 2 or not len(numbers):
        return
    # One pass over the table finds the few entries in use that name a written page.
    is_written = np.zeros(pages, bool)
    is_written[numbers] = True
    first_keys = np.arange(0, lengths.max(), page_size)
    in_use = table[:, : len(first_keys)].astype(np.intp, copy=False)
    entries = np.flatnonzero(is_written.take(in_use, mode="clip"))
    holders, columns = np.divmod(entries, len(first_keys))
    held, live = in_use[holders, columns], lengths[holders] - first_keys[columns]
    real = (live > 0) & (held >= 0) & (held < pages)
    holders, held, live = holders[real], held[real], np.minimum(live[real], page_size)

    # In order of their slots, the new tokens on an entry's live slots are a run [start, stop).
    writers = np.repeat(np.arange(len(table)), counts)[order]
    starts, stops = written.searchsorted([held * page_size, held * page_size + live])
    for entry in np.flatnonzero(stops > starts):
        run = slice(starts[entry], stops[entry])
        for token in run.start + np.flatnonzero(writers[run] != holders[entry]):
            raise InputError(
                f"block_table sends a new token of sequence {writers[token]} to slot "
                f"{places[order[token]]} of page {held[entry]}, which holds a token of sequence "
                f"{holders[entry]}; assign a free page, or copy a shared one before appending to it"
            )


def _writes(
    name: str, pages: NDArray[Any], rows: NDArray[Any], scale: Any, slots: Slots
) -> list[_Write]:
    """Copies of what goes into one tensor's pages, and into its scales if they are filled in."""
    pages_name, scale_name, storage = f"{name}_pages", f"{name}_scale", dtype_of(pages.dtype)
    if rows.shape[1:] != pages.shape[2:]:
        raise InputError(
            f"{name} must have the heads and head size of {pages_name}, {pages.shape[2:]}; "
            f"got {rows.shape[1:]}. Is layout right?"
        )
    if scale is None and storage.kind == "int":
        raise InputError(
            f"{pages_name} is {storage}, so {scale_name} is needed: a number, or a float32 array "
            f"of shape {(*pages.shape[:3], 1)} to fill in"
        )
    scales = _scales(scale_name, scale, pages.shape)
    writes = []
    is_filled_in = host_arrays.is_array(scale) and scales.shape[:2] == pages.shape[:2]
    if scale is None or (is_filled_in and storage in FLOATING):
        _check_range(name, rows, pages.dtype)
    if is_filled_in:
        writes.append(_fill_scales(scale_name, scale, rows, pages))
        row_scales = writes[0].rows
    else:
        row_scales = np.broadcast_to(scales, (*pages.shape[:3], 1))[slots].astype(np.float64)
        if not (np.isfinite(row_scales) & (row_scales != 0)).all():
            raise InputError(f"{scale_name} must be finite and not zero where tokens are written")
        if storage in QUANTISED:
            quantising.check_finite(name, rows)
    with np.errstate(all="ignore"):
        if storage in QUANTISED:
            stored = quantising.encode(rows, row_scales, storage)
        elif scale is None:
            stored = rows.astype(pages.dtype)
        else:
            ratios, largest = rows / row_scales, quantising.largest_of(storage)
            saturated = np.where(np.isfinite(rows), ratios.clip(-largest, largest), ratios)
            stored = saturated.astype(pages.dtype)
    return [*writes, _Write(pages_name, pages, stored)]


def _check_range(name: str, rows: NDArray[Any], dtype: np.dtype[Any]) -> None:
    if rows.dtype == dtype:
        return
    with np.errstate(all="ignore"):
        overflows = np.isfinite(rows) & ~np.isfinite(rows.astype(dtype))
    if overflows.any():
        raise InputError(
            f"{name} holds {float(rows[overflows][0]):g}, but {name}_pages is {dtype}, which ends "
            f"at {quantising.largest_of(dtype_of(dtype)):g}; pass a {name}_scale that brings it "
            "within range, or use wider pages"
        )


def _scales(name: str, scale: Any, pages_shape: tuple[int, ...]) -> NDArray[Any]:
    """The scale with four axes, each of length 1 unless the scale varies along it."""
    if not host_arrays.is_array(scale):
        return np.full((1, 1, 1, 1), 1.0 if scale is None else checks.finite_number(name, scale))
    scales, target = host_arrays.floats(name, scale), (*pages_shape[:3], 1)
    shape = (1,) * (4 - scales.ndim) + scales.shape
    if len(shape) > 4 or any(n not in (1, full) for n, full in zip(shape, target, strict=True)):
        raise InputError(
            f"{name} must broadcast to (pages, page_size, Hkv, 1) = {target}, "
            f"got shape {scales.shape}"
        )
    return without_repeats(scales.reshape(shape))


def _fill_scales(name: str, scale: Any, rows: NDArray[Any], pages: NDArray[Any]) -> _Write:
    target = host_arrays.view(name, scale, writing=True)
    target = without_repeats(target[(None,) * (4 - target.ndim)])
    if target.itemsize < 4:
        raise InputError(f"{name} must be float32 or float64 to be filled in, got {target.dtype}")
    storage = dtype_of(pages.dtype)
    if storage in FLOATING:
        return _Write(name, target, np.ones((len(rows), 1, 1), target.dtype))
    axes = (1, 2) if target.shape[2] == 1 else (2,)
    return _Write(name, target, quantising.fitted_scale(rows, axes, storage, target.dtype))


def without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    if not array.size:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def _check_separate(writes: list[_Write]) -> None:
    for first, second in itertools.combinations(writes, 2):
        if share_memory(first.target, second.target):
            raise InputError(f"{first.name} overlaps {second.name} in memory; pass separate arrays")


def _like_lengths(kv_lengths: Any, dtype: np.dtype[Any], lengths: NDArray[np.int64]) -> Any:
    if not host_arrays.is_array(kv_lengths):
        return lengths
    if int(lengths.max(initial=0)) > np.iinfo(dtype).max:
        raise InputError(f"kv_lengths is {dtype}, which cannot hold {lengths.max()}; widen it")
    return host_arrays.result_like(kv_lengths, lengths, dtype)
