"""One decode step, and the checks of it that are the same on any device."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from anyattn._call import appending
from anyattn._call.parsing import on_host
from anyattn._call.preparing import prepare_call
from anyattn._core.arrays import Array, Form, share_memory
from anyattn._core.checks import per_batch
from anyattn._core.errors import InputError
from anyattn._frameworks.torch.subclasses import check_writable
from anyattn._frameworks.torch.tensors import borrow_for_writing, check_tensor, is_frozen
from anyattn._problem.options import Arguments
from anyattn._problem.sequences import Integers, integer_array
from anyattn.integrations.flash_attn._conventions import DENSE, PACKED, check_angles


class Rotary(NamedTuple):
    cos: Any
    sin: Any
    is_interleaved: bool
    is_ordered: bool
    """If not, all of q stands at the first new position."""


class Step(NamedTuple):
    attention: Arguments
    """Of q over the caches, without their lengths and pages."""
    k: Any
    v: Any
    rotary: Rotary | None
    cache_seqlens: Any
    cache_batch_idx: Any
    block_table: Any
    cache_leftpad: Any = None
    cu_seqlens_k_new: Any = None

    @property
    def batch(self) -> int:
        offsets = self.attention.cu_seqlens_q
        return len(self.attention.q) if offsets is None else len(offsets) - 1

    def check(self) -> None:
        """All that needs no tensor's values."""
        (q, k_cache, _), batch = self.attention[:3], self.batch
        if self.k is not None or self.v is not None:
            self._check_new_tokens()
            if self.cache_seqlens is None:
                raise InputError("cache_seqlens is needed with k and v, to say where they go")
            if self.rotary:
                _check_rotary(self.rotary, q.device, min(q.shape[-1], self.k.shape[-1]))
        elif self.rotary:
            raise InputError("rotary_cos and rotary_sin apply only when new k and v are given")
        if self.cache_batch_idx is not None and self.block_table is not None:
            raise InputError("cache_batch_idx cannot be used with a page table; index the table")
        if self.cache_batch_idx is None and self.block_table is None and len(k_cache) < batch:
            raise InputError(
                f"k_cache must have a row for each of q's {batch} sequences, got {len(k_cache)}"
            )

    def _check_new_tokens(self) -> None:
        if (offsets := self.cu_seqlens_k_new) is not None:
            check_tensor("cu_seqlens_k_new", offsets)
            if offsets.shape != (shape := (self.batch + 1,)):
                raise InputError(f"cu_seqlens_k_new must be {shape}, got {tuple(offsets.shape)}")
        for name, new, cache in zip("kv", (self.k, self.v), self.attention[1:3], strict=True):
            check_tensor(name, new, DENSE if offsets is None else PACKED)
            tokens = (self.batch, self.k.shape[1]) if offsets is None else (len(self.k),)
            wanted = (*tokens, *cache.shape[2:])
            if new.shape != wanted or new.dtype != cache.dtype or new.device != cache.device:
                raise InputError(
                    f"{name} must be {wanted}, {cache.dtype} and on {cache.device} to go into "
                    f"{name}_cache; got {tuple(new.shape)}, {new.dtype} and {new.device}"
                )


def _check_rotary(rotary: Rotary, device: torch.device, headdim: int) -> None:
    check_angles(("rotary_cos", "rotary_sin"), rotary.cos, rotary.sin, headdim)
    for name, table in (("rotary_cos", rotary.cos), ("rotary_sin", rotary.sin)):
        if not table.is_floating_point() or table.device != device:
            raise InputError(
                f"{name} must be floating and on {device}, got {table.dtype} on {table.device}"
            )


def per_sequence(name: str, value: Any, batch: int, highest: int) -> Integers:
    return per_batch(name, on_host(name, value), batch, 0, highest)


def page_table(table: Any, batch: int) -> Integers:
    found = integer_array("block_table", on_host("block_table", table), ("batch", "max_blocks"))
    if len(found) != batch:
        raise InputError(f"block_table must have q's {batch} rows, got shape {found.shape}")
    return found


def check_room(lengths: Integers, new: Any, capacity: int) -> None:
    for i in np.flatnonzero((ends := lengths + new) > capacity):
        raise InputError(
            f"cache_seqlens[{i}] is {lengths[i]}, so a cache of {capacity} tokens has no room "
            f"for {ends[i] - lengths[i]} more"
        )


def check_before_writing(attention: Arguments) -> None:
    """Of the call that will follow, while the caches are still as they were."""
    inputs = prepare_call(attention).inputs
    for name, cache in (("k_cache", attention.k), ("v_cache", attention.v)):
        check_writable(name, cache)
        if cache.is_neg() or 0 in cache.stride():
            appending.check_own_slots(name, borrow_for_writing(name, cache).to_numpy())
        if is_frozen(cache):
            raise InputError(f"{name} was made under inference_mode, and can change only there")
    if _overlap(inputs.k.form, inputs.v.form, inputs.v.address - inputs.k.address):
        raise InputError("k_cache overlaps v_cache in memory; pass separate tensors")


@lru_cache(maxsize=1024)
def _overlap(first: Form, second: Form, distance: int) -> bool:
    """Only addresses are compared, so the views need no memory behind them."""
    start = 1 + max(-distance, 0)
    views = (Array(first, start, None), Array(second, start + distance, None))
    return share_memory(*(each.to_numpy() for each in views))
