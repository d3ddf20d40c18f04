"""Counts the physical performance cores that this process may run on.

A core's second hardware thread shares its multipliers, and an efficiency core is several times
slower. Efficiency cores count only for a process that has no others.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Collection
from pathlib import Path

_LEAST_CAPACITY = 0.6
"""Of the fastest core's. Arm's middle cores have more, and its little ones less."""

_RELATION_PROCESSOR_CORE = 0
# Of a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX: its size, the efficiency class, the mask, the group.
_WINDOWS_CORE = struct.Struct("<4xIxB22xQH")


def performance_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        count = linux_cores(os.sched_getaffinity(0))
    elif sys.platform == "win32":
        count = windows_cores(*_windows_topology())
    elif sys.platform == "darwin":
        count = _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
    else:
        count = 0
    return count or os.cpu_count() or 1


def linux_cores(affinity: Collection[int], devices: Path = Path("/sys/devices")) -> int:
    """A sandbox may hide any of these files. Its processors then count as equal cores."""
    atoms = _listed(_text(devices / "cpu_atom/cpus"))
    capacities = {}
    for number in set(affinity) - atoms or affinity:
        folder = devices / f"system/cpu/cpu{number}"
        core = _text(folder / "topology/thread_siblings_list") or str(number)
        capacities[core] = int(_text(folder / "cpu_capacity") or 1)
    least = _LEAST_CAPACITY * max(capacities.values())
    return sum(capacity >= least for capacity in capacities.values())


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _listed(text: str) -> set[int]:
    """The numbers of a list such as "0-3,8"."""
    runs = (run.split("-") for run in text.split(",") if run)
    return {number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)}


def windows_cores(records: bytes, affinity: int | None) -> int:
    """An affinity lies within one group of processors, and the first stands for it."""
    classes, offset = [], 0
    while offset < len(records):
        size, speed, mask, group = _WINDOWS_CORE.unpack_from(records, offset)
        if affinity is None or (group == 0 and mask & affinity):
            classes.append(speed)
        offset += size
    return classes.count(max(classes, default=0))


def _windows_topology() -> tuple[bytes, int | None]:
    kernel, size = ctypes.CDLL("kernel32"), ctypes.c_uint32()
    describe = kernel.GetLogicalProcessorInformationEx
    describe(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    is_described = describe(_RELATION_PROCESSOR_CORE, records, ctypes.byref(size))
    own, system, this_process = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p(-1)
    kernel.GetProcessAffinityMask(this_process, ctypes.byref(own), ctypes.byref(system))
    return records.raw if is_described else b"", None if own.value == system.value else own.value


def _sysctl(name: str) -> int:
    """0 if the system does not know the name."""
    value, size = ctypes.c_int32(), ctypes.c_size_t(4)
    read = ctypes.CDLL(None).sysctlbyname
    read(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value
