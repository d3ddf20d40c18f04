"""Writes new keys and values into a paged cache."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._api.types import AnyArray, BlockTable, Floats, Integers, Layout, Offsets
from anyattn._backends.cpu.slots import Appended, Purpose
from anyattn._call import appending, host_arrays
from anyattn._call.adapters import framework_of
from anyattn._core import checks
from anyattn._core.arrays import share_memory, without_repeats
from anyattn._core.dtypes import FLOATING, QUANTISED, dtype_of
from anyattn._core.errors import InputError
from anyattn._frameworks.torch import uncompiled
from anyattn._problem import sequences

_PAGES = int(Purpose.PAGES)
_NO_ROTARY = (None, None, None, None, False, False)


@uncompiled
def append_to_pages(
    k_pages: AnyArray,
    v_pages: AnyArray,
    k: AnyArray,
    v: AnyArray,
    block_table: BlockTable,
    kv_lengths: Integers,
    *,
    cu_seqlens: Offsets | None = None,
    layout: Layout = "bhsd",
    k_scale: Floats | None = None,
    v_scale: Floats | None = None,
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
            coarser array is only read, and values beyond its range saturate. So is a scale for
            each channel, `(pages or 1, 1, Hkv or 1, D)`. Integer pages need one of these.

    Returns:
        The new lengths: an array like `kv_lengths`, or a NumPy array if that was not one.
    """
    # The fields of an `Appended`, which takes ten times as long to make.
    given = (_PAGES, k_pages, v_pages, k, v, block_table, kv_lengths, layout, cu_seqlens)
    arguments = (*given, k_scale, v_scale, *_NO_ROTARY)
    frame = appending.warm(arguments)
    if frame and getattr(kv_lengths, "ndim", None) != 0:
        if type(kv_lengths) is int:
            new_lengths = np.empty(frame.batch, np.int64)
        else:
            empty_like = framework_of("kv_lengths", kv_lengths).allocator_like(kv_lengths)
            new_lengths = empty_like(kv_lengths)
        if frame.accepts(new_lengths):
            frame.write(arguments)
            return new_lengths
    return _check_and_append(Appended(*arguments))


def _check_and_append(given: Appended) -> Any:
    pages = {name: _pages(name, getattr(given, name)) for name in ("k_pages", "v_pages")}
    k_pages, v_pages = pages.values()
    if k_pages.shape[:3] != v_pages.shape[:3]:
        raise InputError(
            "k_pages and v_pages must agree in pages, page size and heads; "
            f"got shapes {k_pages.shape} and {v_pages.shape}"
        )
    table = host_arrays.integers("block_table", given.block_table)
    if table.ndim != 2:
        raise InputError(f"block_table must be (B, max_pages), got shape {table.shape}")
    k, v, offsets = _new_tokens(given.k, given.v, len(table), given.cu_seqlens, given.layout)
    given_lengths = host_arrays.integers("kv_lengths", given.lengths)
    capacity = table.shape[1] * k_pages.shape[1]
    lengths = checks.per_batch("kv_lengths", given_lengths, len(table), 0, capacity)

    written, read = dict(pages), {"k": k, "v": v}
    numbers: dict[str, float] = {}
    for name, rows in (("k", k), ("v", v)):
        target, scale_name = pages[f"{name}_pages"], f"{name}_scale"
        scale = getattr(given, scale_name)
        _check_rows(name, rows, target, scale)
        if host_arrays.is_array(scale):
            scales, is_filled_in = _scales(scale_name, scale, target.shape)
            (written if is_filled_in else read)[scale_name] = scales
        elif scale is not None:
            numbers[scale_name] = checks.finite_number(scale_name, scale)
    for (name, first), (other, second) in itertools.combinations(written.items(), 2):
        if share_memory(first, second):
            raise InputError(f"{name} overlaps {other} in memory; pass separate arrays")
    read = {name: appending.apart(array, [*written.values()]) for name, array in read.items()}

    places = {"block_table": table.astype(np.int64), "lengths": lengths, "cu_seqlens": offsets}
    changes: dict[str, Any] = {**written, **read, **numbers, **places, "layout": "bshd"}
    call = given._replace(**changes)
    frame, new_lengths = appending.checked(call, given.k_pages), np.empty_like(lengths)
    if not frame.accepts(new_lengths):
        raise frame.error(call._replace(block_table=table))
    result = _like_lengths(given.lengths, given_lengths.dtype, new_lengths)
    frame.write(call)
    return result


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
    appending.check_own_slots(name, pages)
    return pages


def _new_tokens(
    k: Any, v: Any, batch: int, cu_seqlens: Any, layout: Any
) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.int64] | None]:
    """k and v with their heads after their tokens, and the offsets if they are packed."""
    checks.layout(layout)
    k, v = host_arrays.floats("k", k), host_arrays.floats("v", v)
    if k.shape[:-1] != v.shape[:-1]:
        raise InputError(f"k and v may differ only in head size, got {k.shape} and {v.shape}")
    if cu_seqlens is not None:
        if k.ndim != 3:
            raise InputError(f"with cu_seqlens, k must be (tokens, Hkv, D); got shape {k.shape}")
        return k, v, packed_offsets("cu_seqlens", cu_seqlens, batch, len(k))
    if k.ndim != 4 or len(k) != batch:
        raise InputError(
            f"k must have 4 axes and block_table's batch size of {batch}, or be (tokens, Hkv, D) "
            f"with cu_seqlens; got shape {k.shape}"
        )
    if layout == "bhsd":
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    return k, v, None


def packed_offsets(name: str, given: Any, batch: int, tokens: int) -> NDArray[np.int64]:
    """Where each sequence's new tokens start in a packed k, and then their total."""
    offsets = sequences.offsets(name, host_arrays.integers(name, given))
    if len(offsets) != batch + 1:
        raise InputError(
            f"{name} must have one more entry than block_table has rows, shape ({batch + 1},); "
            f"got shape {offsets.shape}"
        )
    if offsets[-1] != tokens:
        raise InputError(f"{name} must end at k's {tokens} tokens, got {offsets[-1]}")
    return offsets


def _check_rows(name: str, rows: NDArray[Any], pages: NDArray[Any], scale: Any) -> None:
    if rows.shape[-2:] != pages.shape[2:]:
        raise InputError(
            f"{name} must have the heads and head size of {name}_pages, {pages.shape[2:]}; "
            f"got {rows.shape[-2:]}. Is layout right?"
        )
    if scale is None and (storage := dtype_of(pages.dtype)).kind == "int":
        raise InputError(
            f"{name}_pages is {storage}, so {name}_scale is needed: a number, or a float32 array "
            f"of shape {(*pages.shape[:3], 1)} to fill in"
        )


def _scales(name: str, scale: Any, pages: tuple[int, ...]) -> tuple[NDArray[Any], bool]:
    """The scale with four axes, and whether it has an entry for each slot, to be filled in."""
    given = host_arrays.floats(name, scale)
    scales = given[(None,) * (4 - given.ndim) + (...,)]
    is_per_channel = scales.shape[-1] != 1
    if (
        scales.ndim > 4
        or any(n not in (1, full) for n, full in zip(scales.shape, pages, strict=True))
        or (is_per_channel and scales.shape[1] > 1 and scales.strides[1])
    ):
        raise InputError(
            f"{name} must broadcast to (pages, page_size, Hkv, 1) = {(*pages[:3], 1)}, or for "
            f"each channel to (pages, 1, Hkv, D) = {(pages[0], 1, *pages[2:])}; "
            f"got shape {given.shape}"
        )
    if is_per_channel or without_repeats(scales).shape[:2] != pages[:2]:
        # A copy must not spread a broadcast scale over every slot.
        return scales[tuple(slice(None if step else 1) for step in scales.strides[:3])], False
    target = host_arrays.view(name, scale, writing=True).reshape(scales.shape)
    if target.itemsize < 4:
        raise InputError(f"{name} must be float32 or float64 to be filled in, got {target.dtype}")
    return without_repeats(target), True


def _like_lengths(kv_lengths: Any, dtype: np.dtype[Any], lengths: NDArray[np.int64]) -> Any:
    if not host_arrays.is_array(kv_lengths):
        return lengths
    if int(lengths.max(initial=0)) > np.iinfo(dtype).max:
        raise InputError(f"kv_lengths is {dtype}, which cannot hold {lengths.max()}; widen it")
    return host_arrays.result_like(kv_lengths, lengths, dtype)
