"""Arrays beside, or partly on, pages that end the process when touched."""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np

from anyattn.frameworks import numpy_arrays
from anyattn.runtime import workspace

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

    def take(size):
        memory = guarded(np.full(size, 0xFF, "uint8"), side)
        return SimpleNamespace(address=memory.ctypes.data, bytes=memory.data)

    numpy_arrays.allocate = numpy_arrays.zeros = allocate
    workspace.take, workspace.give_back = take, lambda _: None
