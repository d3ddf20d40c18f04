"""Writes a problem's WebGPU shader, with a description of its launch."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from anyattn._backends import webgpu
from anyattn._backends.protocol import Tiles, checked_tiles
from anyattn._core import dtypes
from anyattn._core.errors import UnsupportedError
from anyattn._core.whole_files import whole_files
from anyattn._problem.cases import parse_problem, problem_name
from anyattn._problem.validate import validate
from anyattn.workbench._checks import check_target, path_text
from anyattn.workbench._requests import fixed_scale, request_for

VERSION = 1
_MOST_FLOPS = 2**47
_MOST_ROWS = 2**26
"""Beyond these the list of dispatches would be too long to be of use."""


class WgslFiles(NamedTuple):
    shader: Path
    launch: Path
    """The JSON description of the buffers, the bindings and the dispatches."""


def export_wgsl(
    problem: str,
    directory: str | os.PathLike[str],
    *,
    target: str | None = None,
    causal: bool = False,
    heads: int | None = None,
    kv_heads: int | None = None,
    mask: str | None = None,
    mask_axes: str | None = None,
    scale: float | None = None,
    tiles: Tiles | None = None,
) -> WgslFiles:
    """Writes a shader that any WebGPU host can run, and how to launch it. This needs no wgpu.

    The default `target`, "baseline", keeps to what WebGPU guarantees. A `mask`, "bool" or
    "additive", has the axes "qk", "bqk" or "bhqk".
    """
    from anyattn._backends.webgpu.recording import recorded
    from anyattn._backends.webgpu.targets import named

    case = parse_problem(problem, heads=heads, kv_heads=kv_heads, causal=causal)
    check_target(target)
    tiles = checked_tiles(tiles)
    limits = named("baseline" if target is None else target)
    options: dict[str, Any] = {"mask": mask, "mask_axes": mask_axes, "added": dtypes.FLOAT32}
    scale = fixed_scale(scale, case.head_size)
    request = request_for(case, **options, scale=scale, device=webgpu.DEVICE_NAME)
    meaning = validate(request, False)
    if missing := webgpu.BACKEND.lacks(meaning):
        raise UnsupportedError(f"a WGSL export does not support {missing}")
    if case.rough_flops > _MOST_FLOPS or case.batch * case.heads * case.queries > _MOST_ROWS:
        raise UnsupportedError("a WGSL export takes up to 2**47 FLOPs and 2**26 rows")
    shader, launch = recorded(meaning, tiles, limits)
    name = problem_name(case)
    described = {
        "format_version": VERSION, "problem": name, "shader": f"{name}.wgsl",
        "target": limits.name, "causal": case.causal, "scale": meaning.scale, **launch,
    }  # fmt: skip
    contents = {
        f"{name}.wgsl": shader.encode(),
        f"{name}.json": msgspec.json.format(msgspec.json.encode(described), indent=1) + b"\n",
    }
    whole_files(path_text("directory", directory), contents)
    return WgslFiles(*(Path(directory, it) for it in contents))
