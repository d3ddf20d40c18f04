"""IREE's attention op, tuned and run on this processor. Importing this does not import IREE."""

from __future__ import annotations

from anyattn._backends.iree.compiler import INSTALL, is_installed
from anyattn._backends.protocol import (
    COMMON_OPTIONS,
    Backend,
    KernelReport,
    Plan,
    Tiles,
    TunedTiles,
    why_not_on_host,
)
from anyattn._backends.sizes import why_too_wide
from anyattn._problem.model import Problem


def plan(problem: Problem, tiles: Tiles, tuned: tuple[TunedTiles, ...] = ()) -> Plan:
    from anyattn._backends.iree.execution import IreePlan

    return IreePlan(problem, tiles, tuned)


def inspect(problem: Problem, tiles: Tiles, target: str | None) -> KernelReport:
    """For a processor, the kernel that calls run. For a GPU, that of the exported module."""
    from anyattn._backends.iree.building import report_on

    return report_on(problem, tiles, target)


def for_target(target: str) -> Backend:
    from anyattn._backends.iree.on_device import modules_for
    from anyattn._backends.iree.targets import find_target

    return modules_for(find_target(target))


def _why_not_installed() -> str | None:
    is_whole = is_installed("compiler") and is_installed("runtime")
    return None if is_whole else f"any call until {INSTALL} has been run"


def _status() -> str:
    return "not installed: pip install 'anyattn[iree]'" if _why_not_installed() else "usable"


BACKEND = Backend(
    name="iree",
    options=COMMON_OPTIONS,
    beyond_limits=lambda problem: "gradients" if problem.training else why_too_wide(problem),
    plan=plan,
    inspect=inspect,
    plan_by_sequence=lambda problem, tuned: plan(problem, Tiles(), tuned),
    for_target=for_target,
    why_not_here=lambda device: why_not_on_host(device) or _why_not_installed(),
    status=_status,
)
