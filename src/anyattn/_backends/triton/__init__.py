"""Fused kernels for NVIDIA and AMD GPUs, written in Triton. Importing this does not import it."""

from __future__ import annotations

import os
from importlib.util import find_spec

from anyattn._backends.protocol import KernelReport, Plan, Tiles, why_not_differentiable
from anyattn._backends.triton.devices import TARGETS, gpu_of
from anyattn._core.arrays import Form
from anyattn._core.checks import shown
from anyattn._core.dtypes import FLOAT64
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._problem.model import Problem

MAX_HEAD_SIZE = 256
MAX_LENGTH = 2**29
"""Positions are 32-bit, with room to add two of them and a block."""
MAX_ROWS = 2**31 - 2**16


def why_unsupported(problem: Problem) -> str | None:
    return _why_not_here(problem.q.device) or lacks(problem)


def plan(problem: Problem, tiles: Tiles) -> Plan:
    from anyattn._backends.triton.execution import TritonPlan

    return TritonPlan(problem, tiles, gpu_of(problem.q.device))


def inspect(problem: Problem, tiles: Tiles, target: str | None) -> KernelReport:
    """Needs no GPU. The default target is sm_90."""
    if target is not None and target not in TARGETS:
        raise InputError(f"target must be one of {', '.join(TARGETS)}; got {shown(target)}")
    if _is_interpreted():
        raise UnsupportedError("Triton compiles no kernel while TRITON_INTERPRET=1; unset it")
    if missing := _why_not_installed() or lacks(problem):
        raise UnsupportedError(f'the "triton" back end does not support {missing}')
    from anyattn._backends.triton.inspection import report

    return report(problem, tiles, TARGETS[target or "sm_90"])


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _why_not_here(device: str) -> str | None:
    interpreted = _is_interpreted()
    if device == "cpu" and not interpreted:
        return "arrays in host memory, unless TRITON_INTERPRET=1"
    if device != "cpu" and not device.startswith("cuda:"):
        return f"arrays on device {device}"
    if device != "cpu" and interpreted:
        return f"arrays on device {device} while TRITON_INTERPRET=1"
    return _why_not_installed()


def _why_not_installed() -> str | None:
    if not (find_spec("triton") and find_spec("torch")):
        return "any call until `pip install 'anyattn[triton]'` has been run"
    return None


def lacks(problem: Problem) -> str | None:
    """What no GPU and no installation would make possible."""
    if problem.q.dtype == FLOAT64:
        return "float64"
    if max(problem.head_size, problem.value_size) > MAX_HEAD_SIZE:
        return f"head sizes above {MAX_HEAD_SIZE}"
    if max(problem.q.shape[2] * problem.group, problem.keys, problem.k.shape[2]) > MAX_LENGTH:
        return f"more than {MAX_LENGTH:,} keys, or queries in a group of heads"
    if (problem.q.shape[0] * problem.q.shape[2] + problem.batch) * problem.heads > MAX_ROWS:
        return f"more than {MAX_ROWS:,} rows in the result"
    for form in (problem.q, problem.k, problem.v, problem.out, problem.mask, *problem.variant):
        if isinstance(form, Form) and any(stride % form.dtype.size for stride in form.strides):
            return "misaligned arrays"
    return why_not_differentiable(problem) if problem.training else None
