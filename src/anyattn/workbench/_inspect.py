"""`inspect`, the function behind `anyattn inspect`."""

from __future__ import annotations

from anyattn._backends.dispatch import backend_for, unsupported
from anyattn._backends.protocol import KernelReport, Tiles, checked_tiles
from anyattn._core.checks import flag
from anyattn._problem.cases import parse_problem
from anyattn._problem.validate import validate
from anyattn.workbench._checks import check_target
from anyattn.workbench._requests import request_for


def inspect(
    problem: str,
    *,
    backend: str | None = None,
    target: str | None = None,
    causal: bool = False,
    heads: int | None = None,
    kv_heads: int | None = None,
    mask: str | None = None,
    mask_axes: str | None = None,
    scale: float | None = None,
    qkv_scales: bool = False,
    page_size: int | None = None,
    backward: bool = False,
    tiles: Tiles | None = None,
) -> KernelReport:
    """Builds a problem's kernel for a target, which need not be present, and runs nothing.

    Args:
        problem: A name such as "attention_20x4096x64x64x4096xf16".
        target: A processor or GPU that the back end knows. Each has a default.
        mask: "bool" or "additive", with the axes "qk", "bqk" or "bhqk".
        qkv_scales: Gives q, k and v one scale each.
        page_size: Reads K and V from pages of this many tokens.
        backward: Gives the kernel of the gradients.
        tiles: Overrides the planner's block sizes. Tuning records play no part.
    """
    check_target(target)
    tiles = checked_tiles(tiles)
    case = parse_problem(problem, heads=heads, kv_heads=kv_heads, causal=causal)
    request = request_for(
        case,
        mask=mask,
        mask_axes=mask_axes,
        scale=scale,
        qkv_scales=qkv_scales,
        page_size=page_size,
    )
    meaning = validate(request, flag("backward", backward))
    chosen = backend_for(backend)
    if missing := chosen.lacks(meaning):
        raise unsupported(chosen.name, missing, lambda other: other.lacks(meaning))
    return chosen.inspect(meaning, tiles, target)
