"""The option table: every argument of an attention call, declared once.

Parsing, the shape checks, the native call record, PyTorch's operator and JAX's primitive all follow
from an argument's row here. Only the back ends that compute with it need to know its name.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from enum import Enum, auto
from typing import Annotated, Any, NamedTuple, get_type_hints

MAX_OFFSET = 1 << 60
"""Leaves room to add a window and a row number within 64 bits."""


class Kind(Enum):
    """What an argument holds, and the rule for its shape."""

    TENSOR = auto()
    """q, k or v."""
    SCORES = auto()
    """Broadcasts to `(B, H, Sq, Sk)`."""
    SCALE = auto()
    """Broadcasts to the tensor that it is `of`, with a last axis of 1, or else `per_channel`."""
    PER_HEAD = auto()
    """Floats, `(H,)` or `(B, H)`."""
    PER_BATCH = auto()
    """One integer, or B of them."""
    OFFSETS = auto()
    """B + 1 integers: where each packed sequence starts, and then the total."""
    PAGE_TABLE = auto()
    """Integers, `(B, max_pages)`."""
    INDICES = auto()
    """Numbers of keys, or -1. Broadcasts to `(B, Hkv, Sq, K)`."""
    NUMBER = auto()
    FLAG = auto()
    WINDOW = auto()
    SEED = auto()
    FUNCTION = auto()
    OUT = auto()
    LAYOUT = auto()
    SETTING = auto()
    """Chooses a kernel, which never reads it."""


FLOAT_ARRAYS = (Kind.SCORES, Kind.SCALE, Kind.PER_HEAD)
READ_IN_PLACE = (*FLOAT_ARRAYS, Kind.INDICES)
"""These may be large, so they stay where they are. `INTEGER_ARRAYS` are copied to the host."""
INTEGER_ARRAYS = (Kind.PER_BATCH, Kind.OFFSETS, Kind.PAGE_TABLE)
ARRAYS = (Kind.TENSOR, *READ_IN_PLACE, *INTEGER_ARRAYS)


class Option(NamedTuple):
    kind: Kind
    gradient: bool = False
    takes_numbers: bool = False
    """Whether a number or a list may stand for an array of floats."""
    of: str = ""
    """The tensor that it scales, or whose tokens it counts."""
    per_channel: bool = False
    """Whether a scale may have its tensor's last axis, if it has 1 along the tokens."""
    within: tuple[float, float] = (-sys.float_info.max, sys.float_info.max)


class Arguments(NamedTuple):
    """One call of `attention`, `varlen_attention` or `paged_attention`.

    It keeps this type from the caller's values, through parsing and checking, to a back end.
    """

    q: Annotated[Any, Option(Kind.TENSOR, gradient=True)]
    k: Annotated[Any, Option(Kind.TENSOR, gradient=True)]
    v: Annotated[Any, Option(Kind.TENSOR, gradient=True)]
    mask: Annotated[Any, Option(Kind.SCORES, gradient=True)] = None
    bias: Annotated[Any, Option(Kind.SCORES, gradient=True, takes_numbers=True)] = None
    sinks: Annotated[Any, Option(Kind.PER_HEAD, gradient=True, takes_numbers=True)] = None
    alibi_slopes: Annotated[Any, Option(Kind.PER_HEAD, gradient=True, takes_numbers=True)] = None
    q_scale: Annotated[Any, Option(Kind.SCALE, takes_numbers=True, of="q")] = None
    k_scale: Annotated[Any, Option(Kind.SCALE, takes_numbers=True, of="k", per_channel=True)] = None
    v_scale: Annotated[Any, Option(Kind.SCALE, takes_numbers=True, of="v", per_channel=True)] = None
    q_offset: Annotated[Any, Option(Kind.PER_BATCH)] = None
    q_lengths: Annotated[Any, Option(Kind.PER_BATCH, of="q")] = None
    kv_lengths: Annotated[Any, Option(Kind.PER_BATCH, of="k")] = None
    cu_seqlens_q: Annotated[Any, Option(Kind.OFFSETS)] = None
    cu_seqlens_k: Annotated[Any, Option(Kind.OFFSETS)] = None
    block_table: Annotated[Any, Option(Kind.PAGE_TABLE)] = None
    kv_indices: Annotated[Any, Option(Kind.INDICES)] = None
    scale: Annotated[Any, Option(Kind.NUMBER)] = None
    softcap: Annotated[Any, Option(Kind.NUMBER, within=(1e-30, 1e30))] = None
    dropout_p: Annotated[Any, Option(Kind.NUMBER, within=(0, 1))] = 0.0
    seed: Annotated[Any, Option(Kind.SEED)] = None
    causal: Annotated[Any, Option(Kind.FLAG)] = False
    window: Annotated[Any, Option(Kind.WINDOW)] = None
    score_mod: Annotated[Any, Option(Kind.FUNCTION)] = None
    mask_mod: Annotated[Any, Option(Kind.FUNCTION)] = None
    layout: Annotated[Any, Option(Kind.LAYOUT)] = "bhsd"
    out: Annotated[Any, Option(Kind.OUT)] = None
    return_lse: Annotated[Any, Option(Kind.FLAG)] = False
    validate: Annotated[Any, Option(Kind.FLAG)] = True
    out_dtype: Annotated[Any, Option(Kind.SETTING)] = None
    backend: Annotated[Any, Option(Kind.SETTING)] = None
    tiles: Annotated[Any, Option(Kind.SETTING)] = None


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Arguments, include_extras=True).items()
}
DEFAULTS: dict[str, Any] = Arguments._field_defaults


def names_of(*kinds: Kind) -> tuple[str, ...]:
    return tuple(name for name, option in OPTIONS.items() if option.kind in kinds)


DIFFERENTIABLE = tuple(name for name, option in OPTIONS.items() if option.gradient)
FUNCTIONS = names_of(Kind.FUNCTION)
_SETTLED_EARLIER = {*names_of(Kind.TENSOR, Kind.OUT, Kind.LAYOUT, Kind.SETTING), "seed", "validate"}
COMPUTED_WITH = tuple(name for name in OPTIONS if name not in _SETTLED_EARLIER)
"""The options that a back end either implements or refuses."""
PLACES = {name: place for place, name in enumerate(OPTIONS)}


def replaced(arguments: Arguments, changes: Mapping[str, Any]) -> Arguments:
    """`_replace`, in a third of its time."""
    values = list(arguments)
    for name, value in changes.items():
        values[PLACES[name]] = value
    return tuple.__new__(Arguments, values)
