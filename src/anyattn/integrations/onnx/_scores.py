"""`qk_matmul_output`: the matrix of scores, computed apart from Y and only on request."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PRODUCT, _CAPPED, _MASKED, WEIGHTS = range(4)


def scores_at(mode: int, q: NDArray[Any], k: NDArray[Any], options: dict[str, Any]) -> NDArray[Any]:
    """For `(B, H, S, D)` arrays and the core's options, which it has checked already."""
    wide = np.float64 if q.dtype == np.float64 else np.float32
    scale, softcap = options["scale"], options["softcap"]
    k = np.repeat(k.astype(wide), q.shape[1] // max(k.shape[1], 1), axis=1)
    scores: NDArray[Any] = q.astype(wide) @ k.swapaxes(2, 3)
    scores *= 1 / math.sqrt(q.shape[3]) if scale is None else scale
    if mode >= _CAPPED and softcap:
        scores = softcap * np.tanh(scores / softcap)
    if mode >= _MASKED:
        _apply_masks(scores, options)
    if mode == WEIGHTS:
        peak = scores.max(axis=3, keepdims=True, initial=-np.inf)
        is_empty = peak == -np.inf
        np.exp(scores - np.where(is_empty, 0, peak), out=scores)
        scores /= np.where(is_empty, 1, scores.sum(axis=3, keepdims=True))
    return scores


def _apply_masks(scores: NDArray[Any], options: dict[str, Any]) -> None:
    def hide(where: NDArray[Any], part: NDArray[Any] = scores) -> None:
        np.copyto(part, -np.inf, where=where)

    mask, (left, right) = options["mask"], options["window"]
    if mask is not None:
        covered = scores[..., : mask.shape[-1]] if mask.ndim else scores
        if mask.dtype != bool:
            covered += mask.astype(scores.dtype)
        hide(~mask if mask.dtype == bool else mask == -np.inf, covered)
        scores[..., covered.shape[3] :] = -np.inf
    rows, keys = np.arange(scores.shape[2])[:, None], np.arange(scores.shape[3])
    positions = rows + np.reshape(options["q_offset"], (-1, 1, 1, 1))
    if options["causal"]:
        hide(keys > positions)
    if left is not None:
        hide(keys < positions - left)
    if right is not None:
        hide(keys > positions + right)
    if options["kv_lengths"] is not None:
        hide(keys >= np.reshape(options["kv_lengths"], (-1, 1, 1, 1)))
