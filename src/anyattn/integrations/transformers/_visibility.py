"""Which keys a query sees, in anyattn's terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anyattn._problem.visibility import reach_rules

NAME = "anyattn"
"""What models give as their `attn_implementation`."""
MaskFunction = Callable[[Any, Any, Any, Any], Any]


def shifted(function: MaskFunction, q_offset: Any, kv_offset: Any) -> MaskFunction:
    """A function of positions, as one of rows and columns."""
    return lambda b, h, q_idx, kv_idx: function(b, h, q_idx + q_offset, kv_idx + kv_offset)


def both(first: MaskFunction, second: MaskFunction) -> MaskFunction:
    return lambda b, h, q_idx, kv_idx: first(b, h, q_idx, kv_idx) & second(b, h, q_idx, kv_idx)


class Visibility(NamedTuple):
    """All but the last two are `anyattn.attention`'s arguments of the same names."""

    mask: torch.Tensor | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    q_offset: int | torch.Tensor | None = None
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
            mask_mod = shifted(mask_mod, rows.start, 0)
        q_offset = self.first_position(queries, keys) + rows.start
        return self._replace(mask=mask, mask_mod=mask_mod, q_offset=q_offset)

    def first_position(self, queries: int, keys: int) -> int | torch.Tensor:
        return keys - queries if self.q_offset is None else self.q_offset

    def dense(self, shape: Sequence[int], device: torch.device | str) -> torch.Tensor:
        """True for each visible key, in a `(B, H, Sq, Sk)` tensor. A floating mask is left out."""
        b, h, rows, columns = indices(shape, device)
        positions = rows + self.first_position(shape[2], shape[3])
        visible = torch.ones((), dtype=torch.bool, device=device)
        for rule in reach_rules(columns, positions, self.causal, self.window):
            visible = visible & rule
        if self.mask is not None and self.mask.dtype == torch.bool:
            visible = visible & self.mask
        if self.mask_mod is not None:
            visible = visible & self.mask_mod(b, h, rows, columns)
        return visible.expand(shape)

    def as_mask(self, shape: Sequence[int], device: torch.device | str) -> Visibility:
        """The same with nothing but a mask, which is all that ONNX's `Attention` takes."""
        visible = self.dense(shape, device)
        if self.mask is None or self.mask.dtype == torch.bool:
            return Visibility(visible)
        return Visibility(torch.where(visible, self.mask, -torch.inf))


def indices(shape: Sequence[int], device: torch.device | str) -> list[torch.Tensor]:
    """A mask function's arguments for all of `shape` at once."""
    return [
        torch.arange(size, device=device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(shape)
    ]


EVERY_KEY = Visibility()
