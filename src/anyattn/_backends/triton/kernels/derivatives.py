"""From one tile's products to the gradients of its scores, for both backward kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from anyattn._backends.triton.kernels.dropout import is_kept
from anyattn._backends.triton.kernels.elements import (
    INFINITY,
    LOG2_E,
)
from anyattn._backends.triton.kernels.scores import (
    final_scores,
    key_scales,
    row_scales,
)


class Terms(NamedTuple):
    """What the forward pass and the result say about a row."""

    row_max: Any
    log2_row_sum: Any
    delta: Any


@triton.jit
def differentiate(
    products, left, right, terms, visible, present, arrays, sizes, spec, sequence, h, i, j,
    full: tl.constexpr,
):  # fmt: skip
    """The weights, the gradient of what masks add, and that of the scaled products.

    `left` and `right` are v and the result's gradient, in the order of the tile's axes.
    """
    b, offset = sequence.b, sequence.offset
    to_base_2 = sizes.scale * LOG2_E if spec.raw_scores else LOG2_E
    scaled, kv_head = products, h // sizes.group
    if not spec.raw_scores:
        scaled *= row_scales(arrays, sizes, sequence, h, i, i < sequence.queries)
    if arrays.k_scale is not None:
        scaled *= key_scales(arrays.k_scale, arrays, sizes, spec, sequence, kv_head, j)
    scores, unmodified = final_scores(
        scaled, visible, present, arrays, spec, sequence, h, i, j, full
    )
    weights = tl.exp2((scores - terms.row_max) * to_base_2 - terms.log2_row_sum)
    # Multiplied only now, when the row maxima and sums no longer take up registers.
    of_weights = tl.dot(left, tl.trans(right), input_precision="ieee")
    if arrays.v_scale is not None:
        of_weights *= key_scales(arrays.v_scale, arrays, sizes, spec, sequence, kv_head, j)
    applied = weights
    if arrays.dropout is not None:
        gains = tl.where(is_kept(arrays.dropout, b, h, i, j), arrays.dropout.gain, 0.0)
        applied, of_weights = weights * gains, of_weights * gains
    of_addend = weights * (of_weights - terms.delta)
    if spec.score_mod is not None:
        of_addend *= spec.score_mod_slope(arrays.score_mod, visible, unmodified, b, h, i, j, offset)
    of_scaled = of_addend
    if spec.adjustment is not None:
        of_scaled *= spec.adjustment_slope(arrays.adjustment, visible, scaled, b, h, i, j, offset)
    if not spec.raw_scores:  # A hidden score's slope may be NaN.
        of_addend = tl.where(scores == -INFINITY, 0.0, of_addend)
        of_scaled = tl.where(scores == -INFINITY, 0.0, of_scaled)
    return applied, of_addend, of_scaled
