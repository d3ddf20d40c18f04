"""Rotary position embedding from tables of cosines and sines."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anyattn.errors import InputError
from anyattn.integrations._tensors import check_tensor


def check_tables(cos: Any, sin: Any, q: Tensor) -> None:
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_tensor(name, table, ("seqlen_ro", "rotary_dim / 2"))
        if not table.is_floating_point() or table.device != q.device:
            raise InputError(
                f"{name} must be floating and on {q.device}, got {table.dtype} on {table.device}"
            )
    if cos.shape != sin.shape or 2 * cos.shape[1] > q.shape[-1]:
        raise InputError(
            f"rotary_cos and rotary_sin must have one shape, at most half of headdim "
            f"{q.shape[-1]} wide; got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x is `(batch, seqlen, nheads, headdim)`; `positions`, on the host, `(batch, seqlen or 1)`."""
    if positions.numel() and (last := int(positions.max())) >= len(cos):
        raise InputError(f"rotary_cos has {len(cos)} rows, but position {last} is needed")
    wide, pairs = torch.promote_types(x.dtype, torch.float32), cos.shape[1]
    cos, sin = (table[positions].unsqueeze(2).to(wide) for table in (cos, sin))
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(pairs), slice(pairs, 2 * pairs)
    real, imaginary, result = x[..., first], x[..., second], x.clone()
    result[..., first] = real * cos - imaginary * sin
    result[..., second] = real * sin + imaginary * cos
    return result
