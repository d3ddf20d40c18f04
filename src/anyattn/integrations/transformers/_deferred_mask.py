"""A mask that carries its structure past a model's own code, to the attention function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from anyattn.errors import UnsupportedError
from anyattn.integrations.transformers._visibility import Visibility


class LazyValues:
    """Shared by a mask and its detached aliases, as a tensor's memory is."""

    def __init__(self, build: Callable[[], torch.Tensor]) -> None:
        self._build = build
        self.built: torch.Tensor | None = None

    def get(self) -> torch.Tensor:
        if self.built is None:
            self.built = self._build()
        return self.built


class DeferredMask(torch.Tensor):
    """Eager attention's additive `(B, 1, Sq, Sk)` mask, built only if something reads it.

    Most models pass their mask straight to the attention function, which takes `visibility`
    instead. Some slice it, edit it or add it to scores of their own. Those get the values that
    eager attention would have given them, and so stay right.
    """

    visibility: Visibility
    _lazy: LazyValues
    _sizes: tuple[int, ...]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[DeferredMask],
        visibility: Visibility,
        values: LazyValues,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> DeferredMask:
        mask = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device(device))
        mask.visibility, mask._lazy, mask._sizes = visibility, values, tuple(shape)
        return mask

    def visibility_for(self, batch: int, queries: int, keys: int) -> Visibility:
        # Values that have been handed out may have been edited, and other sizes broadcast.
        if self._lazy.built is None and self._sizes == (batch, 1, queries, keys):
            return self.visibility
        return Visibility(self.dense())

    def dense(self) -> torch.Tensor:
        return self._lazy.get()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is torch.ops.aten.detach.default:
            # Reentrant checkpointing detaches a layer's inputs without reading them.
            (mask,) = args
            return cls(mask.visibility, mask._lazy, mask.shape, mask.dtype, mask.device)
        if operator is torch.ops.aten.logical_not.default:
            # On eager's zeros for "keep", this would hide the very keys that should be seen.
            raise UnsupportedError(
                'this model reads its mask as a boolean one; use attn_implementation="sdpa"'
            )
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return operator(*args, **kwargs)
