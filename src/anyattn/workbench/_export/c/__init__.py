"""Writes the CPU kernels as an object file that C programs link, with a header and an example."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from anyattn._backends.cpu.c_library import MAX_THREADS, VERSION, Error, library_for
from anyattn._backends.protocol import Tiles
from anyattn._core.whole_files import check_writable_folder, whole_files
from anyattn._jit.compiler import object_code
from anyattn._jit.named_targets import named_target
from anyattn._problem.cases import parse_problem
from anyattn._problem.validate import validate
from anyattn.workbench._checks import path_text
from anyattn.workbench._export.c_sources import c_name, header_and_example
from anyattn.workbench._requests import request_for


class CFiles(NamedTuple):
    object: Path
    header: Path
    example: Path


def export_c(
    problem: str,
    directory: str | os.PathLike[str],
    *,
    target: str | None = None,
    name: str | None = None,
    causal: bool = False,
    heads: int | None = None,
    kv_heads: int | None = None,
    mask: str | None = None,
    page_size: int | None = None,
    tiles: Tiles | None = None,
) -> CFiles:
    """Writes `NAME.o`, `NAME.h` and `NAME_example.c`, and returns their paths.

    The dtype and head sizes of `problem` are compiled in. Its other sizes, `heads` and `kv_heads`
    are the example's, and `causal` is the header's default. `name` starts every C name, and is the
    problem's unless given. With a `mask`, "bool" or "additive", every call takes one. With a
    `page_size`, every call reads K and V from pages, by default of that size.
    """
    case = parse_problem(problem, heads=heads, kv_heads=kv_heads, causal=causal)
    name, processor = c_name(name, problem), named_target(target)
    meaning = validate(request_for(case, mask=mask, page_size=page_size))
    library = library_for(meaning, tiles, processor, name)
    check_writable_folder(path_text("directory", directory))
    object_file = f"{name}.obj" if processor.triple.endswith("msvc") else f"{name}.o"
    own = {
        "object": object_file,
        "version": VERSION,
        "target": f"{processor}, {processor.triple}",
        "errors": ",\n".join(f"    ANYATTN_ERROR_{error.name} = {error.value}" for error in Error),
        "max_threads": MAX_THREADS,
        "page_size": page_size or 0,
    }
    contents = {object_file: object_code(library, processor)}
    contents |= header_and_example(__name__, name, case, meaning, own)
    # An earlier export for another system has an object that the new header does not describe.
    replaces = os.path.exists(Path(directory, f"{name}.h"))
    whole_files(directory, contents, [f"{name}.o", f"{name}.obj"] if replaces else [])
    return CFiles(*(Path(directory, file) for file in contents))
