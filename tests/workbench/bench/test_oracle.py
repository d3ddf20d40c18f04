import math

import numpy as np
import pytest
from optional import require

from anyattn._core.dtypes import BFLOAT16, FLOAT32, INT8
from anyattn._problem.cases import Case
from anyattn.workbench._bench import oracle, variants
from anyattn.workbench._bench.oracle import error_bound, relative_error

SIZES = ("g", "n", 2, 4, 2, 70, 90, 8, 4)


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


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "strided": True},
        {"window": (5, 2)},
        {"shortest_padded": 3},
        {"dtype": INT8},
        *({"variant": it, "causal": True} for it in ("softcap-alibi", "documents", "int8")),
    ],
    ids=str,
)
def test_a_sampled_check_agrees_with_the_whole_and_catches_faults(options, monkeypatch):
    monkeypatch.setattr(oracle, "MOST_SCORES", 0)
    given = variants.make_workload(Case(*SIZES, **options))
    check, exact = oracle.Check(given), oracle.exact_result(given)
    assert check.is_sampled and check.error(exact) < 1e-14
    for place in ((0, 0, 0), (-1, -1, -1)):
        wrong = exact.copy()
        wrong[place] += 0.01
        assert check.error(wrong) > check.bound
    assert check.error(exact[:, ::-1]) > check.bound
    exact[1, 1, 35, 0] = np.nan
    assert check.error(exact) == check.error(exact[:1]) == math.inf


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_a_sampled_check_catches_any_wrong_head_and_any_unwritten_row(dtype, monkeypatch):
    monkeypatch.setattr(oracle, "MOST_SCORES", 0)
    given = variants.make_workload(Case("g", "n", 3, 4, 2, 200, 12, 8, 4, dtype))
    check, right = oracle.Check(given), oracle.exact_result(given).astype(dtype.numpy)
    for head in np.ndindex(3, 4):
        negated, unwritten = right.copy(), right.copy()
        negated[head] *= -1
        unwritten[head][100] = 0
        assert min(check.error(negated), check.error(unwritten)) > check.bound >= check.error(right)


def test_rows_that_see_no_key_are_rightly_zeros(monkeypatch):
    monkeypatch.setattr(oracle, "MOST_SCORES", 0)
    given = variants.make_workload(Case("g", "n", 1, 2, 2, 90, 40, 8, 4, causal=True))
    assert oracle.Check(given).error(oracle.exact_result(given)) < 1e-14


def test_dropout_is_checked_whole(monkeypatch):
    monkeypatch.setattr(oracle, "MOST_SCORES", 0)
    assert not oracle.Check(variants.make_workload(Case(*SIZES, dropout_p=0.1))).is_sampled


def test_strided_peaked_and_repeating_data(monkeypatch):
    monkeypatch.setattr(variants, "_PERIOD", 1009)
    given = variants.make_workload(Case(*SIZES, strided=True, score_deviation=8))
    memory = given.k.swapaxes(1, 2)
    assert given.k.shape == (2, 2, 90, 8) and memory.flags.c_contiguous
    assert (memory.ravel()[1009:] == memory.ravel()[:-1009]).all()
    assert (given.q.std(), given.k.std()) == pytest.approx((8, 1), rel=0.1)


def test_a_long_training_step_is_checked_on_its_last_group_of_heads(monkeypatch):
    require("torch")
    monkeypatch.setattr(oracle, "MOST_TRAINING_SCORES", 0)
    given = variants.make_workload(Case(*SIZES, causal=True, training=True))
    check, exact = oracle.Check(given), oracle.exact_result(given)
    assert check.is_sampled and check.error(exact) < 1e-13
    for end in np.cumsum([it.size for it in (given.grad_out, given.q, given.k, given.v)]):
        wrong = exact.copy()
        wrong[end - 1] += 0.01
        assert check.error(wrong) > check.bound
