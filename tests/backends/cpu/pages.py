"""Arrays beside, or partly on, pages that end the process when touched."""

import ctypes
import mmap
from collections import deque

import numpy as np
import shared_functions

from anyattn._backends import dispatch
from anyattn._backends.cpu import entry
from anyattn._frameworks import numpy_arrays

PAGE = mmap.PAGESIZE
_NO_ACCESS = 0


def forbid(array):
    """`array` must be contiguous and cover whole pages."""
    assert array.flags.c_contiguous
    assert array.ctypes.data % PAGE == array.nbytes % PAGE == 0
    address, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
    assert ctypes.CDLL(None).mprotect(address, size, _NO_ACCESS) == 0


def guarded(array, side):
    """A contiguous copy, with a forbidden page directly "before" or "after" it."""
    room = array.nbytes + -array.nbytes % PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), "uint8")
    forbid(memory[:PAGE])
    forbid(memory[-PAGE:])
    start = PAGE if side == "before" else PAGE + room - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def guard_what_anyattn_allocates(side):
    """Results, and scratch memory of just the size asked for, full of NaN."""

    def allocate(dtype, shape, device="cpu"):
        return numpy_arrays.borrow("out", guarded(np.zeros(shape, dtype.numpy), side))

    def grow(frame, size):
        size = frame["workspace_used"]
        frame._workspace = guarded(np.full(size, 0xFF, "uint8"), side)
        frame.update(workspace=frame._workspace.ctypes.data, workspace_size=size)

    shared_functions.start()
    numpy_arrays.allocate = numpy_arrays.zeros = allocate
    numpy_arrays.empty_like = lambda like: guarded(np.zeros(like.shape, like.dtype), side)
    numpy_arrays.maker = lambda dtype, zeroed=False: lambda shape: allocate(dtype, shape).owner
    dispatch.forget_plans()
    entry.Frame._grow = grow
    deque.__init__(entry.idle_frames, maxlen=0)  # Each call then makes a frame of its own.
