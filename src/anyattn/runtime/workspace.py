"""Scratch memory, kept between calls so that a warm call allocates nothing."""

from __future__ import annotations

import numpy as np

_PAGE = 4096
_SMALLEST = 1 << 18
_LARGEST_KEPT = 1 << 26
_MOST_KEPT = 8


class Workspace:
    def __init__(self, size: int) -> None:
        block = np.empty(size + _PAGE, np.uint8)
        start = -block.ctypes.data % _PAGE
        self.size = size
        self.address: int = block.ctypes.data + start
        self.bytes = block[start:].data


# A list's pop and append are atomic, so threads and signal handlers need no lock.
_idle: list[Workspace] = []


def take(size: int) -> Workspace:
    try:
        workspace = _idle.pop()
    except IndexError:
        pass
    else:
        if workspace.size >= size:
            return workspace
    # The spare room is for a key cache that grows with every call.
    return Workspace(max(_SMALLEST, size + size // 4))


def give_back(workspace: Workspace) -> None:
    if workspace.size <= _LARGEST_KEPT and len(_idle) < _MOST_KEPT:
        _idle.append(workspace)
