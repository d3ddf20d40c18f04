"""Lengths, offsets and page numbers under `validate=False`, which stay where they are.

Only their shapes and dtypes are checked. The kernels clamp the values.
"""

from __future__ import annotations

from typing import Any

from anyattn._call.parsing import borrow
from anyattn._core.arrays import Array
from anyattn._core.errors import InputError
from anyattn._problem.model import Ragged
from anyattn._problem.options import Arguments
from anyattn._problem.shapes import broadcast


class Unchecked:
    def __init__(self, given: Arguments) -> None:
        self._device = given.q.form.device
        self.arrays: dict[str, Array] = {}
        is_ragged = given.block_table is not None or given.cu_seqlens_k is not None
        self.ragged = self._place(given) if is_ragged else None

    @property
    def holds_lengths(self) -> bool:
        return "kv_lengths" in self.arrays or "cu_seqlens_q" in self.arrays

    def keeps(self, name: str, field: str, value: Any, batch: int) -> bool:
        """Takes one integer for each batch entry, if they are on the device."""
        if not self._is_on_device(name, value):
            return False
        array = self._integers(name, value)
        self.arrays[field] = array._replace(form=broadcast(name, array.form, "(B,)", (batch,)))
        return True

    def _place(self, given: Arguments) -> Ragged:
        cu_seqlens_q, cu_seqlens_k = given.cu_seqlens_q, given.cu_seqlens_k
        block_table, is_paged = given.block_table, given.block_table is not None
        width = None
        if is_paged:
            count, width = self._require("block_table", block_table, "(B, max_pages)", 2)
        else:
            count = self._require("cu_seqlens_k", cu_seqlens_k, "(sequences + 1,)", 1)[0] - 1
        packed = cu_seqlens_q is not None or not is_paged
        if packed:
            (entries,) = self._require("cu_seqlens_q", cu_seqlens_q, "(sequences + 1,)", 1)
            if count < 0 or entries != count + 1:
                raise InputError(
                    f"cu_seqlens_q must have {max(count, 0) + 1} entries, one more than there are "
                    f"sequences of keys; got {entries}"
                )
        return Ragged(count, packed, width)

    def _require(self, name: str, value: Any, axes: str, rank: int) -> tuple[int, ...]:
        if not self._is_on_device(name, value):
            raise InputError(f"with validate=False, {name} must be an array on {self._device}")
        self.arrays[name] = self._integers(name, value)
        shape = self.arrays[name].form.shape
        if len(shape) != rank:
            raise InputError(f"{name} must be shaped {axes}, got shape {shape}")
        return shape

    def _is_on_device(self, name: str, value: Any) -> bool:
        return hasattr(value, "__dlpack__") and borrow(name, value).form.device == self._device

    def _integers(self, name: str, value: Any) -> Array:
        array = borrow(name, value)
        if array.form.dtype.kind != "int":
            raise InputError(f"{name} must hold integers, got dtype {array.form.dtype}")
        return array
