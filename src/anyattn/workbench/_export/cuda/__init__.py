"""Writes the GPU forward kernel as PTX and a cubin, with all that another host needs to run it."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from anyattn._backends import triton
from anyattn._backends.protocol import Tiles, checked_tiles
from anyattn._core.whole_files import check_writable_folder, whole_files
from anyattn._problem.cases import parse_problem
from anyattn._problem.model import Problem
from anyattn._problem.validate import validate
from anyattn.workbench._checks import path_text
from anyattn.workbench._export.c_sources import c_name, header_and_example
from anyattn.workbench._requests import request_for

if TYPE_CHECKING:
    from anyattn._backends.triton.standalone import Standalone

VERSION = 1
"""Of the JSON, and of the types that the headers share."""

_INPUT = re.compile(r"(?<![\w.])[a-z]")


class CudaFiles(NamedTuple):
    ptx: Path
    cubin: Path
    launch: Path
    """The JSON description of the arguments, the grid, the threads and the shared memory."""
    header: Path
    example: Path


def export_cuda(
    problem: str,
    directory: str | os.PathLike[str],
    *,
    target: str,
    name: str | None = None,
    causal: bool = False,
    heads: int | None = None,
    kv_heads: int | None = None,
    mask: str | None = None,
    tiles: Tiles | None = None,
) -> CudaFiles:
    """Writes `NAME.ptx`, `NAME.cubin`, `NAME.json`, `NAME.h` and `NAME_example.c`. Needs no GPU.

    The dtype and head sizes of `problem` are compiled in, as are `causal` and a `mask`, which is
    "bool" or "additive". Its number of queries chooses the tiles. Its other sizes, `heads` and
    `kv_heads` are only the example's. `target` is a GPU such as "sm_80".
    """
    case = parse_problem(problem, heads=heads, kv_heads=kv_heads, causal=causal)
    name, meaning = c_name(name, problem), validate(request_for(case, mask=mask))
    check_writable_folder(path_text("directory", directory))
    kernel = triton.standalone_kernel(meaning, checked_tiles(tiles), target)
    described = json.dumps(_description(kernel, meaning, name, target), indent=1)
    contents = {
        f"{name}.ptx": kernel.ptx.encode(),
        f"{name}.cubin": kernel.cubin,
        f"{name}.json": f"{described}\n".encode(),
        **header_and_example(__name__, name, case, meaning, _in_c(kernel) | {"target": target}),
    }
    whole_files(directory, contents)
    return CudaFiles(*(Path(directory, file) for file in contents))


def _description(kernel: Standalone, problem: Problem, name: str, target: str) -> dict[str, object]:
    arrays = problem.forms | {"out": problem.out}
    return {
        "format_version": VERSION,
        "target": target,
        "ptx": f"{name}.ptx",
        "cubin": f"{name}.cubin",
        "entry": kernel.entry,
        "dtypes": {array: form.dtype.name for array, form in arrays.items()},
        "head_size": problem.head_size,
        "value_size": problem.value_size,
        "causal": problem.causal,
        "block_q": kernel.tiles.block_q,
        "block_kv": kernel.tiles.block_kv,
        "grid": [kernel.programs, "1", "1"],
        "threads": [kernel.threads, 1, 1],
        "shared_bytes": kernel.shared_bytes,
        "arguments": [it._asdict() for it in kernel.arguments],
        "requirements": [it._asdict() for it in kernel.requirements],
    }


def _in_c(kernel: Standalone) -> dict[str, object]:
    def read(formula: str) -> str:
        return _INPUT.sub(r"a->\g<0>", formula)

    return {
        "version": VERSION,
        "entry": kernel.entry,
        "threads": kernel.threads,
        "shared_bytes": kernel.shared_bytes,
        "programs": read(kernel.programs),
        "count": len(kernel.arguments),
        "arguments": "\n".join(
            f"    values[{index}].{kind} = "
            + (f"(int32_t)({read(formula)});" if kind == "int32" else f"{read(formula)};")
            for index, (kind, formula) in enumerate(kernel.arguments)
        ),
        "requirements": "\n".join(
            f'    if (!({read(formula)}))\n        return "{message}";'
            for formula, message in kernel.requirements
        ),
    }
