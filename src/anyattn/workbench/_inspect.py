"""`inspect`, the function behind `anyattn inspect`."""

from __future__ import annotations

from anyattn._backends.dispatch import BACKENDS, backend_name, unsupported
from anyattn._backends.protocol import KernelReport, Tiles
from anyattn._core.checks import flag, shown, whole_number
from anyattn._core.errors import InputError
from anyattn._problem.cases import LARGEST_SIZE, parse_problem
from anyattn._problem.validate import validate


def inspect(
    problem: str,
    *,
    backend: str | None = None,
    target: str | None = None,
    causal: bool = False,
    heads: int | None = None,
    kv_heads: int | None = None,
    backward: bool = False,
    tiles: Tiles | None = None,
) -> KernelReport:
    """Builds a problem's kernel for a target, which need not be present, and runs nothing.

    Args:
        problem: A name such as "attention_20x4096x64x64x4096xf16".
        target: A processor or GPU that the back end knows. Each has a default.
        backward: Gives the kernel of the gradients.
        tiles: Overrides the planner's block sizes. Tuning records play no part.
    """
    if not isinstance(problem, str):
        raise InputError(f"the problem must be a name, got {shown(problem)}")
    if not isinstance(target, str | None):
        raise InputError(f"the target must be a name, got {shown(target)}")
    if not isinstance(tiles, Tiles | None):
        raise InputError(f"tiles must be an anyattn.Tiles, got {shown(tiles)}")
    heads, kv_heads = (
        None if value is None else whole_number(name, value, 1, LARGEST_SIZE)
        for name, value in (("heads", heads), ("kv_heads", kv_heads))
    )
    case = parse_problem(problem, heads=heads, kv_heads=kv_heads, causal=flag("causal", causal))
    meaning = validate(case.request(), flag("backward", backward))
    name = backend_name(backend)
    if missing := BACKENDS[name].lacks(meaning):
        raise unsupported(name, missing, lambda other: other.lacks(meaning))
    return BACKENDS[name].inspect(meaning, tiles or Tiles(), target)
