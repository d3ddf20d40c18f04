"""A decode step on the CPU, where one kernel turns and stores the new tokens."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyattn._api.paging import packed_offsets
from anyattn._api.routing import attend
from anyattn._backends.cpu.slots import Appended, Purpose
from anyattn._call import appending, host_arrays, inference
from anyattn._core.dtypes import dtype_of
from anyattn._core.errors import InputError
from anyattn._frameworks.torch.tensors import allocate, is_frozen
from anyattn._problem.options import PLACES, Arguments, replaced
from anyattn._problem.sequences import Integers
from anyattn.integrations.flash_attn._conventions import widened
from anyattn.integrations.flash_attn._kvcache.step import (
    Rotary,
    Step,
    check_before_writing,
    check_room,
    page_table,
    per_sequence,
)

_SHARED_PAGES = int(Purpose.SHARED_PAGES)
_Q_LENGTHS, _KV_LENGTHS, _BLOCK_TABLE = map(
    PLACES.__getitem__, ("q_lengths", "kv_lengths", "block_table")
)


def run_if_warm(
    q: Any, k_cache: Any, v_cache: Any, k: Any, v: Any, cos: Any, sin: Any, lengths: Any,
    rows: Any, table: Any, settings: tuple[Arguments, bool, bool],
) -> Any:  # fmt: skip
    """Leaves the checks to generated code. Gives None, with nothing written, if that refuses."""
    if not (
        type(q) is type(k_cache) is type(v_cache) is type(k) is type(v) is Tensor
        and (cos is sin is None or type(cos) is type(sin) is Tensor)
        and q.dtype is k_cache.dtype is v_cache.dtype
        and q.is_cpu
        and len(shape := q.shape) == 4
        and not (is_frozen(k_cache) or is_frozen(v_cache))
    ):
        return None
    if rows is not None:
        if table is not None or type(rows) is not Tensor or rows.dim() != 1:
            return None
        table = rows.unsqueeze(1)
    elif table is None:
        table = _own_rows(shape[0])
    blank, is_interleaved, is_ordered = settings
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


def run(step: Step) -> Any:
    (q, k_cache, _), batch = step.attention[:3], step.batch
    table = _table(step, len(k_cache))
    capacity = table.shape[1] * k_cache.shape[1]
    given = capacity if step.cache_seqlens is None else step.cache_seqlens
    lengths = per_sequence("cache_seqlens", given, batch, capacity)
    places: dict[str, Any] = {"block_table": table, "kv_lengths": lengths}
    if step.attention.q_lengths is None:
        places["q_lengths"] = q.shape[1]
    if step.cache_leftpad is not None:
        places["mask"] = _after_padding(step.cache_leftpad, lengths, capacity)
    if step.k is None:
        return attend(replaced(step.attention, places))

    if (offsets := step.cu_seqlens_k_new) is not None:
        offsets = packed_offsets("cu_seqlens_k_new", offsets, batch, len(step.k))
    new = step.k.shape[1] if offsets is None else np.diff(offsets)
    check_room(lengths, new, capacity)
    if step.rotary:
        _check_positions(step.rotary, lengths, q.shape[1], step.k.shape[1])
    attention = replaced(step.attention, places | {"kv_lengths": lengths + new})
    check_before_writing(attention)
    turned = _append(step, table, lengths, offsets)
    return inference.infer(attention._replace(q=turned), turned)


def _table(step: Step, rows: int) -> Integers:
    if step.block_table is not None:
        return page_table(step.block_table, step.batch)
    if step.cache_batch_idx is not None:
        return per_sequence("cache_batch_idx", step.cache_batch_idx, step.batch, rows - 1)[:, None]
    return _own_rows(step.batch)


@lru_cache(maxsize=256)
def _own_rows(batch: int) -> Integers:
    return np.arange(batch, dtype=np.int64)[:, None]


def _after_padding(leftpad: Any, lengths: Integers, capacity: int) -> Tensor:
    """One row of mask for each sequence, which the kernels read as a range of keys."""
    starts = per_sequence("cache_leftpad", leftpad, len(lengths), capacity)
    for i in np.flatnonzero(starts > lengths):
        raise InputError(
            f"cache_leftpad[{i}] must be at most cache_seqlens[{i}] = {lengths[i]}, which counts "
            f"the padding too; got {starts[i]}"
        )
    return torch.from_numpy(np.arange(capacity) >= starts[:, None, None, None])


def _check_positions(rotary: Rotary, starts: Integers, queries: int, new: int) -> None:
    steps, (rows, pairs) = max(queries if rotary.is_ordered else 1, new), rotary.cos.shape
    if starts.size and steps and pairs and (last := max(starts.tolist()) + steps - 1) >= rows:
        raise InputError(f"rotary_cos has {rows} rows, but position {last} is needed")


def _append(step: Step, table: Integers, lengths: Integers, offsets: Integers | None) -> Tensor:
    """Returns q, turned."""
    (q, k_cache, v_cache), rotary = step.attention[:3], step.rotary
    caches = [
        host_arrays.view(name, cache, writing=True)
        for name, cache in (("k_cache", k_cache), ("v_cache", v_cache))
    ]

    def source(name: str, tensor: Tensor) -> Any:
        return appending.apart(host_arrays.floats(name, widened(tensor)), caches)

    k_pages, v_pages = caches
    new, table = (source("k", step.k), source("v", step.v)), table.astype(np.int64)
    call = Appended(_SHARED_PAGES, k_pages, v_pages, *new, table, lengths, "bshd", offsets)
    if rotary:
        turned = allocate(dtype_of((values := source("q", q)).dtype), values.shape)
        tables = source("rotary_cos", rotary.cos), source("rotary_sin", rotary.sin)
        call = call._replace(
            q=values, q_pages=turned.to_numpy(), **Rotary(*tables, *rotary[2:])._asdict()
        )
        q = turned.owner
    frame = appending.checked(call, k_cache)
    if not frame.accepts(np.empty_like(lengths)):
        raise frame.error(call)
    frame.write(call)
    return q  # type: ignore[no-any-return]
