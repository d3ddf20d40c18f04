"""What the arguments of the public calls may be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar


class AnyArray(Protocol):
    """A NumPy array, a PyTorch tensor, a JAX array, or any other that has DLPack."""

    def __dlpack__(self, *arguments: Any, **keywords: Any) -> Any: ...


Q = TypeVar("Q", bound=AnyArray)
Integers: TypeAlias = int | Sequence[int] | AnyArray
Floats: TypeAlias = float | Sequence[Any] | AnyArray
Offsets: TypeAlias = Sequence[int] | AnyArray
BlockTable: TypeAlias = Sequence[Sequence[int]] | AnyArray
Indices: TypeAlias = Sequence[Any] | AnyArray
Layout: TypeAlias = Literal["bhsd", "bshd"] | str
DTypeLike: TypeAlias = str | object
"""A name, or a dtype of NumPy, PyTorch, JAX or MLX."""
ScoreMod: TypeAlias = Callable[..., Any]
"""`(score, b, h, q_idx, kv_idx)`, and perhaps `*, q_pos`."""
MaskMod: TypeAlias = Callable[..., Any]
"""`(b, h, q_idx, kv_idx)`, and perhaps `*, q_pos`."""
