"""A named problem with the option flags that `inspect` and the exports share, as a request."""

from __future__ import annotations

import math

from anyattn._backends.iree.signature import MASK_AXES, MASK_ELEMENTS, MAX_SCALE
from anyattn._backends.sizes import ceil_div
from anyattn._core import dtypes
from anyattn._core.arrays import Form
from anyattn._core.checks import finite_number, flag, shown, whole_number
from anyattn._core.errors import InputError
from anyattn._problem.cases import LARGEST_SIZE, Case
from anyattn._problem.options import Arguments
from anyattn.workbench._checks import check_choice


def request_for(
    case: Case,
    *,
    mask: str | None = None,
    mask_axes: str | None = None,
    scale: float | None = None,
    qkv_scales: bool = False,
    page_size: int | None = None,
    added: dtypes.DType | None = None,
    device: str = "cpu",
) -> Arguments:
    """An additive mask has the dtype `added`, or else the result's."""
    check_mask(mask, mask_axes)
    request = case.request(device)
    if scale is not None:
        request = request._replace(scale=finite_number("scale", scale))
    if mask:
        axes = mask_axes or "qk"
        outer = (case.batch if "b" in axes else 1, case.heads if "h" in axes else 1)
        added = added or (case.dtype if case.dtype in dtypes.FLOATING else dtypes.FLOAT32)
        dtype, shape = dtypes.BOOL if mask == "bool" else added, (case.queries, case.keys)
        request = request._replace(mask=Form.contiguous(dtype, outer + shape, device))
    if flag("qkv_scales", qkv_scales):
        number = Form.contiguous(dtypes.FLOAT32, ())
        request = request._replace(q_scale=number, k_scale=number, v_scale=number)
    if page_size is not None:
        pages = ceil_div(case.keys, whole_number("page_size", page_size, 1, LARGEST_SIZE))
        k, v = (
            Form.contiguous(case.dtype, (case.batch * pages, page_size, case.kv_heads, size))
            for size in (case.head_size, case.value_size)
        )
        request = request._replace(k=k, v=v, block_table=(case.batch, pages), kv_lengths=True)
    return request


def check_mask(mask: object, axes: object) -> None:
    for name, value, choices in (("mask", mask, MASK_ELEMENTS), ("mask_axes", axes, MASK_AXES)):
        if value is not None:
            check_choice(name, value, choices)
    if axes and not mask:
        raise InputError("the mask's axes were given without a mask")


def fixed_scale(scale: object, head_size: int) -> float:
    if scale is None:
        return 1 / math.sqrt(head_size)
    number = finite_number("scale", scale)
    if abs(number) > MAX_SCALE:
        raise InputError(f"scale must be at most {MAX_SCALE:g} in size, got {shown(scale)}")
    return number
