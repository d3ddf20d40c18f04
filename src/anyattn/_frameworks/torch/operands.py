"""A call as an operator takes it: flat, and made only of tensors, numbers and text."""

from __future__ import annotations

from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from anyattn._backends.protocol import Tiles
from anyattn._frameworks.torch import functions
from anyattn._problem.options import Arguments


class Operands(NamedTuple):
    """Holds no hidden state, the seed included: equal operands give equal results."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    q_offset: Tensor | None
    kv_lengths: Tensor | None
    q_lengths: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    block_table: Tensor | None
    seed: Tensor | None
    tables: list[Tensor]
    functions: str
    """`score_mod` and `mask_mod`, less their `tables`."""
    scale: float | None
    softcap: float | None
    dropout_p: float
    causal: bool
    window_left: int | None
    window_right: int | None
    layout: str
    out_dtype: torch.dtype | None
    backend: str | None
    block_q: int | None
    block_kv: int | None
    """Both are None without `tiles`, and 0 where given tiles leave a size to the planner."""
    return_lse: bool
    validate: bool
    keep_stats: bool
    """Whether to keep what the backward pass needs, which rules out the decode kernels."""

    def as_call(self) -> Arguments:
        keywords: dict[str, Any] = {name: getattr(self, name) for name in _SAME_IN_OPTIONS}
        tiles = Tiles(self.block_q or None, self.block_kv or None)
        return Arguments(
            **keywords | functions.decode(self.functions, self.tables),
            window=(self.window_left, self.window_right),
            seed=None if self.seed is None else int(self.seed),
            tiles=None if self.block_q is None else tiles,
        )


DIFFERENTIABLE = ("q", "k", "v", "mask", "bias", "sinks")
TENSORS = Operands._fields[: Operands._fields.index("tables")]

_SAME_IN_OPTIONS = tuple(
    name for name in Operands._fields if name in Arguments._fields and name != "seed"
)
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    str: "str",
    str | None: "str?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    int | None: "SymInt?",
    torch.dtype | None: "ScalarType?",
}

SCHEMA = ", ".join(
    f"{_SCHEMA_TYPES[hint]} {name}" for name, hint in get_type_hints(Operands).items()
)
