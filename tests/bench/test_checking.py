import math

import numpy as np
import pytest

from anyattn.bench import checking, workload
from anyattn.cases import Case
from anyattn.dtypes import INT8

SIZES = ("g", "n", 2, 4, 2, 70, 90, 8, 4)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "strided": True},
        {"window": (5, 2)},
        {"shortest_padded": 3},
        {"dtype": INT8},
    ],
    ids=str,
)
def test_a_sampled_check_agrees_with_the_whole_and_catches_faults(options, monkeypatch):
    monkeypatch.setattr(checking, "MOST_SCORES", 0)
    given = workload.make_workload(Case(*SIZES, **options))
    check, exact = checking.Check(given), given.exact()
    assert check.is_sampled and check.error(exact) < 1e-14
    for place in ((0, 0, 0), (-1, -1, -1)):
        wrong = exact.copy()
        wrong[place] += 0.01
        assert check.error(wrong) > check.bound
    assert check.error(exact[:, ::-1]) > check.bound
    exact[1, 1, 35, 0] = np.nan
    assert check.error(exact) == check.error(exact[:1]) == math.inf


def test_dropout_is_checked_whole(monkeypatch):
    monkeypatch.setattr(checking, "MOST_SCORES", 0)
    assert not checking.Check(workload.make_workload(Case(*SIZES, dropout_p=0.1))).is_sampled


def test_strided_peaked_and_repeating_data(monkeypatch):
    monkeypatch.setattr(workload, "_PERIOD", 1009)
    given = workload.make_workload(Case(*SIZES, strided=True, score_deviation=8))
    memory = given.k.swapaxes(1, 2)
    assert given.k.shape == (2, 2, 90, 8) and memory.flags.c_contiguous
    assert (memory.ravel()[1009:] == memory.ravel()[:-1009]).all()
    assert (given.q.std(), given.k.std()) == pytest.approx((8, 1), rel=0.1)
