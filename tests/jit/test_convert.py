"""The narrow types against NumPy. The plain target converts float16 in software."""

from functools import partial

import numpy as np
import pytest
from jit import harness
from targets import runnable

from anyattn._core import dtypes
from anyattn._jit.convert import byte_as_bfloat16, narrow, widen
from anyattn._jit.ir import F32

sixteen_bits = pytest.mark.parametrize("dtype", [dtypes.FLOAT16, dtypes.BFLOAT16], ids=str)

EVERY_PATTERN = np.arange(1 << 16).astype("uint16")


@pytest.fixture(params=[("host", 8), ("host", 1), ("plain", 4)], ids=str)
def apply(request):
    name, lanes = request.param
    with np.errstate(all="ignore"):
        yield partial(harness.apply, target=runnable(name), lanes=lanes)


def assert_same_numbers(actual, expected):
    """The same bits, signs of zero included, but any NaN stands for any other."""
    is_nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), is_nan)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@sixteen_bits
def test_every_value_widens_exactly(apply, dtype):
    wide = apply(lambda stored: widen(stored, dtype, F32), EVERY_PATTERN, "float32")
    assert_same_numbers(wide, EVERY_PATTERN.view(dtype.numpy).astype("float32"))


@sixteen_bits
def test_narrowing_rounds_to_nearest_even(apply, dtype):
    exact = EVERY_PATTERN.view(dtype.numpy).astype("float64")
    ties = np.r_[(exact[:-1] + exact[1:]) / 2, 65520, -65520]
    marks = np.r_[exact, ties, np.inf].astype("float32").view("uint32")
    anywhere = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16, "uint32")
    values = np.r_[marks - 1, marks, marks + 1, anywhere].view("float32")
    stored = apply(lambda value: narrow(value, dtype), values, "uint16")
    assert_same_numbers(stored.view(dtype.numpy), values.astype(dtype.numpy))


@pytest.mark.parametrize("dtype", [it for it in dtypes.QUANTISED if it.size == 1], ids=str)
@pytest.mark.parametrize(("name", "lanes"), [("host", 16), ("host", 64), ("plain", 4)])
def test_every_byte_widens_exactly(dtype, name, lanes):
    """At 64 lanes, some processors look float8 up in a table."""
    stored = np.random.default_rng(0).permutation(256).astype("uint8")
    apply = partial(harness.apply, values=stored, target=runnable(name), lanes=lanes)
    expected = stored.view(dtype.numpy).astype("float32")
    assert_same_numbers(apply(lambda it: widen(it, dtype, F32), dtype="float32"), expected)
    halves = apply(lambda it: byte_as_bfloat16(it, dtype), dtype="uint16")
    assert_same_numbers(halves.view(dtypes.BFLOAT16.numpy).astype("float32"), expected)
