"""A call in three stages: the request as typed, its validated meaning, and its data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._core.arrays import Array, Form
from anyattn._core.checks import Window
from anyattn._core.dtypes import DType, sum_dtype
from anyattn._expr.bounds import Bounded
from anyattn._expr.nodes import Expression
from anyattn._problem.dropout import Dropout


class Variant(NamedTuple):
    """The structure of the options that plain attention does without."""

    bias: Form | None = None
    q_scale: Form | None = None
    k_scale: Form | None = None
    v_scale: Form | None = None
    alibi_slopes: Form | None = None
    sinks: Form | None = None
    softcap: bool = False
    score_mod: Expression | None = None
    mask_mod: Expression | None = None
    dropout: bool = False


class Ragged(NamedTuple):
    """A batch whose sequences are packed end to end, or whose keys lie in pages."""

    sequences: int
    packed_queries: bool
    pages_per_sequence: int | None
    """The width of the block table, or None if the keys are packed."""


PLAIN = Variant()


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
    variant: Variant | None = None
    ragged: Ragged | None = None
    training: bool = False
    has_q_lengths: bool = False


@dataclass(frozen=True)
class Problem:
    """A validated request.

    q, k, v and out are `(B, H, S, D)` whatever the caller's rank and layout, and the mask is
    `(B, H, Sq, Sk)` with zero strides where it is broadcast. A packed tensor has one batch entry,
    and pages stand in the place of batch entries.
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
    batch: int
    queries: int
    keys: int
    """Like `queries`, only an upper bound if the batch is ragged."""
    variant: Variant
    """Bias is shaped like the mask, a scale like its tensor, slopes and sinks as `(B, H)`."""
    ragged: Ragged | None
    training: bool
    """Whether the forward pass keeps each row's stats, for a backward pass."""
    has_q_lengths: bool

    @property
    def is_paged(self) -> bool:
        return self.ragged is not None and self.ragged.pages_per_sequence is not None

    @property
    def masks(self) -> dict[str, Form]:
        """The dense arrays that are added to the scores or hide them."""
        forms = {"mask": self.mask, "bias": self.variant.bias}
        return {name: form for name, form in forms.items() if form}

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
    def head_size(self) -> int:
        return self.q.shape[3]

    @property
    def value_size(self) -> int:
        return self.v.shape[3]

    @property
    def sum_dtype(self) -> DType:
        return sum_dtype(self.q.dtype)


class Extras(NamedTuple):
    """The data of a `Variant`."""

    bias: Array | None = None
    q_scale: Array | None = None
    k_scale: Array | None = None
    v_scale: Array | None = None
    alibi_slopes: Array | None = None
    sinks: Array | None = None
    softcap: float | None = None
    score_mod: Bounded | None = None
    mask_mod: Bounded | None = None
    dropout: Dropout | None = None


class Sequences(NamedTuple):
    """Where a ragged batch's sequences lie: checked private copies, one entry for each."""

    q_starts: NDArray[np.int64]
    q_rows: NDArray[np.int64]
    """With any padding past `Inputs.q_lengths`."""
    k_starts: NDArray[np.int64]
    block_table: NDArray[np.int64] | None


NO_EXTRAS = Extras()


class Inputs(NamedTuple):
    """The data of one call. Lengths and offsets are checked private copies, one per batch entry."""

    q: Array
    k: Array
    v: Array
    mask: Array | None
    kv_lengths: NDArray[np.int64] | None
    q_offsets: NDArray[np.int64] | None
    extras: Extras = NO_EXTRAS
    sequences: Sequences | None = None
    """If present, so are `kv_lengths`."""
    unchecked: dict[str, Array] | None = None
    """Under `validate=False`, the lengths, offsets and block table that stay on the device."""
    q_lengths: NDArray[np.int64] | None = None
    arguments: Any = None
    """The same call as parsed `Arguments`, with no `out`."""

    def dense_mask(self, name: str) -> Array:
        """The array of one of the problem's `masks`."""
        array = self.mask if name == "mask" else self.extras.bias
        assert array
        return array
