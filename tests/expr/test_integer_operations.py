"""Integers behave as int64, with Python's division, in every kernel."""

import operator

import numpy as np
import pytest

import anyattn

SMALL = [0, 1, -1, 2, -2, 3, -3, 7, -7, 12, 63, 64, -64, 65, 1000, -999]
LARGE = [2**24 + 1, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**32, 2**32 + 5, -(2**40) + 1]
LARGEST = [2**53 + 1, -(2**53) - 1, 2**62 + 3, 2**63 - 1, -(2**63), 3 * 2**50, 3 * 2**50 - 1, 5]
VALUES = np.array(SMALL + LARGE + LARGEST)

GROUPS = {
    "arithmetic": {
        "+": operator.add,
        "-": operator.sub,
        "*": operator.mul,
        "negative": lambda x, y: -x + (+y),
        "abs": lambda x, y: abs(x),
        "minimum": np.minimum,
        "maximum": np.maximum,
        "clip": lambda x, y: np.clip(x, -5, y),
        "sign": lambda x, y: np.sign(x),
        "square": lambda x, y: np.square(x),
        "cube": lambda x, y: x**3,
    },
    "division": {
        "//": operator.floordiv,
        "%": operator.mod,
        "// 7": lambda x, y: x // 7,
        "% 7": lambda x, y: x % 7,
        "// -8": lambda x, y: x // -8,
        "% -8": lambda x, y: x % -8,
        "100 //": lambda x, y: 100 // x,
        "-100 %": lambda x, y: -100 % x,
    },
    "bits": {
        "&": operator.and_,
        "|": operator.or_,
        "^": operator.xor,
        "~": lambda x, y: ~x,
        "<<": lambda x, y: x << (y & 63),
        ">>": lambda x, y: x >> (y & 63),
        "<< far": lambda x, y: x << (y & 127),
        ">> far": lambda x, y: x >> (y & 127),
    },
    "logic": {
        "<": operator.lt,
        "<=": operator.le,
        ">": operator.gt,
        ">=": operator.ge,
        "==": operator.eq,
        "!=": operator.ne,
        "not": lambda x, y: ~(x < y),
        "xor": lambda x, y: (x < 3) ^ (y < 3),
        "booleans compared": lambda x, y: (x < 3) == (y < 3),
        "boolean as a number": lambda x, y: (x < 3) * y - 1,
        "logical_and": np.logical_and,
        "logical_or": np.logical_or,
        "logical_xor": np.logical_xor,
        "logical_not": lambda x, y: np.logical_not(x),
        "where": lambda x, y: np.where(x > 2, x, y),
    },
}


def visible(mask_mod, batch, heads, queries, keys, backend):
    """What `mask_mod` gave for each `(b, h, i, j)`: v is the identity, so out holds the weights."""
    q = np.zeros((batch, heads, queries, 8), np.float32)
    k = np.zeros((batch, heads, keys, 8), np.float32)
    v = np.broadcast_to(np.eye(keys, dtype=np.float32), (batch, heads, keys, keys))
    return anyattn.attention(q, k, v, mask_mod=mask_mod, backend=backend) > 0


def assert_exact(operations, operands, batch, queries, backend):
    """Head h runs operation h, so that one kernel serves a whole group."""
    shape = (batch, len(operations), queries, len(VALUES))
    with np.errstate(all="ignore"):
        x, y = operands(np.asarray, *np.indices((batch, *shape[2:])))
        exact = np.stack([f(x, y).astype(np.int64) for f in operations.values()], axis=1)
    # Every fifth answer is wrong on purpose: a kernel that hid nothing would pass otherwise.
    right = np.arange(exact.size).reshape(shape) % 5 != 0
    answers = anyattn.table(exact + ~right)

    def mask_mod(b, h, i, j):
        x, y = operands(anyattn.table, b, i, j)
        result = 0
        for head, f in enumerate(operations.values()):
            result = np.where(h == head, f(x, y), result)
        return result == answers[b, h, i, j]

    wrong = visible(mask_mod, *shape, backend) != right
    names = list(operations)
    assert not [(names[h], x[b, i, j], y[b, i, j]) for b, h, i, j in np.argwhere(wrong)[:9]]


@pytest.mark.parametrize("group", GROUPS)
def test_operands_from_tables(backend, queries, group):
    def operands(table, b, i, j):
        return table(VALUES)[j], table(VALUES)[(i + b) % len(VALUES)]

    assert_exact(GROUPS[group], operands, len(VALUES), queries, backend)


@pytest.mark.parametrize("group", GROUPS)
def test_operands_from_indices_and_captured_numbers(backend, queries, group):
    for step, start in [(1, -16), (-3, 5), (1, 2**31 - 16), (2**28 + 1, -(2**32)), (2**56, 7)]:

        def operands(table, b, i, j, step=step, start=start):
            return i * step + j + start, (j - 9) * step + b

        assert_exact(GROUPS[group], operands, 3, queries, backend)


def test_a_divisor_that_is_the_same_for_a_whole_head(backend, queries):
    def operands(table, b, i, j):
        return table(VALUES)[j] - i, table(VALUES)[b]

    operations = {"//": operator.floordiv, "%": operator.mod}
    assert_exact(operations, operands, len(VALUES), queries, backend)


@pytest.mark.parametrize("operation", [operator.floordiv, operator.mod])
def test_a_traced_divisor_of_zero_gives_zero(backend, queries, operation):
    seen = visible(lambda b, h, i, j: operation(j + 1, b) == 0, 1, 1, queries, 32, backend)
    assert seen.all()


@pytest.mark.parametrize("shift", [operator.lshift, operator.rshift])
def test_a_negative_count_shifts_every_bit_out(backend, queries, shift):
    def mask_mod(b, h, i, j):
        return (shift(0b1011, i - j) & 0b101) != 0

    seen = visible(mask_mod, 1, 1, queries, 32, backend)
    assert np.array_equal(seen, mask_mod(*np.indices(seen.shape)))
