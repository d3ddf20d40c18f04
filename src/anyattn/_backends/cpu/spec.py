"""The part of a problem that changes the generated code. Lengths and strides are never in it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from anyattn._backends.cpu.mma import Mma
from anyattn._core.dtypes import BOOL, DType, sum_dtype
from anyattn._expr.nodes import Expression
from anyattn._jit.convert import stored_type
from anyattn._jit.ir import Type


class Access(NamedTuple):
    """How the last axis of a tensor is read or written."""

    dtype: DType
    contiguous: bool
    """If not, elements move one at a time, by a stride given at run time."""


@dataclass(frozen=True)
class AttentionSpec:
    q: Access
    k: Access
    v: Access
    out: Access
    masks: tuple[tuple[str, Access], ...]
    """The mask and the bias, by name, if present."""
    scales: tuple[tuple[str, DType], ...]
    """The types of q_scale, k_scale and v_scale, by name, if present and not per channel."""
    channel_scales: tuple[tuple[str, Access], ...]
    sinks: DType | None
    adjustment: Expression | None
    score_mod: Expression | None
    mask_mod: Expression | None
    dropout: bool
    saves_stats: bool
    is_paged: bool
    kv_indices: DType | None
    mma: Mma
    head_size: int
    value_size: int
    lanes: int
    block_kv: int

    @property
    def scalar(self) -> Type:
        """The type of scores and sums."""
        return stored_type(sum_dtype(self.q.dtype))

    @property
    def vector(self) -> Type:
        return self.scalar.vector(self.lanes)

    @property
    def key_words(self) -> int:
        """The lanes that a row of Q or K takes."""
        return self.mma.steps_for(self.head_size)

    @property
    def has_expressions(self) -> bool:
        return bool(self.adjustment or self.score_mod or self.mask_mod)

    @property
    def scores_in_base_2(self) -> bool:
        """Whether log2(e) is folded into the scale. It would overflow a mask's `finfo.min`."""
        adds = any(access.dtype != BOOL for _, access in self.masks)
        return not (adds or self.sinks or self.adjustment or self.score_mod)

    @property
    def row_tensors(self) -> list[str]:
        """The arrays in which each query row has a place of its own."""
        optional = {"q_scale": self.scale_of("q"), "sinks": self.sinks, "stats": self.saves_stats}
        return [
            "q",
            "out",
            "lse",
            *dict(self.masks + self.channel_scales),
            *(name for name in optional if optional[name]),
        ]

    def scale_of(self, tensor: str) -> DType | None:
        return dict(self.scales).get(f"{tensor}_scale")

    def channels_of(self, tensor: str) -> Access | None:
        """Of the tensor's scale, if that has a number for each channel."""
        return dict(self.channel_scales).get(f"{tensor}_scale")
