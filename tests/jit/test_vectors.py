import numpy as np
import pytest
from jit.harness import apply, run

from anyattn._jit.ir import I64, maximum
from anyattn._jit.vectors import any_lane, fold, resized, sum_each, transpose


@pytest.fixture(params=[2, 4, 8, 16])
def lanes(request):
    return request.param


@pytest.fixture(params=["float32", "float64"])
def square(request, lanes):
    """Distinct whole numbers, whose sums are exact in any order."""
    numbers = np.random.default_rng(0).permutation(lanes * lanes) + 1
    return numbers.reshape(lanes, lanes).astype(request.param)


def rows_of(buffer, lanes, count=None):
    return [buffer.get(row * lanes, lanes) for row in range(count or lanes)]


def test_transpose(square, lanes):
    def body(source, result):
        for row, vector in enumerate(transpose(rows_of(source, lanes))):
            result.put(row * lanes, vector)

    np.testing.assert_array_equal(run(body, square, np.empty_like(square)), square.T)


def test_sum_each_of_any_number_of_vectors(square, lanes):
    def body(source, result):
        for row in range(lanes):
            result.put(row * lanes, sum_each(rows_of(source, lanes, row + 1)))

    expected = np.tril(np.tile(square.sum(axis=1), (lanes, 1)))
    np.testing.assert_array_equal(run(body, square, np.empty_like(square)), expected)


def test_sum_each_rounds_every_sum_alike(square, lanes):
    """Otherwise a score's bits would depend on its place in a register tile."""
    rows = np.random.default_rng(1).standard_normal((64, 1, lanes)).astype(square.dtype)
    copies = rows.repeat(lanes, axis=1)

    def body(source, result):
        for at in range(0, copies.size, lanes * lanes * 8):
            result.put(at // lanes // 8, sum_each(rows_of(source.shifted(at), lanes)))

    sums = run(body, copies, np.empty((8, lanes), square.dtype))
    np.testing.assert_array_equal(sums, sums[:, :1].repeat(lanes, axis=1))
    np.testing.assert_allclose(sums[:, 0], rows[::8, 0].sum(axis=1), atol=1e-5)


def test_fold(square, lanes):
    def body(source, result):
        for row, vector in enumerate(rows_of(source, lanes)):
            result.put(row, fold(vector))
            result.put(lanes + row, fold(vector, maximum))

    result = run(body, square, np.empty((2, lanes), square.dtype))
    np.testing.assert_array_equal(result, [square.sum(axis=1), square.max(axis=1)])


def test_any_lane(lanes):
    def body(source, result):
        for row, vector in enumerate(rows_of(source, lanes, lanes + 1)):
            result.put(row, any_lane(vector > 0).to(I64))

    result = run(body, np.eye(lanes + 1, lanes, dtype="float32"), np.empty(lanes + 1, "int64"))
    assert result.tolist() == [1] * lanes + [0]


@pytest.mark.parametrize("kept", [1, 3, 8])
def test_resized_cuts_and_pads_with_zeros(kept):
    values = np.arange(1, 9, dtype="float32")
    result = apply(lambda vector: resized(resized(vector, kept), 8), values)
    np.testing.assert_array_equal(result, values * (values <= kept))
