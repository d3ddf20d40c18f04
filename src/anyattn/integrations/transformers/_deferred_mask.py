"""A mask that carries its structure past a model's own code, to the attention function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from anyattn._core.errors import UnsupportedError
from anyattn._frameworks.torch.private import (
    no_torch_function,
    tensor_without_memory,
    tree_map_only,
)
from anyattn.integrations.transformers._visibility import Visibility


class LazyValues:
    """Shared by a mask, its aliases and its slices, as a tensor's memory is."""

    def __init__(self, build: Callable[[], torch.Tensor]) -> None:
        self._build = build
        self.built: torch.Tensor | None = None

    def get(self) -> torch.Tensor:
        if self.built is None:
            self.built = self._build()
        return self.built


class DeferredMask(torch.Tensor):
    """Eager attention's additive `(B, 1, Sq, Sk)` mask, built only if something reads it.

    Most models pass their mask, or some of its rows, straight to the attention function, which
    takes its structure instead. Some edit it or add it to scores of their own. Those get the
    values that eager attention would have given them, and so stay right.
    """

    _visibility: Visibility
    _lazy: LazyValues
    _sizes: tuple[int, ...]
    _rows: range

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(
        cls: type[DeferredMask],
        visibility: Visibility,
        values: LazyValues,
        sizes: tuple[int, ...],
        rows: range,
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> DeferredMask:
        """`rows` of the whole mask, which the first three arguments describe."""
        shape = (*sizes[:2], len(rows), sizes[3])
        mask = tensor_without_memory(cls, shape, dtype, torch.device(device))
        mask._visibility, mask._lazy, mask._sizes, mask._rows = visibility, values, sizes, rows
        return mask

    def visibility_for(self, batch: int, queries: int, keys: int) -> Visibility:
        # Values that have been handed out may have been edited, and other sizes broadcast.
        if self._lazy.built is not None or self.shape != (batch, 1, queries, keys):
            return Visibility(self.dense())
        if queries == self._sizes[2]:
            return self._visibility
        return self._visibility.of_rows(self._rows, *self._sizes[2:])

    def dense(self) -> torch.Tensor:
        return self._lazy.get()[:, :, self._rows.start : self._rows.stop]

    def _view(self, rows: range) -> DeferredMask:
        return type(self)(self._visibility, self._lazy, self._sizes, rows, self.dtype, self.device)

    def _rows_kept(
        self, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
    ) -> range | None:
        """Takes `aten.slice`'s arguments. None if that cuts anything but a run of rows."""
        cut, whole = slice(start, end, step), range(self.shape[dim])
        if whole[cut] == whole:
            return self._rows
        return self._rows[cut] if dim % 4 == 2 and step == 1 else None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        aten = torch.ops.aten
        if operator in (aten.detach.default, aten.alias.default):
            # Reentrant checkpointing detaches a layer's inputs without reading them.
            return args[0]._view(args[0]._rows)
        if operator is aten.slice.Tensor and (rows := args[0]._rows_kept(*args[1:])):
            # Gemma 4's last layers take only the rows whose logits are wanted.
            return args[0]._view(rows)
        if operator is aten.logical_not.default:
            # On eager's zeros for "keep", this would hide the very keys that should be seen.
            raise UnsupportedError(
                'this model reads its mask as a boolean one; use attn_implementation="sdpa"'
            )
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return operator(*args, **kwargs)
