"""Restates a workload in the terms that the peers share, ahead of the timing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._api import prepare
from anyattn._problem.visibility import key_ranges
from anyattn.workbench._bench.workload import Workload, aligned

# Past this, a folded mask costs more than sharing K and V saves.
_MOST_QUERIES_TO_FOLD = 16


class Arrangement(NamedTuple):
    """`(B, H, S, D)` inputs whose result, reshaped to `out_shape`, is the workload's."""

    notes: tuple[str, ...]
    q: NDArray[Any]
    k: NDArray[Any]
    v: NDArray[Any]
    causal: bool
    """Only with as many queries as keys, where every library agrees on its meaning."""
    mask: NDArray[np.bool_] | None
    """`(B or 1, 1, Sq, Sk)`; never together with `causal`."""
    out_shape: tuple[int, ...]

    def form(self, operator: str, *more: str) -> str:
        return ", ".join((operator, *self.notes, *more))

    def additive_mask(self, dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """The peers would otherwise convert a boolean mask to this on every call."""
        if self.mask is None:
            return None
        return aligned(np.where(self.mask, np.float32(0), np.float32(-np.inf)), dtype)


def arrangements(
    workload: Workload, *, takes_groups: bool, takes_strides: bool = False
) -> Iterator[Arrangement]:
    """The promising arrangements for an operator that has, or lacks, grouped heads."""
    plain = _plain(workload)
    if not takes_strides and not all(it.flags.c_contiguous for it in (plain.q, plain.k, plain.v)):
        q, k, v = map(aligned, (plain.q, plain.k, plain.v))
        plain = plain._replace(notes=("on contiguous copies",), q=q, k=k, v=v)
    if plain.q.shape[1] == plain.k.shape[1]:
        yield plain
        return
    unmasked = plain.mask is None and not plain.causal
    foldable = unmasked or (plain.q.shape[2] <= _MOST_QUERIES_TO_FOLD and not plain.causal)
    if foldable:
        yield _folded(plain)
    if takes_groups:
        yield plain
    elif not foldable:
        yield _repeated(plain)


def _plain(workload: Workload) -> Arrangement:
    q, k, v, options = workload.q, workload.k, workload.v, workload.options
    call = prepare(q, k, v, **options)
    plain = Arrangement((), q, k, v, False, None, call.problem.out_shape)
    if (
        options.get("causal")
        and not options.keys() & {"window", "mask"}
        and q.shape[2] == k.shape[2]
    ):
        return plain._replace(causal=True)
    starts, stops = key_ranges(call.problem, call.inputs, 0)
    if "mask" not in options and not starts.any() and (stops == k.shape[2]).all():
        return plain
    keys = np.arange(k.shape[2])
    mask = (keys >= starts[:, None]) & (keys < stops[:, None])
    return plain._replace(mask=aligned(mask[None, None] & options.get("mask", True)))


def _folded(plain: Arrangement) -> Arrangement:
    """A group's heads as further query rows of one head, so that K and V are read once."""
    batch, heads, _, size = plain.q.shape
    kv_heads = plain.k.shape[1]
    mask = None if plain.mask is None else aligned(np.tile(plain.mask, (heads // kv_heads, 1)))
    return plain._replace(
        notes=(*plain.notes, "folded"), q=plain.q.reshape(batch, kv_heads, -1, size), mask=mask
    )


def _repeated(plain: Arrangement) -> Arrangement:
    group = plain.q.shape[1] // plain.k.shape[1]
    k, v = (aligned(np.repeat(array, group, axis=1)) for array in (plain.k, plain.v))
    return plain._replace(notes=("K and V repeated",), k=k, v=v)


class Requests(NamedTuple):
    """For a serving kernel, which is causal and keeps a cache of its own. Arrays are float32."""

    q: NDArray[Any]
    k: NDArray[Any]
    v: NDArray[Any]
    """The real values, as `(B, H, S, D)`."""
    lengths: NDArray[Any]
    is_paged: bool


def requests_of(workload: Workload) -> Requests:
    is_paged = "block_table" in workload.options
    dense = workload.plain if is_paged and workload.plain else workload
    q, k, v = (
        getattr(dense, name).astype(np.float32) * dense.options.get(f"{name}_scale", 1)
        for name in "qkv"
    )
    lengths = np.broadcast_to(workload.options.get("kv_lengths", k.shape[2]), len(q))
    return Requests(q, k, v, lengths, is_paged)
