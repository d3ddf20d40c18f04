"""Takes a mask as people save it to the form that `attention` takes, without guessing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._core.errors import InputError

_HIDING = -9e3
"""The mildest value that models add to hide a key is -10,000, which bfloat16 rounds up."""


def usable_mask(mask: NDArray[Any], q_shape: tuple[int, ...], layout: str) -> NDArray[Any]:
    return _with_batch_axis_first(_boolean_or_additive(mask), q_shape, layout)


def usable_bias(bias: NDArray[Any], q_shape: tuple[int, ...], layout: str) -> NDArray[Any]:
    """Some models keep a boolean mask under this name."""
    bias = usable_mask(bias, q_shape, layout)
    return np.where(bias, np.float32(0), np.float32(-np.inf)) if bias.dtype == np.bool_ else bias


def check_unnamed_mask(name: str, array: NDArray[Any], result_shape: tuple[int, ...]) -> None:
    """What follows q, k and v without a name is as often a result or a scale as a mask."""
    if array.size == 1:
        other = "a scale or another option"
    elif array.dtype.kind in "biu" or _only_hides(values := array.astype(np.float64)):
        return
    elif array.size == math.prod(result_shape) and array.shape[-1] % result_shape[-1] == 0:
        other = "a saved result"
    elif sorted(array.shape) in (sorted(result_shape[:-1]), sorted((*result_shape[:-1], 1))):
        other = "a saved log-sum-exp"
    elif (values >= 0).all() and np.isin(values.sum(-1).round(1), (0, 1)).all():
        other = "saved attention weights"
    else:
        return
    raise InputError(
        f"{name!r} has no name, and could be {other} and not a mask; "
        f"save it under the name of what it is, or pass --ignore {name}"
    )


def _only_hides(values: NDArray[np.float64]) -> bool:
    hidden = values <= _HIDING
    return not values.size or bool(hidden.any() and (hidden | (values == 0)).all())


def _boolean_or_additive(mask: NDArray[Any]) -> NDArray[Any]:
    if mask.dtype == np.bool_:
        return mask
    ones, zeros = np.asarray(mask == 1), mask == 0
    only_ones_and_zeros = (ones | zeros).all()
    if mask.dtype.kind in "iu":
        if not only_ones_and_zeros:
            raise InputError(
                f"an integer mask must hold only 0 and 1, got {mask.min()} to {mask.max()}; "
                "save it as floats if it is to be added to the scores"
            )
        return ones
    if only_ones_and_zeros and ones.any() and zeros.any():
        raise InputError(
            f"the mask holds only 0 and 1 but is {mask.dtype}, so it would be added to the scores "
            "and hide nothing; save it as booleans or integers"
        )
    return mask


def _with_batch_axis_first(
    mask: NDArray[Any], q_shape: tuple[int, ...], layout: str
) -> NDArray[Any]:
    """Broadcasting aligns axes at the end; a `(B, Sk)` or `(B, Sq, Sk)` mask means otherwise."""
    if len(q_shape) == 4 and layout == "bshd":
        q_shape = (q_shape[0], q_shape[2], q_shape[1], q_shape[3])
    elif layout == "bshd":
        return mask
    if not 2 <= mask.ndim < len(q_shape) or len(mask) != q_shape[0]:
        return mask
    by_batch = mask.reshape(len(mask), *[1] * (len(q_shape) - mask.ndim), *mask.shape[1:])
    also_broadcasts = len(mask) == q_shape[-mask.ndim]
    if also_broadcasts and (mask != mask[:1]).any():
        raise InputError(
            f"the first axis of the mask {mask.shape} could be the batch or the "
            f"{'queries' if mask.ndim == 2 else 'heads'}; save it with shape {by_batch.shape} "
            f"for the first or {(1,) * (len(q_shape) - mask.ndim) + mask.shape} for the second"
        )
    return by_batch
