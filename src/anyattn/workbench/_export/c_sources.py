"""What the C and CUDA exports share: their names, their C types and their examples' check."""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib import resources
from string import Template

import numpy as np

from anyattn._core.checks import shown
from anyattn._core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType
from anyattn._core.errors import InputError
from anyattn._problem.cases import Case
from anyattn._problem.model import Problem

_C_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")

_SAMPLES = (-2, -1.5, -1, -0.5, 0.25, 0.75, 1, 2)
"""Exact in every floating type."""
_WHOLE_SAMPLES = (-2, -1, 0, 1, 2)
_MASK_SAMPLES = (0, 0, -1.5, -np.inf)
_TOLERANCES = {FLOAT64: 1e-12, FLOAT32: 1e-5, FLOAT16: 1e-3, BFLOAT16: 8e-3}
_FRACTION_BITS_AND_BIAS = {FLOAT16: (10, 15), BFLOAT16: (7, 127)}


def c_name(name: object, problem: str) -> str:
    if name is None:
        name = "attention_" + problem.strip().lower().removeprefix("attention_")
    if not (isinstance(name, str) and _C_NAME.fullmatch(name)):
        raise InputError(
            "the name must be at most 100 ASCII letters, digits and underscores, and start with a "
            f"letter; got {shown(name)}"
        )
    if name.lower() in ("anyattn", "anyattn_cuda"):
        raise InputError(f'the name "{name}" is taken by the types that all exports share')
    return name


def header_and_example(
    package: str, name: str, case: Case, problem: Problem, own: Mapping[str, object]
) -> dict[str, bytes]:
    """Fills in the package's two templates, with `own` beside what every export knows."""
    values = {"name": name, **_types(problem), **_example_data(case, problem), **own}

    def filled(folder: str, template: str) -> str:
        text = resources.files(folder).joinpath(template).read_text(encoding="utf-8")
        return Template(text).substitute(values)

    values["check"] = filled(__name__.rpartition(".")[0], "check.c.in").rstrip()
    templates = {f"{name}.h": "header.h.in", f"{name}_example.c": "example.c.in"}
    return {file: filled(package, template).encode() for file, template in templates.items()}


def _types(problem: Problem) -> dict[str, object]:
    mask = problem.options.mask
    meaning = "not 0 keeps a key" if mask and mask.dtype == BOOL else "added to the scores"
    return {
        "dtype": problem.q.dtype,
        "out_dtype": problem.out.dtype,
        "input_type": _c_type(problem.q.dtype),
        "output_type": _c_type(problem.out.dtype),
        "lse_type": _c_type(problem.sum_dtype),
        "has_mask": int(bool(mask)),
        "mask_type": _c_type(mask.dtype if mask else BOOL),
        "mask_meaning": f"{mask.dtype}: {meaning}" if mask else "unused: this export has no mask",
        "head_size": problem.head_size,
        "value_size": problem.value_size,
        "scale": repr(problem.scale),
        "causal": int(problem.causal),
    }


def _example_data(case: Case, problem: Problem) -> dict[str, object]:
    dtype, mask = problem.q.dtype, problem.options.mask
    samples = _WHOLE_SAMPLES if dtype.kind == "int" else _SAMPLES
    if mask and mask.dtype != BOOL:
        stored_mask, addends = _stored(_MASK_SAMPLES, mask.dtype), _MASK_SAMPLES
    else:
        stored_mask, addends = "1, 1, 1, 0", (0, 0, 0, -np.inf)
    sizes = (case.batch, case.heads, case.kv_heads, case.queries, case.keys)
    return {
        "sizes": ", ".join(map(str, sizes)),
        "sample_count": len(samples),
        "stored_samples": _stored(samples, dtype),
        "real_samples": _stored(samples, FLOAT64),
        "stored_mask_samples": stored_mask,
        "real_mask_samples": _stored(addends, FLOAT64),
        "decode_output": _decoder(problem.out.dtype),
        "tolerance": _TOLERANCES[problem.out.dtype],
    }


def _stored(numbers: tuple[float, ...], dtype: DType) -> str:
    stored = np.array(numbers, np.float64).astype(dtype.numpy)
    if _c_type(dtype).startswith("uint"):
        stored = stored.view(f"u{dtype.size}")
    return ", ".join(map(str, stored.tolist())).replace("inf", "INFINITY")


def _c_type(dtype: DType) -> str:
    """A floating type that C lacks is given as its bits."""
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype == FLOAT32 else "double"
    return f"{'int' if dtype.kind == 'int' else 'uint'}{8 * dtype.size}_t"


def _decoder(dtype: DType) -> str:
    """C statements that return the value of `x`. Infinity and NaN become merely huge."""
    if dtype not in _FRACTION_BITS_AND_BIAS:
        return "return x;"
    bits, bias = _FRACTION_BITS_AND_BIAS[dtype]
    one, shift = 1 << bits, bits + bias
    return (
        f"int exponent = x % 32768 / {one}, digits = x % {one} + (exponent ? {one} : 0);\n"
        f"    return ldexp(x < 32768 ? digits : -digits, (exponent ? exponent : 1) - {shift});"
    )
