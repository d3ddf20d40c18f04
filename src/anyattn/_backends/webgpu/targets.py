"""The limits and features of an adapter, which are all that a kernel depends on."""

from __future__ import annotations

from typing import NamedTuple

from anyattn._core.checks import shown
from anyattn._core.errors import InputError

LARGEST_BINDING = 2**31 - 256
"""Kernels count elements in 32 bits."""


class Target(NamedTuple):
    """The defaults are what WebGPU guarantees."""

    name: str
    workgroup_bytes: int = 16384
    workgroup_threads: int = 256
    workgroups: int = 65535
    """Along one dimension of a dispatch."""
    binding_bytes: int = 128 << 20
    bindings: int = 8
    float16: bool = False
    subgroups: bool = False
    int64: bool = False
    tiles_at_once: int = 512
    """What one workgroup takes on in one dispatch."""
    flops_at_once: int = 1 << 36
    """A system resets a GPU whose dispatch takes more than about two seconds."""


# Mesa 22's software driver silently ends all loops after 65,535 turns in one thread, and a
# workgroup may go over its tiles twice.
SOFTWARE_TILES_AT_ONCE = 32

_LAPTOP = Target("laptop", 32768, 1024, 65535, 1 << 30, 31, True, True, True)
NAMED = {
    "baseline": Target("baseline"),
    "laptop": _LAPTOP,
    "lavapipe": _LAPTOP._replace(
        name="lavapipe", binding_bytes=128 << 20, tiles_at_once=SOFTWARE_TILES_AT_ONCE
    ),
}


def named(name: str | None) -> Target:
    if name is not None and name not in NAMED:
        raise InputError(f"target must be {' or '.join(NAMED)} for WebGPU, got {shown(name)}")
    return NAMED[name or "laptop"]
