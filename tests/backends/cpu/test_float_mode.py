"""Kernels neither obey nor disturb the caller's floating-point modes and flags."""

import ctypes
import hashlib
import math
import platform
import sys

import numpy as np
import pytest
from processes import run_isolated
from support import random_qkv

import anyattn

# From <fenv.h>: every flag but "inexact", which Python itself raises; and upward rounding.
FLAGS, UPWARD = {"x86_64": (0x1D, 0x800), "aarch64": (0x0F, 0x400000)}.get(
    platform.machine(), (0, 0)
)

needs_fenv = pytest.mark.skipif(
    sys.platform != "linux" or not FLAGS, reason="needs Linux on x86-64 or AArch64"
)


def raise_every_flag(queries):
    """A call that overflows, underflows, divides by zero and makes NaN, on every thread."""
    q, k, v = random_qkv(queries, 3000, batch=4, heads=2)
    q[0], k[0], q[1] = 1e30, 1e30, q[1] * 50
    lengths = np.array([3000, 3000, 0, 3000])
    return lambda: anyattn.attention(q, k, v, kv_lengths=lengths, return_lse=True)


def keep_flags_and_modes(queries):
    libm, call = ctypes.CDLL(None), raise_every_flag(queries)
    for threads in (1, 2):
        anyattn.set_num_threads(threads)
        call()
        for flags in (FLAGS, 0):
            libm.feclearexcept(FLAGS)
            libm.feraiseexcept(flags)
            call()
            assert libm.fetestexcept(FLAGS) == flags
        libm.feenableexcept(FLAGS)  # A trap would end the process.
        call()
        libm.fedisableexcept(FLAGS)
        assert sys.float_info.min / 4 * 4 == sys.float_info.min, "denormals are still flushed"


@needs_fenv
def test_flags_and_traps(queries):
    run_isolated(keep_flags_and_modes, queries)


def print_bits(queries, rounding):
    inputs = random_qkv(queries, 3000, heads=4)
    anyattn.set_num_threads(2)
    assert ctypes.CDLL(None).fesetround(rounding) == 0
    out, lse = anyattn.attention(*inputs, return_lse=True)
    assert (1 + sys.float_info.min > 1) == (rounding == UPWARD), "the mode was changed"
    print(hashlib.sha256(out.tobytes() + lse.tobytes()).hexdigest())


@needs_fenv
def test_the_rounding_mode_does_not_change_the_result(queries):
    upward = run_isolated(print_bits, queries, UPWARD)
    assert upward == run_isolated(print_bits, queries, 0)


@pytest.mark.parametrize(("exponent", "flushed"), [(-125.3, False), (-126.3, True)])
def test_denormal_weights_are_flushed(queries, exponent, flushed):
    """Arithmetic on them is slow. A huge value shows whether its tiny weight survived."""
    q, k, v = (np.zeros((length, 8), "float32") for length in (queries, 2, 2))
    q[:, 0], k[1, 0], v[1] = 1, exponent * math.log(2), 2.0**120
    expected = 0 if flushed else 2 ** (120 + exponent)
    np.testing.assert_allclose(anyattn.attention(q, k, v, scale=1.0), expected, rtol=1e-4)
