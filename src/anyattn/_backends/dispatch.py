"""Picks a back end and a plan for a request, and remembers them."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from anyattn._backends import cpu, iree, reference, triton, webgpu
from anyattn._backends.protocol import Backend, Plan, Tiles
from anyattn._backends.records import store
from anyattn._backends.records.plans import recorded_plan
from anyattn._core.checks import shown
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._problem.model import Problem, Request
from anyattn._problem.validate import validate

BACKENDS: dict[str, Backend] = {
    "cpu": cpu,
    "reference": reference,
    "triton": triton,
    "webgpu": webgpu,
    "iree": iree,
}


@lru_cache(maxsize=256)
def prepare(request: Request, backend: str | None, tiles: Tiles | None) -> tuple[Problem, Plan]:
    problem = validate(request)
    name = backend_name(backend, problem.q.device)
    missing = BACKENDS[name].why_unsupported(problem)
    if missing:
        raise unsupported(name, missing, lambda other: other.why_unsupported(problem))
    if tiles is None:
        return problem, recorded_plan(name, BACKENDS[name], problem)
    return problem, BACKENDS[name].plan(problem, tiles)


def forget_plans() -> None:
    """The next call reads the tuning records again."""
    store.forget()
    prepare.cache_clear()
    for plans in _other_caches:
        plans.clear()


_other_caches: list[dict[Any, Any]] = []


def forgotten_with_plans(plans: dict[Any, Any]) -> dict[Any, Any]:
    _other_caches.append(plans)
    return plans


def unsupported(
    name: str, missing: str, why_not: Callable[[Backend], str | None]
) -> UnsupportedError:
    able = [other for other, backend in BACKENDS.items() if not why_not(backend)]
    others = f"back ends that do: {', '.join(able)}" if able else "no back end does yet"
    return UnsupportedError(f'the "{name}" back end does not support {missing}; {others}')


def backend_name(backend: object, device: str = "cpu") -> str:
    if backend is None:
        if device == webgpu.DEVICE_NAME:
            return "webgpu"
        return "triton" if device.startswith("cuda:") else "cpu"
    if isinstance(backend, str) and backend in BACKENDS:
        return backend
    names = " or ".join(f'"{name}"' for name in BACKENDS)
    raise InputError(f"backend must be {names}, got {shown(backend)}")
