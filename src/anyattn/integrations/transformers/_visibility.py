"""Which keys a query sees, in anyattn's terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.masking_utils import add_offsets_to_mask_function

NAME = "anyattn"
"""What models give as their `attn_implementation`."""
MaskFunction = Callable[[Any, Any, Any, Any], Any]


class Visibility(NamedTuple):
    """All but the last two are `anyattn.attention`'s arguments of the same names."""

    mask: torch.Tensor | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    q_offset: int | None = None
    mask_mod: MaskFunction | None = None
    chunks_span_documents: bool = False
    """Whether `mask_mod` counts chunks from a row's start, knowing of no documents in it."""
    has_documents: bool = False
    """Whether `mask_mod` keeps packed documents apart already."""

    def of_rows(self, rows: range, queries: int, keys: int) -> Visibility:
        """The same for a run of the `queries` alone."""
        mask, mask_mod = self.mask, self.mask_mod
        if mask is not None and mask.shape[2] > 1:
            mask = mask[:, :, rows.start : rows.stop]
        if mask_mod is not None:
            mask_mod = add_offsets_to_mask_function(mask_mod, rows.start, 0)
        q_offset = self.first_position(queries, keys) + rows.start
        return self._replace(mask=mask, mask_mod=mask_mod, q_offset=q_offset)

    def first_position(self, queries: int, keys: int) -> int:
        return keys - queries if self.q_offset is None else self.q_offset


EVERY_KEY = Visibility()
