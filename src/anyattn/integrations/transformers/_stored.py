"""Keys and values that pass a model's own code in the form in which a cache stores them."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from anyattn._core.errors import UnsupportedError
from anyattn._frameworks.torch.private import (
    is_mutating,
    no_torch_function,
    tensor_without_memory,
    tree_map_only,
)


class StoredStates(torch.Tensor):
    """`(B, Hkv, S, D)` keys or values, built only if something reads them.

    Most models pass what their cache returns straight to the attention function, which reads the
    cache's own memory. A model that works on them first gets their values, and so stays right.
    """

    __torch_function__ = no_torch_function

    def dense(self) -> torch.Tensor:
        raise NotImplementedError

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __setitem__(self, index: Any, value: Any) -> None:
        raise _read_only()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_mutating(operator) and isinstance(args[0], StoredStates):
            raise _read_only()
        args, kwargs = tree_map_only(StoredStates, lambda x: x.dense(), (args, kwargs or {}))
        return operator(*args, **kwargs)


def _read_only() -> UnsupportedError:
    return UnsupportedError("the keys and values of a quantised or paged cache cannot be edited")


class QuantisedStates(StoredStates):
    """`stored * scale`, with a scale for each token of each head."""

    stored: torch.Tensor
    scale: torch.Tensor

    @staticmethod
    def __new__(
        cls: type[QuantisedStates], stored: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
    ) -> QuantisedStates:
        states = tensor_without_memory(cls, stored.shape, dtype, stored.device)
        states.stored, states.scale = stored, scale
        return states

    def dense(self) -> torch.Tensor:
        warnings.warn(
            "something other than anyattn's attention reads a quantised cache, so a layer's keys "
            "or values are widened for it; that is slower than a cache with no dtype",
            stacklevel=1,
        )
        return (self.stored.to(self.scale.dtype) * self.scale).to(self.dtype)

    def __getitem__(self, index: Any) -> torch.Tensor:
        """transformers crops a cache by slicing its tokens."""
        match index:
            case (*others, last) if isinstance(index, tuple) and _is_whole(last):
                if all(each is ... or isinstance(each, slice) for each in others):
                    return type(self)(self.stored[index], self.scale[index], self.dtype)
        return self.dense()[index]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.stored, self.scale, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantisedStates:
        stored, scale = copy.deepcopy((self.stored, self.scale), memo)
        return type(self)(stored, scale, self.dtype)


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index == slice(None)


class PagedStates(StoredStates):
    """The tokens in some `slots` of `(pages, page_size, Hkv, D)`, end to end."""

    pages: torch.Tensor
    slots: torch.Tensor

    @staticmethod
    def __new__(cls: type[PagedStates], pages: torch.Tensor, slots: torch.Tensor) -> PagedStates:
        _, _, heads, size = pages.shape
        shape = (1, heads, slots.shape[0], size)
        states = tensor_without_memory(cls, shape, pages.dtype, pages.device)
        states.pages, states.slots = pages, slots
        return states

    def dense(self) -> torch.Tensor:
        return self.pages.flatten(0, 1)[self.slots].transpose(0, 1).contiguous()[None]


def operands(key: torch.Tensor, value: torch.Tensor, transposed: bool = True) -> Sequence[Any]:
    """`attention`'s k, v, k_scale and v_scale. Transposed, they have the layout "bshd"."""
    if type(key) is QuantisedStates and type(value) is QuantisedStates:
        parts = [key.stored, value.stored, key.scale, value.scale]
        return [part.transpose(1, 2) for part in parts] if transposed else parts
    if transposed:
        return key.transpose(1, 2), value.transpose(1, 2), None, None
    if isinstance(key, StoredStates):  # The model has worked on only one of the two.
        key = key.dense()
    return key, value.dense() if isinstance(value, StoredStates) else value, None, None
