"""Turns any number of broadcasting leading axes into the core's two, batch and heads, by views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._api import attention
from anyattn._core.errors import InputError


def is_aligned(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    """Whether the core can take the tensors as they are."""
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    return (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (grouped or q_shape[1] == k_shape[1])
    )


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool, options: dict[str, Any]
) -> Tensor:
    leading = _leading_shape(q, k, v, grouped)
    tensors = [q, k, v]
    if mask is not None:
        scores = (*leading, q.shape[-2], k.shape[-2])
        if mask.dim() > len(scores) or not _fits(mask.shape, scores):
            raise InputError(f"attn_mask must broadcast to {scores}, got shape {tuple(mask.shape)}")
        tensors.append(mask)
    padded = [1] * (2 - len(leading)) + leading
    tensors = [each[(None,) * (len(padded) + 2 - each.dim())] for each in tensors]
    out = _attend_folded(tensors, padded, options)
    return out[(0,) * (len(padded) - len(leading))] if len(leading) < 2 else out


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> list[int]:
    def mismatch(cause: str) -> InputError:
        return InputError(
            f"{cause}; got query {tuple(q.shape)}, key {tuple(k.shape)} and value {tuple(v.shape)}"
        )

    fewest = 3 if grouped else 2
    if min(q.dim(), k.dim(), v.dim()) < fewest:
        raise mismatch(f"with enable_gqa={grouped}, the tensors need at least {fewest} axes")
    shapes = [list(each.shape[:-2]) for each in (q, k, v)]
    if grouped:
        heads = q.shape[-3]
        for shape in shapes[1:]:
            if heads % shape[-1] if shape[-1] else heads:
                raise mismatch("the heads of key and of value must each divide those of query")
            shape[-1] = heads
    leading = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if shape[axis] != 1:
                leading[axis] = shape[axis]
    if not all(_fits(shape, leading) for shape in shapes):
        raise mismatch("the leading axes must broadcast, and grouped heads need enable_gqa=True")
    return leading


def _fits(shape: Sequence[int], target: Sequence[int]) -> bool:
    return all(shape[axis] == 1 or shape[axis] == target[axis] for axis in range(-len(shape), 0))


def _attend_folded(tensors: list[Tensor], leading: list[int], options: dict[str, Any]) -> Tensor:
    """`tensors` are q, k, v and perhaps the mask, all of one rank."""
    rank = len(leading)
    if rank == 2:
        return _attend_expanded(tensors, leading[0], leading[1], options)
    if 0 in leading:  # Nothing is left to copy, and nothing to loop over.
        tensors = [each[..., :1, :, :].expand(*leading, -1, -1) for each in tensors]
    for split in range(rank - 1, 0, -1):
        if 0 in leading or all(
            _merges(each, leading, range(split), shared=False)
            and _merges(each, leading, range(split, rank), shared=i in (1, 2))
            for i, each in enumerate(tensors)
        ):
            folded = [each.flatten(split, rank - 1).flatten(0, split - 1) for each in tensors]
            batch, heads = math.prod(leading[:split]), math.prod(leading[split:])
            out = _attend_expanded(folded, batch, heads, options)
            return out.view(*leading, *out.shape[2:])
    # No view serves, and a copy would expand the mask. The heads stay, as they may be grouped.
    axis = leading.index(min(leading[:-1]))
    rest = leading[:axis] + leading[axis + 1 :]
    parts = [each.unbind(axis) for each in tensors]
    results = [
        _attend_folded([each[i % len(each)] for each in parts], rest, options)
        for i in range(leading[axis])
    ]
    return torch.stack(results, axis)


def _merges(tensor: Tensor, leading: list[int], axes: range, *, shared: bool) -> bool:
    """Whether a view can join the axes into one that still broadcasts.

    With `shared`, each of its entries may serve a run of consecutive ones, as grouped heads do.
    """
    own = [axis for axis in axes if tensor.shape[axis] != 1]
    if not own:
        return True
    whole = range(axes.start, own[-1]) if shared else axes
    return all(tensor.shape[axis] == leading[axis] for axis in whole) and all(
        tensor.stride(own[i - 1]) == tensor.stride(own[i]) * tensor.shape[own[i]]
        for i in range(1, len(own))
    )


def _attend_expanded(
    tensors: list[Tensor], batch: int, heads: int, options: dict[str, Any]
) -> Tensor:
    q, k, v = tensors[:3]
    if k.shape[1] != v.shape[1]:
        common = math.lcm(k.shape[1], v.shape[1])
        k, v = _with_heads(k, common), _with_heads(v, common)
    q = q.expand(batch, heads, -1, -1)
    k, v = k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)
    out: Tensor = attention(q, k, v, mask=tensors[3] if len(tensors) > 3 else None, **options)
    return out


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[1] == 1 or tensor.shape[1] == heads:
        return tensor.expand(-1, heads, -1, -1)
    return tensor.repeat_interleave(heads // tensor.shape[1], dim=1)
