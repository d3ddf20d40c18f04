"""A trace that is put together from remembered operations equals one that remembers nothing."""

import copy
import functools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from optional import require
from random_functions import DTYPES, NUMBERS, STEPS, framework

import anyattn
from anyattn._call.parsing import traced
from anyattn._expr import recorder, trace
from anyattn._expr.nodes import Expression

Q = np.zeros((1, 8), np.float32)
VALUES = [
    0, 1, 2, 3, -1, -7, 127, 128, 255, 256, -129, 2**24 + 1, 2**31, 2**63 - 1, 2**63, -(2**63),
    2**64, 0.0, -0.0, 0.1, 1.0, 2.5, -2.5, 7e4, 2.0**24, 2.0**53, 1e30, np.inf, -np.inf, np.nan,
    True, False, np.int8(3), np.int8(-3), np.uint64(2**63), np.uint64(5), np.float32(0.1),
    np.float32(-4), np.float64(0.1), np.array(2), np.array(0), np.array([2.5]), np.array([4.5]),
]  # fmt: skip
MORE_STEPS = [
    "(X ** Y)", "(Y ** X)", "(X // Y)", "(X % Y)", "(X >= Y)", "(X != Y)", "(X << Y)", "(X + Y)",
    "m.where(X > Y, Y, 2)", "m.clip(X, Y, 90)", "X.clamp(max=Y)", "m.full_like(X, Y)",
    "(X - Y if c[0] > 0 else X * 2)", "grid[Y, X]", "t[d][X]", "grid[X, Y]", "m.tanh(X)",
]  # fmt: skip


def outcome(function, q):
    """`repr` tells 1 from 1.0 and True, and 0.0 from -0.0."""
    try:
        found = traced("score_mod", function, q)
    except (anyattn.InputError, anyattn.UnsupportedError, ValueError, OverflowError) as error:
        return type(error), str(error)
    return found.expression, repr(found.numbers), [table[:2] for table in found.tables]


def unremembered(function, q):
    """Every operation runs on the plain numbers, as if an outer one were being learnt."""

    def plainly(score, *indices):
        score._recorder.lesson = type("Ignored", (), {"numbers": []})
        return function(score, *indices)

    return outcome(plainly, q)


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_random_functions_with_changing_values_tables_and_branches(name):
    library, rng, traces = framework(name), random.Random(0), 0
    tables = {dtype: anyattn.table(values) for dtype, values in library.tables.items()}
    grid = anyattn.table(library.grids[0])
    scope = {"m": library.module, "cast": library.cast, "t": tables, "grid": grid}

    def operand(depth):
        if not depth:
            return rng.choice(["t[d][i]", "t[e][j]", "(i - j)", "j", "s"])
        other = rng.choice([operand(0), rng.choice(NUMBERS), "c[0]", "c[0]", "c[1]"])
        step = rng.choice(rng.choice([STEPS, MORE_STEPS])).replace("D", "e")
        return step.replace("X", operand(depth - 1)).replace("Y", other)

    for _ in range(250):
        source = operand(rng.randint(1, 2))
        function, dtypes = eval(f"lambda s, b, h, i, j: {source}", scope), DTYPES[name]
        dtypes = rng.sample(dtypes, 2)
        for _ in range(16):
            scope.update(c=rng.choices(VALUES, k=2), d=rng.choice(dtypes), e=rng.choice(dtypes))
            remembered = outcome(function, library.q)
            assert remembered == unremembered(function, library.q), (source, scope["c"])
            traces += isinstance(remembered[0], Expression)
    assert traces > 2000


def test_new_numbers_and_tables_record_nothing(monkeypatch):
    def run(gain, period, values):
        table = anyattn.table(values)
        function = lambda s, b, h, i, j: np.tanh(gain * s) + table[(i - j) % period]  # noqa: E731
        return traced("score_mod", function, Q)

    recorder.forget()
    first, values = run(0.5, 3, np.ones(3)), np.ones(9)
    monkeypatch.delattr(recorder.Recorder, "add")
    second = run(2.5, 9, values)
    assert second.expression is first.expression
    assert second.numbers == (2.5, 9)
    assert second.tables[0].owner is values


def test_threads_share_a_tree_that_is_dropped_when_it_is_full(monkeypatch):
    narrow = anyattn.table(np.ones(4, np.int8))
    functions = [
        lambda s, b, h, i, j, n=n: s * (n + 0.5) + (narrow[j] > n) + (i if n % 3 else j)
        for n in range(300)
    ]
    expected = [unremembered(function, Q) for function in functions]
    monkeypatch.setattr(recorder, "MAX_REMEMBERED", 100)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda function: outcome(function, Q), functions)) == expected

    def entries(state):
        later = (it for it in state.known.values() if isinstance(it, recorder.State))
        return len(state.known) + sum(map(entries, later))

    assert entries(recorder._Tree.root) < 150


def test_a_value_from_another_call_is_refused_though_its_operation_is_known():
    earlier = []

    def mask_mod(b, h, i, j):
        earlier.append(i)
        return (j <= earlier[0]) if len(earlier) % 2 else (earlier[0] >= j)

    traced("mask_mod", mask_mod, Q)
    for _ in range(2):
        with pytest.raises(anyattn.InputError, match="from another call"):
            traced("mask_mod", mask_mod, Q)


def test_equal_expressions_are_one_object():
    expression = traced("mask_mod", lambda b, h, i, j: i > j, Q).expression
    assert Expression((*expression.nodes,), expression.result, ()) is expression
    assert pickle.loads(pickle.dumps(expression)) is copy.deepcopy(expression) is expression


def test_a_change_of_the_default_dtype_is_followed():
    torch = require("torch")
    function, q = (lambda s, b, h, i, j: s + (j / 3 > 1)), torch.zeros(1, 8)
    before = outcome(function, q)
    torch.set_default_dtype(torch.float64)
    try:
        assert before != outcome(function, q) == unremembered(function, q)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_score_is_as_wide_as_a_q_that_only_has_dlpack():
    class Bare:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    for dtype, kind in ((np.float64, "double"), (np.float32, "float")):
        function = traced("score_mod", lambda s, b, h, i, j: s, Bare(Q.astype(dtype)))
        assert function.expression.nodes[0].kind == kind


def test_only_a_keyword_only_q_pos_gets_the_position():
    def asks(b, h, i, j, *, other=0, q_pos): ...

    def has_a_local(b, h, i, j, *, other=0):
        q_pos = i
        return q_pos

    wrapper = functools.wraps(asks)(lambda *indices, **keywords: None)
    assert all(map(trace.takes_position, [asks, wrapper, functools.partial(asks, other=1)]))
    assert not any(map(trace.takes_position, [has_a_local, lambda q_pos: 0, lambda **q_pos: 0]))
