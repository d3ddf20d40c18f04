"""The header and the example that come with an object file."""

from __future__ import annotations

from importlib import resources
from string import Template

import numpy as np

from anyattn._backends.cpu.c_library.interface import MAX_THREADS, VERSION, Error
from anyattn._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from anyattn._jit.target import Target
from anyattn._problem.model import Problem

_SAMPLES = (-2, -1.5, -1, -0.5, 0.25, 0.75, 1, 2)
"""Exact in every floating type."""
_WHOLE_SAMPLES = (-2, -1, 0, 1, 2)
_TOLERANCES = {FLOAT64: 1e-12, FLOAT32: 1e-5, FLOAT16: 1e-3, BFLOAT16: 8e-3}
_FRACTION_BITS_AND_BIAS = {FLOAT16: (10, 15), BFLOAT16: (7, 127)}


def c_sources(name: str, object_file: str, problem: Problem, target: Target) -> dict[str, str]:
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
    folder = resources.files("anyattn.workbench._export.c")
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
