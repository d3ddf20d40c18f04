"""The limits and the tile arithmetic that the Triton, WebGPU and IREE back ends share."""

from __future__ import annotations

from anyattn._core.dtypes import FLOAT64
from anyattn._problem.model import Problem

MAX_HEAD_SIZE = 256
MAX_LENGTH = 2**29
"""On a GPU, positions are 32-bit, with room to add two of them and a block."""


def why_too_wide(problem: Problem, widest: int = MAX_HEAD_SIZE) -> str | None:
    if problem.q.dtype == FLOAT64:
        return "float64"
    if max(problem.head_size, problem.value_size) > widest:
        return f"head sizes above {widest}"
    return None


def why_too_long(problem: Problem) -> str | None:
    keys = max(problem.keys, problem.listed_keys, problem.k.shape[2])
    if max(problem.q.shape[2] * problem.group, keys) > MAX_LENGTH:
        return f"more than {MAX_LENGTH:,} keys, or queries in a group of heads"
    return None


def mean_queries(problem: Problem) -> int:
    """Packed lengths may be on the device, where a call must not wait for them."""
    if problem.is_packed:
        return ceil_div(problem.q.shape[2], max(problem.batch, 1))
    return problem.queries


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(length: int, step: int) -> int:
    return ceil_div(length, step) * step


def power_of_two(*at_least: int) -> int:
    return 1 << (max(1, *at_least) - 1).bit_length()
