"""The meaning of a call, apart from its data.

A *request* is a call's `Arguments` with each value cut down to what a plan depends on, so equal
requests share a plan. A `Problem` is a validated request. A plan runs on *inputs*: the parsed
`Arguments`, with no `out`, and with checked int64 copies of the integer arrays. Under
`validate=False` those may instead be `Array`s on the device, which nothing has read.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

from anyattn._core.arrays import Array, Form
from anyattn._core.checks import Window
from anyattn._core.dtypes import DType, sum_dtype
from anyattn._problem.options import (
    COMPUTED_WITH,
    DEFAULTS,
    INTEGER_ARRAYS,
    OPTIONS,
    READ_IN_PLACE,
    Arguments,
    Kind,
)


def _shape(integers: Any) -> Any:
    return integers.form.shape if type(integers) is Array else integers.shape


_IN_A_REQUEST: dict[Kind, Callable[[Any], Any]] = {
    **dict.fromkeys((Kind.TENSOR, Kind.OUT, *READ_IN_PLACE), attrgetter("form")),
    **dict.fromkeys((Kind.OFFSETS, Kind.PAGE_TABLE), _shape),
    **dict.fromkeys((Kind.PER_BATCH, Kind.NUMBER), lambda value: True),
    Kind.FUNCTION: attrgetter("expression"),
    Kind.SEED: lambda value: None,
}
"""Other kinds stay as they are. So does `scale`, on which a plan's accuracy depends."""
_CUT_DOWN = tuple(
    (place, DEFAULTS.get(name), _IN_A_REQUEST[option.kind])
    for place, (name, option) in enumerate(OPTIONS.items())
    if option.kind in _IN_A_REQUEST and name != "scale"
)


def request_of(given: Arguments) -> Arguments:
    values = list(given)
    for place, default, cut_down in _CUT_DOWN:
        if (value := values[place]) is not None:
            values[place] = cut_down(value) if default is None or value != default else default
    return tuple.__new__(Arguments, values)


def is_ragged(request: Arguments) -> bool:
    """Whether the keys are packed end to end, or lie in pages."""
    return request.block_table is not None or request.cu_seqlens_k is not None


@dataclass(frozen=True)
class Problem:
    """q, k, v and out are `(B, H, S, D)` whatever the caller's rank and layout.

    A packed tensor has one batch entry, and pages stand in the place of batch entries.
    """

    q: Form
    k: Form
    v: Form
    out: Form
    options: Arguments
    """The request, with each form broadcast by its kind's rule, through strides of zero."""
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
    training: bool
    """Whether the forward pass keeps each row's stats, for a backward pass."""

    @cached_property
    def uses(self) -> tuple[str, ...]:
        """The options that a back end must implement to run it."""
        return tuple(it for it in COMPUTED_WITH if getattr(self.options, it) != DEFAULTS[it])

    def used(self, *kinds: Kind) -> dict[str, Any]:
        """Those of its `options` that are given, and of these kinds."""
        return {it: getattr(self.options, it) for it in self.uses if OPTIONS[it].kind in kinds}

    @cached_property
    def forms(self) -> dict[str, Form]:
        """Of q, k, v and every other array that it reads in place."""
        return {"q": self.q, "k": self.k, "v": self.v, **self.used(*READ_IN_PLACE)}

    @cached_property
    def masks(self) -> dict[str, Form]:
        """The dense arrays that are added to the scores or hide them."""
        return self.used(Kind.SCORES)

    @cached_property
    def channel_scales(self) -> dict[str, Form]:
        """The scales that have a number for each channel, and so none for each token."""
        return {name: form for name, form in self.used(Kind.SCALE).items() if form.shape[3] > 1}

    @cached_property
    def integers(self) -> tuple[str, ...]:
        """The names of its lengths, offsets and block table."""
        return tuple(self.used(*INTEGER_ARRAYS))

    @cached_property
    def is_plain(self) -> bool:
        """Whether only positions and `mask` act on its scores."""
        others = self.used(*READ_IN_PLACE, Kind.NUMBER, Kind.FUNCTION)
        return others.keys() <= {"scale", "mask"}

    @cached_property
    def is_ragged(self) -> bool:
        return is_ragged(self.options)

    @property
    def is_packed(self) -> bool:
        """Whether its queries lie end to end."""
        return self.options.cu_seqlens_q is not None

    @property
    def is_paged(self) -> bool:
        return self.options.block_table is not None

    @property
    def is_indexed(self) -> bool:
        return self.options.kv_indices is not None

    @property
    def listed_keys(self) -> int:
        """The entries of each query's `kv_indices`, or else all the keys."""
        return int(self.options.kv_indices.shape[3]) if self.is_indexed else self.keys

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
