"""The exponential in whole AVX-512 registers, which takes other instructions."""

import numpy as np
import pytest
from jit import harness

from anyattn._jit.elementary import exp2
from anyattn._jit.target import host_target

pytestmark = pytest.mark.skipif(host_target().name != "avx512", reason="needs AVX-512")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp2_agrees_with_narrower_vectors(dtype):
    limits = np.finfo(dtype)
    special = [0, -0.0, np.nan, -np.inf, limits.min, -1e9, limits.minexp - 0.25]
    whole = np.arange(limits.minexp, limits.maxexp)
    x = np.concatenate([special, whole, np.linspace(limits.minexp, 100, 9999)]).astype(dtype)
    wide, narrow = (harness.apply(exp2, x, lanes=bits // limits.bits) for bits in (512, 256))
    np.testing.assert_array_equal(wide, narrow)
