"""How many threads a call may use."""

from __future__ import annotations

import math
import os
from functools import cache
from pathlib import Path
from sys import modules

from anyattn._core.checks import whole_number
from anyattn._jit.runtime.cores import performance_cores

MAX_THREADS = 1024

_chosen: int | None = None


def set_num_threads(n: int | None) -> None:
    """Sets the most threads that a call uses. None restores the default."""
    global _chosen
    _chosen = None if n is None else whole_number("the number of threads", n, 1, MAX_THREADS)


def get_num_threads() -> int:
    """The most threads that a call uses.

    Unless `set_num_threads` or `ANYATTN_NUM_THREADS` says otherwise, it is the number of physical
    performance cores that this process may use, but no more than PyTorch's setting if that is
    loaded, or than `OMP_NUM_THREADS` if it is not.
    """
    chosen = _chosen or _from_environment()
    if chosen:
        return chosen
    # PyTorch starts from OMP_NUM_THREADS too, and its user may have changed that since.
    wanted: int = getattr(modules.get("torch"), "get_num_threads", _openmp_threads)()
    return wanted if wanted < (usable := usable_cores()) else usable


@cache
def _openmp_threads() -> int:
    """The first of a list is for the outermost level. As in OpenMP, a bad value is passed over."""
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(text) if text.isdecimal() else 0) or MAX_THREADS


@cache
def _from_environment() -> int | None:
    text = os.environ.get("ANYATTN_NUM_THREADS", "").strip()
    if not text:
        return None
    return whole_number(
        "ANYATTN_NUM_THREADS", int(text) if text.isdecimal() else text, 1, MAX_THREADS
    )


@cache
def usable_cores() -> int:
    """The performance cores left by this process's affinity and its container's quota."""
    count = performance_cores()
    return min(count, container_quota() or count, MAX_THREADS)


def container_quota(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int | None:
    """The lowest CPU quota on this process's cgroup or above it, rounded up to whole processors."""
    try:
        lines = membership.read_text(errors="replace").splitlines()
    except OSError:
        lines = []
    own = next((Path(line[4:]) for line in lines if line.startswith("0::/")), Path())
    quotas = [_quota(root / folder / "cpu.max") for folder in (own, *own.parents)]
    quotas.append(_quota(root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"))
    return min(filter(None, quotas), default=None)


def _quota(*files: Path) -> int | None:
    """cgroup version 2 keeps quota and period in one file, and version 1 in two."""
    try:
        quota, period = map(int, " ".join(file.read_text() for file in files).split())
    except (OSError, ValueError):
        return None
    return math.ceil(quota / period) if quota > 0 and period > 0 else None


if hasattr(os, "register_at_fork"):
    # Workers of a process pool often pin themselves before their first call.
    os.register_at_fork(after_in_child=usable_cores.cache_clear)
