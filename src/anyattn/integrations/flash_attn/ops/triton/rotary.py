"""Rotary position embedding of a padded or a packed batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anyattn._core.checks import flag, whole_number
from anyattn._core.errors import InputError
from anyattn._frameworks.torch.private import assert_async
from anyattn._frameworks.torch.tensors import check_tensor
from anyattn._problem.options import MAX_OFFSET
from anyattn.integrations.flash_attn._conventions import (
    DENSE,
    PACKED,
    check_angles,
    sequence_of_tokens,
)

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turns the first `rotary_dim` elements of each head, in pairs, by its token's angles.

    Args:
        x: `(batch, seqlen, nheads, headdim)`, or `(total, nheads, headdim)` with `cu_seqlens`.
        cos, sin: `(positions, rotary_dim / 2)`. They get no gradient.
        seqlen_offsets: The position of each sequence's first token.
        max_seqlen: Not needed.
        interleaved: Pairs neighbouring elements, and not those of the two halves.
        conjugate: Turns the other way.
    """
    check_tensor("x", x, DENSE if cu_seqlens is None else PACKED)
    positions = positions_of(x, seqlen_offsets, cu_seqlens)
    result = rotated(x, cos, sin, positions, interleaved, conjugate)
    if cu_seqlens is not None:
        in_use = torch.arange(len(x), device=x.device) < cu_seqlens[-1]
        result = torch.where(in_use[:, None, None], result, x)
    return overwritten(x, result) if flag("inplace", inplace) else result


def positions_of(x: Tensor, offsets: Any, cu_seqlens: Tensor | None, step: int = 1) -> Tensor:
    """Broadcasts to x's tokens. With a `step` of 0, a whole sequence stands at its offset."""
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, ("batch + 1",))
    batch = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    if not isinstance(offsets, Tensor):
        first = whole_number("seqlen_offsets", offsets, 0, MAX_OFFSET)
        offsets = torch.full((batch,), first, device=x.device)
    elif offsets.shape != (batch,) or offsets.is_floating_point():
        raise InputError(
            f"seqlen_offsets must be one integer or one for each sequence, shape ({batch},); "
            f"got {offsets.dtype} of shape {tuple(offsets.shape)}"
        )
    if cu_seqlens is None:
        return torch.add(offsets[:, None], torch.arange(x.shape[1], device=x.device), alpha=step)
    tokens, sequence = torch.arange(len(x), device=x.device), sequence_of_tokens(len(x), cu_seqlens)
    positions: Tensor = offsets[sequence] + (tokens - cu_seqlens[sequence]) * step
    return positions.masked_fill(tokens >= cu_seqlens[-1], 0)


def rotated(
    x: Tensor, cos: Any, sin: Any, positions: Tensor, interleaved: bool, conjugate: bool = False
) -> Tensor:
    """Computed in float32 or wider, and rounded once."""
    check_angles(("cos", "sin"), cos, sin, x.shape[-1])
    _check_positions(positions, cos)
    wide, pairs = torch.promote_types(x.dtype, torch.float32), cos.shape[1]
    cos, sin = (table.detach()[positions].to(wide).unsqueeze(-2) for table in (cos, sin))
    sin = -sin if flag("conjugate", conjugate) else sin
    axis, shape = (-1, (pairs, 2)) if flag("interleaved", interleaved) else (-2, (2, pairs))
    real, imaginary = torch.unflatten(x[..., : 2 * pairs].to(wide), -1, shape).unbind(axis)
    turned = torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), axis)
    turned = turned.flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat((turned, x[..., 2 * pairs :]), -1)


def overwritten(x: Tensor, result: Tensor) -> Tensor:
    try:
        return x.copy_(result)
    except RuntimeError:
        if not x.requires_grad:
            raise
    # Autograd lets nobody write to a leaf or to a view from `unbind`. FlashAttention does so behind
    # its back, and gives the gradient through the returned tensor.
    x.data.copy_(result.detach())
    return result


def _check_positions(positions: Tensor, cos: Tensor) -> None:
    if positions.is_cuda:
        is_inside = (positions >= 0) & (positions < len(cos))
        assert_async(is_inside, "a position lies outside cos and sin")
    elif positions.numel() and not torch.compiler.is_compiling():
        for position in map(int, positions.aminmax()):
            if not 0 <= position < len(cos):
                raise InputError(f"cos has {len(cos)} rows, but position {position} is needed")
