"""One layer's keys and values, in memory that has room for more."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from anyattn._api.paging import append_to_pages
from anyattn._frameworks.torch.private import storage_users
from anyattn._frameworks.torch.tensors import is_frozen
from anyattn.integrations.transformers._stored import QuantisedStates

States = tuple[torch.Tensor, torch.Tensor]
"""Keys and values, each `(B, Hkv, S, D)`."""


def _room_after(tokens: int) -> int:
    """Growing by an eighth moves each token about nine times in all, and wastes little."""
    return max(tokens // 8, 64)


class Buffers:
    """The slots `start:stop` are in use, and `states` are views of them.

    A tensor that was handed out never changes, as under a cache that copies itself.
    """

    def __init__(self, storage: torch.dtype | None, like: States) -> None:
        """Empty, for tokens of the same batch, heads and sizes as `like`."""
        self.storage, self.dtypes = storage, [each.dtype for each in like]
        self.parts = [
            torch.empty((*x.shape[:2], 0, x.shape[3]), dtype=storage or x.dtype, device=x.device)
            for x in like
        ]
        """k and v, followed by their scales if they are quantised."""
        if storage is not None:
            shape = (*like[0].shape[:2], 0, 1)
            self.parts += [x.new_empty(shape, dtype=torch.float32) for x in self.parts]
        self.start = self.stop = 0
        self.states: Any = (None, None)
        self._pages: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pages": None}  # pickle would give each view memory of its own.

    @classmethod
    def holding(cls, storage: torch.dtype | None, states: States) -> Buffers:
        buffers = cls(storage, states)
        parts = _parts_of(states)
        if [part.dtype for part in parts] == [part.dtype for part in buffers.parts]:
            buffers.parts, buffers.stop = parts, states[0].shape[2]
            buffers._move()
            buffers.states = buffers.last()
        else:
            buffers.append(*states)
        return buffers

    def append(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        count, first = keys.shape[2], self.parts[0]
        if self.stop + count > first.shape[2] or is_frozen(first):
            self._move(count)
        if self.storage is None:
            self.parts[0].narrow(2, self.stop, count).copy_(keys)
            self.parts[1].narrow(2, self.stop, count).copy_(values)
        elif count:
            if self._pages is None:  # Each sequence is one long page.
                table = np.arange(keys.shape[0])[:, None]
                self._pages = (table, *(part.transpose(1, 2) for part in self.parts))
            table, k, v, k_scale, v_scale = self._pages
            append_to_pages(k, v, keys, values, table, self.stop, k_scale=k_scale, v_scale=v_scale)
        self.stop += count
        self.states = self.last()

    def last(self, most: int | None = None) -> States:
        """Views of the newest tokens."""
        start = self.start if most is None else max(self.start, self.stop - most)
        k, v, *scales = [part.narrow(2, start, self.stop - start) for part in self.parts]
        if not scales:
            return k, v
        k_dtype, v_dtype = self.dtypes
        return QuantisedStates(k, scales[0], k_dtype), QuantisedStates(v, scales[1], v_dtype)

    def keep_last(self, most: int) -> None:
        dropped = self.stop - self.start - most
        if dropped > 0:
            self.start += dropped
            if dropped > _room_after(most):  # A long prompt must not keep its memory.
                self._move()
            self.states = self.last()

    def select(self, rows: torch.Tensor) -> None:
        """Rearranges the batch, room and all, so that the next token needs no second copy."""
        self.parts = [part.index_select(0, rows) for part in self.parts]
        self.states, self._pages = self.last(), None

    def follow(self, states: States) -> bool:
        """Takes up `states` if they are a run of these slots, and the slots after it are free."""
        if states[0] is self.states[0] and states[1] is self.states[1]:
            return True
        self.states, self._pages, given = (None, None), None, _parts_of(states)
        start, count = given[0].storage_offset() // self.parts[0].stride(2), given[0].shape[2]
        if len(given) != len(self.parts) or start + count > self.parts[0].shape[2]:
            return False
        for part, view in zip(self.parts, given, strict=True):
            if view.device != part.device or not part.narrow(2, start, count).is_set_to(view):
                return False
            # The part and this view are two users. Any other may still show the cropped tokens.
            if start + count < self.stop and storage_users(part) > 2:
                return False
        self.start, self.stop, self.states = start, start + count, states
        return True

    def _move(self, extra: int = 0) -> None:
        """Copies the tokens to the front of new memory, with room for `extra` and then some."""
        count, parts = self.stop - self.start, []
        capacity = count + extra + _room_after(count + extra)
        for old in self.parts:
            new = old.new_empty((*old.shape[:2], capacity, old.shape[3]))
            new[:, :, :count] = old[:, :, self.start : self.stop]
            new[:, :, count + extra :].zero_()  # A saved cache must not carry stray memory.
            parts.append(new)
        self.parts, self.start, self.stop, self._pages = parts, 0, count, None


def _parts_of(states: States) -> list[torch.Tensor]:
    k, v = states
    if isinstance(k, QuantisedStates) and isinstance(v, QuantisedStates):
        return [k.stored, v.stored, k.scale, v.scale]
    return [k, v]
