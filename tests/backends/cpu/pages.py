"""Arrays beside, or partly on, pages that end the process when touched."""

import ctypes
import mmap

import numpy as np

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
