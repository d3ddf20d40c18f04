"""Rotary position embedding from tables of cosines and sines."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyattn._core.errors import InputError
from anyattn._frameworks.torch.subclasses import with_values
from anyattn._problem.sequences import Integers
from anyattn.integrations._tensors import check_tensor


def rotate(
    q: Tensor, k: Tensor, cos: Any, sin: Any, starts: Integers, interleaved: bool, is_ordered: bool
) -> tuple[Tensor, Tensor]:
    """Both are `(batch, seqlen, nheads, headdim)`. Unless `is_ordered`, q stays at `starts`."""
    cos, sin = with_values("rotary_cos", cos), with_values("rotary_sin", sin)
    _check_tables(cos, sin, q.device, min(q.shape[3], k.shape[3]))
    if not cos.shape[1]:
        return q, k
    q_steps, k_steps = q.shape[1] if is_ordered else 1, k.shape[1]
    turns = _turns(cos, sin, starts, max(q_steps, k_steps), q.dtype)
    q_turns, k_turns = (
        (turns,) * 2 if q_steps == k_steps else (turns[:, :q_steps], turns[:, :k_steps])
    )
    return _turned(q, q_turns, interleaved), _turned(k, k_turns, interleaved)


def _check_tables(cos: Any, sin: Any, device: torch.device, headdim: int) -> None:
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_tensor(name, table, ("seqlen_ro", "rotary_dim / 2"))
        if not table.is_floating_point() or table.device != device:
            raise InputError(
                f"{name} must be floating and on {device}, got {table.dtype} on {table.device}"
            )
    if cos.shape != sin.shape or 2 * cos.shape[1] > headdim:
        raise InputError(
            f"rotary_cos and rotary_sin must have one shape, at most half of headdim "
            f"{headdim} wide; got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )


def _turns(cos: Tensor, sin: Tensor, starts: Integers, steps: int, dtype: torch.dtype) -> Tensor:
    """Complex numbers, `(batch, steps, 1, pairs)`, with which a turn is one product."""
    if starts.size and steps and (last := max(starts.tolist()) + steps - 1) >= cos.shape[0]:
        raise InputError(f"rotary_cos has {len(cos)} rows, but position {last} is needed")
    positions = torch.from_numpy(starts[:, None, None] + np.arange(steps)[:, None])
    wide = torch.promote_types(dtype, torch.float32)
    return torch.complex(cos[positions].to(wide), sin[positions].to(wide))


def _turned(x: Tensor, turns: Tensor, interleaved: bool) -> Tensor:
    pairs, wide = turns.shape[3], turns.dtype.to_real()
    is_whole = 2 * pairs == x.shape[3]
    part = (x if is_whole else x[..., : 2 * pairs]).to(wide)
    if interleaved:
        # A copy, since a complex view needs even strides and offsets.
        numbers = part.clone(memory_format=torch.contiguous_format).view(turns.dtype)
        part = numbers.mul_(turns).view(wide)
    else:
        numbers = torch.complex(*part.split_with_sizes((pairs, pairs), 3)).mul_(turns)
        part = torch.cat((numbers.real, numbers.imag), 3)
    part = part.to(x.dtype)
    return part if is_whole else torch.cat((part, x[..., 2 * pairs :]), 3)
