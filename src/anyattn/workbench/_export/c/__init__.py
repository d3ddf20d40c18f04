"""Writes the CPU kernels as an object file that C programs link."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from anyattn._backends.cpu.c_library.library import library_for
from anyattn._backends.protocol import Tiles
from anyattn._core.checks import flag, shown
from anyattn._core.errors import InputError
from anyattn._core.whole_files import check_writable_folder, whole_files
from anyattn._jit.compiler import object_code
from anyattn._jit.named_targets import named_target
from anyattn._problem.cases import parse_problem
from anyattn._problem.validate import validate
from anyattn.workbench._export.c.sources import c_sources

_C_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")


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
    tiles: Tiles | None = None,
) -> CFiles:
    """Writes `NAME.o`, `NAME.h` and `NAME_example.c`, and returns their paths.

    The dtype and head sizes of `problem` are compiled in. Its other sizes, `heads` and `kv_heads`
    are the example's, and `causal` is the header's default. `name` starts every C name, and is the
    problem's unless given.
    """
    case = parse_problem(problem, heads=heads, kv_heads=kv_heads, causal=flag("causal", causal))
    if name is None:
        name = "attention_" + problem.strip().lower().removeprefix("attention_")
    if not (isinstance(name, str) and _C_NAME.fullmatch(name)):
        raise InputError(
            "the name must be at most 100 ASCII letters, digits and underscores, and start with a "
            f"letter; got {shown(name)}"
        )
    if name.lower() == "anyattn":
        raise InputError('the name "anyattn" is taken by the types that all exports share')
    processor, meaning = named_target(target), validate(case.request())
    library = library_for(meaning, tiles, processor, name)
    check_writable_folder(directory)
    object_file = f"{name}.obj" if processor.triple.endswith("msvc") else f"{name}.o"
    sources = c_sources(name, object_file, meaning, processor)
    contents = {object_file: object_code(library, processor)}
    contents |= {file: text.encode() for file, text in sources.items()}
    # An earlier export for another system has an object that the new header does not describe.
    replaces = os.path.exists(Path(directory, f"{name}.h"))
    whole_files(directory, contents, [f"{name}.o", f"{name}.obj"] if replaces else [])
    return CFiles(*(Path(directory, file) for file in contents))
