"""Writes the CPU kernels as an object file that C programs link."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from anyattn.backends import cpu
from anyattn.backends.cpu.kernels import Structure
from anyattn.backends.cpu.planner import spec_of
from anyattn.backends.protocol import Tiles
from anyattn.cases import parse_problem
from anyattn.codegen.compiler import object_code
from anyattn.codegen.named_targets import named_target
from anyattn.codegen.target import Target
from anyattn.errors import InputError, UnsupportedError
from anyattn.export.c.library import Library
from anyattn.export.c.sources import c_sources
from anyattn.problem.model import Problem
from anyattn.problem.options import flag, shown
from anyattn.problem.validate import validate
from anyattn.whole_files import check_writable_folder, whole_files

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


def library_for(problem: Problem, tiles: Tiles | None, target: Target, prefix: str) -> Library:
    """The C interface for the problem's dtypes and head sizes."""
    if tiles is not None and not isinstance(tiles, Tiles):
        raise InputError(f"tiles must be an anyattn.Tiles, got {shown(tiles)}")
    if missing := cpu.why_unsupported(problem):
        raise UnsupportedError(f"the CPU kernels do not support {missing}")
    # The scale comes at run time, and only an ordinary one lets bfloat16 be multiplied in pairs.
    specs = dict.fromkeys(spec_of(replace(problem, scale=scale), target) for scale in (1.0, 0.0))
    return Library(prefix, tuple(Structure(spec, 1, target, tiles or Tiles()) for spec in specs))
