"""Fused kernels for the processor at hand, generated through llvmlite."""

from __future__ import annotations

from anyattn._backends.cpu.abi import MAX_LENGTH
from anyattn._backends.cpu.execution import CpuPlan
from anyattn._backends.cpu.self_check import trusted_mma
from anyattn._backends.protocol import (
    COMMON_OPTIONS,
    Backend,
    KernelReport,
    Tiles,
    TunedTiles,
    why_not_differentiable,
)
from anyattn._jit.target import host_target
from anyattn._problem.model import Problem

MAX_HEAD_SIZE = 1024


def beyond_limits(problem: Problem) -> str | None:
    if max(problem.head_size, problem.value_size) > MAX_HEAD_SIZE:
        return f"head sizes above {MAX_HEAD_SIZE}"
    if max(problem.queries, problem.keys, problem.listed_keys, problem.k.shape[2]) > MAX_LENGTH:
        return f"more than {MAX_LENGTH:,} queries or keys"
    if problem.batch > MAX_LENGTH:
        return f"more than {MAX_LENGTH:,} batch entries"
    return why_not_differentiable(problem)


def plan(problem: Problem, tiles: Tiles, tuned: tuple[TunedTiles, ...] = ()) -> CpuPlan:
    target = host_target()
    return CpuPlan(problem, tiles, target, trusted_mma(problem, target), tuned)


def plan_by_sequence(problem: Problem, tuned: tuple[TunedTiles, ...]) -> CpuPlan:
    return plan(problem, Tiles(), tuned)


def inspect(problem: Problem, tiles: Tiles, target: str | None) -> KernelReport:
    from anyattn._backends.cpu import inspecting

    return inspecting.inspect(problem, tiles, target)


BACKEND = Backend(
    name="cpu",
    options=COMMON_OPTIONS | {"score_mod", "dropout_p", "kv_indices"},
    beyond_limits=beyond_limits,
    plan=plan,
    inspect=inspect,
    plan_by_sequence=plan_by_sequence,
    default_for=("cpu",),
    has_jvp=True,
)
