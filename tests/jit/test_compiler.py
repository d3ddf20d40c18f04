import ctypes
import platform

import numpy as np
import pytest
from jit.harness import apply
from processes import linux_only, run_isolated

UPWARD = {"x86_64": 0x800, "aarch64": 0x400000}.get(platform.machine())  # FE_UPWARD


def compile_while_rounding_upward():
    libm, ones, nearest = ctypes.CDLL(None), np.ones(8, "float32"), np.float32(0.7)
    assert libm.fesetround(UPWARD) == 0
    np.testing.assert_array_equal(apply(lambda x: x * 0.7, ones), nearest)
    assert libm.fegetround() == UPWARD


@linux_only
@pytest.mark.skipif(not UPWARD, reason="needs x86-64 or AArch64")
def test_constants_round_to_nearest_whatever_the_callers_mode():
    run_isolated(compile_while_rounding_upward)
