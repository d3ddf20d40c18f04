import numpy as np
import pytest
from support import FLOATING, normal

from anyattn._core.arrays import Form
from anyattn._core.dtypes import FLOAT16, FLOAT32
from anyattn._frameworks import numpy_arrays


def test_contiguous_strides_are_in_bytes():
    assert Form.contiguous(FLOAT16, (2, 3, 5)).strides == (30, 10, 2)


@pytest.mark.parametrize(
    ("length", "stride", "width"),
    [(64, 4, 8), (8, 4, 8), (7, 4, 4), (3, 4, 2), (1, 4, 1), (0, 4, 1), (64, 8, 1), (64, -4, 1)],
)
def test_vector_width_follows_the_last_axis(length, stride, width):
    assert Form(FLOAT32, (5, length), (1024, stride)).vector_width(8) == width


def test_without_repeats_cuts_broadcast_axes():
    assert Form(FLOAT32, (4, 0, 3, 2), (0, 0, -8, 4)).without_repeats().shape == (1, 0, 3, 2)


@pytest.mark.parametrize("dtype", FLOATING)
def test_to_numpy_is_a_view_that_keeps_its_memory_alive(dtype):
    source = normal((6, 8), dtype)[::-2, 1::3]
    view = numpy_arrays.borrow("q", source).to_numpy()
    assert np.shares_memory(view, source)
    expected = source.copy()
    del source
    assert view.dtype == dtype
    assert (view == expected).all()
