"""A call in three stages: the request as typed, its validated meaning, and its data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn.arrays import Array, Form
from anyattn.dtypes import DType, sum_dtype

Window = tuple[int | None, int | None]


class Request(NamedTuple):
    """The hashable part of a call, not yet validated. Equal requests share one plan."""

    q: Form
    k: Form
    v: Form
    mask: Form | None
    out: Form | None
    out_dtype: DType | None
    scale: float | None
    causal: bool
    window: Window | None
    layout: str
    return_lse: bool


@dataclass(frozen=True)
class Problem:
    """A validated request.

    q, k, v and out are `(B, H, S, D)` whatever the caller's rank and layout, and the mask is
    `(B, H, Sq, Sk)` with zero strides where it is broadcast.
    """

    q: Form
    k: Form
    v: Form
    out: Form
    mask: Form | None
    scale: float
    causal: bool
    window: Window
    out_shape: tuple[int, ...]
    """The result's shape in the caller's rank and layout."""
    lse_shape: tuple[int, ...] | None
    """The shape of the contiguous log-sum-exp, or None if it was not asked for."""

    @property
    def batch(self) -> int:
        return self.q.shape[0]

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[1]

    @property
    def group(self) -> int:
        """Query heads for each key/value head."""
        return self.heads // self.kv_heads if self.kv_heads else 1

    @property
    def queries(self) -> int:
        return self.q.shape[2]

    @property
    def keys(self) -> int:
        return self.k.shape[2]

    @property
    def head_size(self) -> int:
        return self.q.shape[3]

    @property
    def value_size(self) -> int:
        return self.v.shape[3]

    @property
    def sum_dtype(self) -> DType:
        return sum_dtype(self.q.dtype)


class Inputs(NamedTuple):
    """The data of one call. Lengths and offsets are checked private copies, one per batch entry."""

    q: Array
    k: Array
    v: Array
    mask: Array | None
    kv_lengths: NDArray[np.int64] | None
    q_offsets: NDArray[np.int64] | None
