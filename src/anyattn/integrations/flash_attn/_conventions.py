"""Where FlashAttention spells an option or a result differently from the core."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from anyattn._core.checks import shown
from anyattn._core.errors import InputError


def score_options(
    softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any
) -> dict[str, Any]:
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": _window(window_size),
        "softcap": None if isinstance(softcap, (int, float)) and softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
        "layout": "bshd",
    }


def softmax_lse(lse: Tensor) -> Tensor:
    """FlashAttention 2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def _window(window_size: Any) -> tuple[int | None, int | None] | None:
    try:
        left, right = [None if side < 0 else side for side in window_size]
    except (TypeError, ValueError):
        raise InputError(
            f"window_size must be (left, right), with -1 for no bound; got {shown(window_size)}"
        ) from None
    return None if left is None and right is None else (left, right)
