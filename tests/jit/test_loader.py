import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jit.harness import Snippet, apply
from processes import linux_only, run_isolated
from support import assert_matches_reference, random_qkv

from anyattn._jit.loader import load
from anyattn._jit.target import host_target


def test_threads_that_want_one_program_compile_it_once():
    emitted = []
    program = Snippet(lambda *_: emitted.append(1))
    with ThreadPoolExecutor(8) as threads:
        addresses = set(
            threads.map(lambda _: load(program, host_target(), "snippet")["snippet"], range(8))
        )
    assert (len(addresses), len(emitted)) == (1, 1)


def test_an_interrupted_compilation_can_be_repeated():
    interrupts = [KeyboardInterrupt]

    def body(*_):
        if interrupts:
            raise interrupts.pop()

    program = Snippet(body)
    with pytest.raises(KeyboardInterrupt):
        load(program, host_target(), "snippet")
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(load, program, host_target(), "snippet").result()


def load_beside_a_huge_mapping():
    """Leaves one free page above 8 GB of reserved addresses, and all other room below them."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

    def reserve(size):
        return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

    apply(lambda x: x, np.zeros(8, "float32"))  # LLVM makes its own mappings first.
    size = 8 << 30
    start = reserve(size)
    assert start != ctypes.c_void_p(-1).value
    while reserve(mmap.PAGESIZE) > start:
        pass
    libc.munmap(start + size - 2 * mmap.PAGESIZE, mmap.PAGESIZE)
    assert_matches_reference(*random_qkv(40, 40))


@linux_only
def test_code_reaches_its_constants_in_a_process_that_maps_gigabytes():
    run_isolated(load_beside_a_huge_mapping)
