"""Values, control flow and memory."""

import numpy as np
import pytest
from jit.harness import apply, run

from anyattn._jit.flow import Variable, in_runs, loop, subroutine
from anyattn._jit.ir import I64, as_value, maximum, minimum
from anyattn._jit.memory import Atomic, Buffer


@pytest.mark.parametrize("function", [maximum, minimum])
def test_extremes_give_the_second_operand_beside_nan(function):
    nan = np.array([np.nan], "float32")
    assert apply(lambda x: function(x, 2), nan) == 2
    assert np.isnan(apply(lambda x: function(2, x), nan))


def test_arithmetic_is_not_simplified_past_infinity():
    result = apply(lambda x: (x - x) + x * 0, np.array([1, np.inf, np.nan], "float32"))
    np.testing.assert_array_equal(result, [0, np.nan, np.nan])


@pytest.mark.parametrize("known", [True, False], ids=["known", "run-time"])
@pytest.mark.parametrize("stop", [2, 5, 6, 13])
def test_in_runs_covers_each_index_once(known, stop):
    def body(source, visits):
        def visit(first, count):
            visits.put(first, visits.get(first, count) + 1)

        in_runs(2, stop if known else source.get(0), 4, visit)

    visits = run(body, np.array([stop], "int64"), np.zeros(20, "int64"))
    assert visits.tolist() == [2 <= index < stop for index in range(20)]


def test_loops_variables_and_subroutines():
    def add_range(address, start, stop):
        total = Variable(0)
        with loop(start, stop, 3) as index:
            total.set(total.value + index)
        Buffer(address, I64).put(0, total.value)

    def body(source, result):
        subroutine("add_range", add_range, result.at(0), -4, source.get(0))
        subroutine("add_range", add_range, result.at(1), 99, source.get(0))

    result = run(body, np.array([20], "int64"), np.ones(2, "int64"))
    assert result.tolist() == [sum(range(-4, 20, 3)), 0]


def test_atomics():
    def body(source, result):
        counter = Atomic(source.address)
        steps = [counter.add(2), counter.replace(5, 0), counter.replace(7, 9), counter.exchange(4)]
        for index, value in enumerate([*steps, counter.get()]):
            result.put(index, value.to(I64))

    assert run(body, np.array([5], "int64"), np.zeros(5, "int64")).tolist() == [5, 0, 1, 9, 4]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + as_value(1, I64), "operands differ in type"),
        (lambda x: x >> 1, "no such operation"),
        (lambda x: x if x > 0 else -x, "branch on it with when"),
        (lambda x: Variable(0).set(x), "a variable of i64 cannot hold"),
        (lambda x: x.to(I64), "a buffer of float cannot hold"),
    ],
)
def test_mistakes_are_caught_before_llvm_sees_them(mistake, message):
    with pytest.raises(TypeError, match=message):
        apply(mistake, np.zeros(8, "float32"))
