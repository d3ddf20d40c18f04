"""Before an instruction's first use: asks leave for it, and tries one that was only emulated."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import numpy as np

from anyattn._backends.cpu.execution import CpuPlan
from anyattn._backends.cpu.mma import FMA, Mma, suitable_mmas
from anyattn._backends.protocol import Gradients, Residuals, Tiles
from anyattn._core.arrays import Array, Form, address_of
from anyattn._core.dtypes import BFLOAT16, FLOAT32, DType
from anyattn._jit.target import Target, host_target
from anyattn._problem.model import Problem, request_of
from anyattn._problem.options import Arguments
from anyattn._problem.validate import validate

# Several register tiles and key tiles each way, and a part of one.
_QUERIES, _KEYS, _HEAD_SIZE = 45, 167, 72
_TOLERANCE = 2.0**-6
"""Relative. Two right results differ by about 2**-8."""


def trusted_mma(problem: Problem, target: Target) -> Mma:
    """The fastest that suits the problem and works here."""
    return next(
        mma
        for mma in suitable_mmas(problem, target)
        if target != host_target() or _works(mma, target, problem.training)
    )


@cache
def _works(mma: Mma, target: Target, training: bool) -> bool:
    if mma.request_permission and not mma.request_permission():
        return False
    if mma.is_proven:
        return True
    pairs = zip(_results(mma, target, training), _results(FMA, target, training), strict=True)
    with np.errstate(all="ignore"):
        if all(np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(b) for a, b in pairs):
            return True
    warnings.warn(
        f"anyattn's {mma.name} kernel disagrees with its portable kernel on this {target.cpu}, so "
        "the portable one is used, which is slower; please report this",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def _results(mma: Mma, target: Target, training: bool) -> list[Any]:
    """The output of a fixed random call, and in training its gradients."""
    random = np.random.default_rng(0)

    def array(dtype: DType, rows: int, size: int = _HEAD_SIZE, spread: float = 0) -> Array:
        values = random.normal(0, spread, (1, 1, rows, size)).astype(dtype.numpy)
        return Array(Form.contiguous(dtype, values.shape), address_of(values), values)

    lengths = (_QUERIES, _KEYS, _KEYS)
    q, k, v, grad_out = (array(BFLOAT16, rows, spread=1) for rows in (*lengths, _QUERIES))
    inputs = Arguments(q, k, v, window=(130, 0))
    plan = CpuPlan(validate(request_of(inputs), training), Tiles(), target, mma)
    out, stats = array(BFLOAT16, _QUERIES), array(FLOAT32, _QUERIES, 2)
    gradients = [array(FLOAT32, rows) for rows in lengths if training]
    plan.run(inputs, out, None, stats if training else None)
    if training:
        sums = Gradients(gradients[0], gradients[1], gradients[2])
        plan.backward(inputs, Residuals(out, stats, grad_out, None), sums)
    return [it.owner.astype(np.float64) for it in (out, *gradients)]
