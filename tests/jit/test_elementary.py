from functools import partial

import numpy as np
import pytest
from jit import harness
from targets import runnable

from anyattn._jit.elementary import exp2, log

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture(params=["host", "plain"])
def apply(request):
    return partial(harness.apply, target=runnable(request.param))


def test_exp2_is_exact_at_whole_numbers(apply, dtype):
    powers = np.arange(np.finfo(dtype).minexp, np.finfo(dtype).maxexp)
    np.testing.assert_array_equal(apply(exp2, powers.astype(dtype)), np.ldexp(1.0, powers))


def test_exp2_of_special_values(apply, dtype):
    limits = np.finfo(dtype)
    x = np.array([0, -0.0, np.nan, -np.inf, limits.min, -1e9, limits.minexp - 0.25], dtype)
    np.testing.assert_array_equal(apply(exp2, x), [1, 1, np.nan, 0, 0, 0, 0])


def test_exp2_is_accurate(apply, dtype):
    limits = np.finfo(dtype)
    x = np.r_[np.linspace(-1, 1, 50_001), np.linspace(limits.minexp + 1, 0, 50_003)].astype(dtype)
    exact = np.exp2(x.astype(np.float64))
    np.testing.assert_allclose(apply(exp2, x), exact, rtol=3 * limits.eps, atol=0)


def test_log_of_special_values(apply, dtype):
    x = np.array([1, 0, -0.0, np.finfo(dtype).tiny / 2, np.inf, -1, -np.inf, np.nan], dtype)
    expected = [0, -np.inf, -np.inf, -np.inf, np.inf, np.nan, np.nan, np.nan]
    np.testing.assert_array_equal(apply(log, x), expected)


def test_log_is_accurate(apply, dtype):
    limits = np.finfo(dtype)
    everywhere = np.exp2(np.linspace(limits.minexp, limits.maxexp - 1, 50_003))
    x = np.r_[np.linspace(0.5, 2, 50_001), everywhere, limits.max].astype(dtype)
    exact = np.log(x.astype(np.float64))
    np.testing.assert_allclose(apply(log, x), exact, rtol=3 * limits.eps, atol=0)
