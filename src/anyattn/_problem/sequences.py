"""Checks where the sequences of a ragged batch lie, so that no kernel can leave its arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._core.checks import copied, per_batch, shown
from anyattn._core.errors import InputError
from anyattn._problem.model import Problem, Sequences

Integers = NDArray[np.int64]


def integer_array(name: str, value: Any, axes: tuple[str, ...]) -> Integers:
    """A private copy, which cannot change after it has been checked."""
    values = copied(value)
    if values.dtype.kind not in "iu" and values.size:
        raise InputError(f"{name} must hold integers, in rows of one length; got {shown(value)}")
    if values.ndim != len(axes):
        raise InputError(f"{name} must be shaped ({', '.join(axes)}), got shape {values.shape}")
    return values.astype(np.int64, order="C", copy=False)


def offsets(name: str, value: Any) -> Integers:
    values = integer_array(name, value, ("sequences + 1",))
    if not values.size or values[0] != 0:
        raise InputError(f"{name} must start with 0, got {shown(values.tolist())}")
    falls = values[1:] < values[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise InputError(
            f"{name} must never decrease, got {values[at]} and then {values[at + 1]} at entry "
            f"{at + 1}; it holds each sequence's first token, then the total"
        )
    return values


def packed(
    problem: Problem, q_offsets: Integers, k_offsets: Integers, kv_lengths: Any
) -> tuple[Sequences, Integers]:
    """The sequences of `varlen_attention`, and their numbers of keys."""
    if len(k_offsets) != len(q_offsets):
        raise InputError(
            f"cu_seqlens_k must have {len(q_offsets)} entries, as cu_seqlens_q has; "
            f"got {len(k_offsets)}"
        )
    queries = _spans("q", q_offsets, problem.q.shape[2])
    k_starts, lengths = _spans("k", k_offsets, problem.k.shape[2])
    if kv_lengths is not None:
        used = per_batch("kv_lengths", kv_lengths, problem.batch, 0, problem.k.shape[2])
        check_within("kv_lengths", used, lengths, "keys")
        lengths = used
    _check_masks_cover(problem, queries[1], lengths)
    return Sequences(*queries, k_starts, None), lengths


def paged(
    problem: Problem, q_offsets: Integers | None, table: Integers, kv_lengths: Any
) -> tuple[Sequences, Integers]:
    """The sequences of `paged_attention`, and their numbers of keys."""
    pages, _, page_size, _ = problem.k.shape
    zeros = np.zeros(problem.batch, np.int64)
    if q_offsets is None:
        queries = zeros, zeros + problem.queries
    elif len(q_offsets) == problem.batch + 1:
        queries = _spans("q", q_offsets, problem.q.shape[2])
    else:
        raise InputError(
            f"cu_seqlens_q must have one more entry than block_table's {problem.batch} rows, "
            f"got {len(q_offsets)}"
        )
    lengths = per_batch("kv_lengths", kv_lengths, problem.batch, 0, table.shape[1] * page_size)
    # Read as unsigned, a negative page number is a huge one.
    faults = table.view(np.uint64) >= pages
    if faults.any():
        faults &= np.arange(table.shape[1]) * page_size < lengths[:, None]
        if faults.any():
            entry, column = np.argwhere(faults)[0]
            raise InputError(
                f"block_table[{entry}, {column}] must be the number of one of the {pages} pages, "
                f"counted from 0; got {table[entry, column]}"
            )
    _check_masks_cover(problem, queries[1], lengths)
    return Sequences(*queries, zeros, table), lengths


def check_within(name: str, used: Integers, room: Integers, tokens: str) -> None:
    if (used > room).any():
        at = int((used > room).argmax())
        raise InputError(
            f"{name}[{at}] must be at most that sequence's {room[at]} {tokens}, got {used[at]}"
        )


def _spans(tensor: str, bounds: Integers, tokens: int) -> tuple[Integers, Integers]:
    if bounds[-1] != tokens:
        raise InputError(
            f"cu_seqlens_{tensor} must end with {tensor}'s {tokens} tokens, got {bounds[-1]}"
        )
    return bounds[:-1], bounds[1:] - bounds[:-1]


def _check_masks_cover(problem: Problem, q_lengths: Integers, kv_lengths: Integers) -> None:
    if problem.masks:
        needed = (int(q_lengths.max(initial=0)), int(kv_lengths.max(initial=0)))
        if needed[0] > problem.queries or needed[1] > problem.keys:
            raise InputError(
                f"{' and '.join(problem.masks)} must cover the longest sequence, (Sq, Sk) = "
                f"{needed}; got {(problem.queries, problem.keys)}"
            )
