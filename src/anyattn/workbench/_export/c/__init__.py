"""Writes the CPU kernels as an object file that C programs link, with a header and an example."""

from __future__ import annotations

import os
import re
from importlib import resources
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np

from anyattn._backends.cpu.c_library import MAX_THREADS, VERSION, Error, library_for
from anyattn._backends.protocol import Tiles
from anyattn._core.checks import shown
from anyattn._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from anyattn._core.errors import InputError
from anyattn._core.whole_files import check_writable_folder, whole_files
from anyattn._jit.compiler import object_code
from anyattn._jit.named_targets import named_target
from anyattn._jit.target import Target
from anyattn._problem.cases import parse_problem
from anyattn._problem.model import Problem
from anyattn._problem.validate import validate

_C_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")

_SAMPLES = (-2, -1.5, -1, -0.5, 0.25, 0.75, 1, 2)
"""Exact in every floating type."""
_WHOLE_SAMPLES = (-2, -1, 0, 1, 2)
_TOLERANCES = {FLOAT64: 1e-12, FLOAT32: 1e-5, FLOAT16: 1e-3, BFLOAT16: 8e-3}
_FRACTION_BITS_AND_BIAS = {FLOAT16: (10, 15), BFLOAT16: (7, 127)}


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
    case = parse_problem(problem, heads=heads, kv_heads=kv_heads, causal=causal)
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
    sources = _sources(name, object_file, meaning, processor)
    contents = {object_file: object_code(library, processor)}
    contents |= {file: text.encode() for file, text in sources.items()}
    # An earlier export for another system has an object that the new header does not describe.
    replaces = os.path.exists(Path(directory, f"{name}.h"))
    whole_files(directory, contents, [f"{name}.o", f"{name}.obj"] if replaces else [])
    return CFiles(*(Path(directory, file) for file in contents))


def _sources(name: str, object_file: str, problem: Problem, target: Target) -> dict[str, str]:
    dtype, out_dtype = problem.q.dtype, problem.out.dtype
    samples = _WHOLE_SAMPLES if dtype.kind == "int" else _SAMPLES
    stored = np.array(samples, np.float64).astype(dtype.numpy)
    if _c_type(dtype).startswith("uint"):
        stored = stored.view(f"u{dtype.size}")
    sizes = (problem.batch, problem.heads, problem.kv_heads, problem.queries, problem.keys)
    values = {
        "name": name,
        "object": object_file,
        "version": VERSION,
        "target": f"{target}, {target.triple}",
        "errors": ",\n".join(f"    ANYATTN_ERROR_{error.name} = {error.value}" for error in Error),
        "max_threads": MAX_THREADS,
        "dtype": dtype,
        "out_dtype": out_dtype,
        "input_type": _c_type(dtype),
        "output_type": _c_type(out_dtype),
        "lse_type": _c_type(problem.sum_dtype),
        "head_size": problem.head_size,
        "value_size": problem.value_size,
        "scale": repr(problem.scale),
        "causal": int(problem.causal),
        "sizes": ", ".join(map(str, sizes)),
        "sample_count": len(samples),
        "stored_samples": ", ".join(map(str, stored.tolist())),
        "real_samples": ", ".join(map(str, samples)),
        "decode_output": _decoder(out_dtype),
        "tolerance": _TOLERANCES[out_dtype],
    }
    templates = {f"{name}.h": "header.h.in", f"{name}_example.c": "example.c.in"}
    folder = resources.files(__name__)
    return {
        file: Template((folder / template).read_text(encoding="utf-8")).substitute(values)
        for file, template in templates.items()
    }


def _c_type(dtype: DType) -> str:
    """A floating type that C lacks is given as its bits."""
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype == FLOAT32 else "double"
    return f"{'int' if dtype.kind == 'int' else 'uint'}{8 * dtype.size}_t"


def _decoder(dtype: DType) -> str:
    """C statements that return the value of a finite `x`."""
    if dtype not in _FRACTION_BITS_AND_BIAS:
        return "return x;"
    bits, bias = _FRACTION_BITS_AND_BIAS[dtype]
    one, shift = 1 << bits, bits + bias
    return (
        f"int exponent = x % 32768 / {one}, digits = x % {one} + (exponent ? {one} : 0);\n"
        f"    return ldexp(x < 32768 ? digits : -digits, (exponent ? exponent : 1) - {shift});"
    )
