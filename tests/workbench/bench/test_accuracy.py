import math

import numpy as np
import pytest

from anyattn.workbench._bench.oracle import error_bound, relative_error


@pytest.mark.parametrize(
    ("result", "exact", "error"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([3e200, 4.5e200], [3e200, 4e200], 0.1),
        ([3, 4.5, math.nan], [3, 4, math.nan], 0.1),
        ([3, math.nan], [3, 4], math.inf),
        ([3, 4], [3, math.nan], math.inf),
        ([3], [3, 3], math.inf),
        ([0, 1e-9], [0, 0], math.inf),
        ([0, 0], [0, 0], 0),
        ([], [], 0),
    ],
)
def test_relative_error(result, exact, error):
    assert relative_error(np.array(result), np.array(exact, float)) == pytest.approx(error)


def test_a_16_bit_bound_is_twice_the_rounding_error():
    exact = np.array([1 + 2.0**-12])
    assert error_bound(np.dtype("float16"), exact) == pytest.approx(2.0**-11, rel=1e-3)
    assert error_bound(np.dtype("float16"), np.ones(1)) == 3e-6
