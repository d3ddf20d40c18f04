"""Which keys a query sees, in anyattn's terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

MaskFunction = Callable[[Any, Any, Any, Any], Any]


class Visibility(NamedTuple):
    """All but the last are `anyattn.attention`'s arguments of the same names."""

    mask: torch.Tensor | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    q_offset: int | None = None
    mask_mod: MaskFunction | None = None
    chunks_span_documents: bool = False
    """Whether `mask_mod` counts chunks from a row's start, knowing of no documents in it."""


EVERY_KEY = Visibility()
