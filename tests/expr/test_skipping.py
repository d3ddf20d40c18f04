"""Interval analysis never misjudges a key: random masks against brute force."""

import operator
import random

import numpy as np
import pytest
from support import index_grids

import anyattn
from anyattn import table

KEYS, HEADS = 700, 4

INTEGER_RULES = [
    operator.add,
    operator.sub,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    operator.and_,
    operator.or_,
    operator.xor,
    np.minimum,
    np.maximum,
    lambda x, y: abs(x) - y,
    lambda x, y: -x + ~y,
    lambda x, y: x**2 - y**3,
    lambda x, y: (x >> (y & 7)) << 1,
    lambda x, y: np.where(x > y, x, -y),
    lambda x, y: np.sign(x) * y,
    lambda x, y: (x < y) * 50 + y.astype(bool),
]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
LOGIC = [operator.and_, operator.or_, operator.xor, lambda x, y: ~x & y, lambda x, y: x == y]


def random_mask_mod(structure, values):
    """One expression for each head. `structure` seeds its form, and `values` what it captures."""
    rng = np.random.default_rng(values)
    sizes = [[9, 130], [9, 130, 700], [130, 2**31], [130, 2**45, 2**62]][values % 4]
    numbers = [int(rng.integers(-size // 2, size)) or 1 for size in rng.choice(sizes, 200)]
    steps = rng.integers(-200, 700, 7).repeat(KEYS // 7)
    steps[rng.integers(KEYS)] = rng.integers(-200, 700)

    def mask_mod(b, h, i, j):
        choose, captured = random.Random(structure).choice, iter(numbers)

        def integer(depth):
            if depth == 0:
                return choose([i, j, j, j - i, j + b, table(steps)[j], table(steps)[-1 - i]])
            left = integer(depth - 1)
            right = integer(depth - 1) if choose([True, False]) else b * 0 + next(captured)
            return choose(INTEGER_RULES)(left, right)

        def comparison():
            return choose(COMPARISONS)(integer(choose([1, 2])), choose([i, j, 0]) + next(captured))

        keep = False
        for head in range(HEADS):
            keep = np.where(h == head, choose(LOGIC)(comparison(), comparison()), keep)
        return keep

    return mask_mod


def assert_sees_exactly_what_is_kept(mask_mod, queries, batch=2, heads=HEADS):
    """With equal scores, the log-sum-exp counts a row's keys and the result averages them."""
    shape = (batch, heads, queries, KEYS)
    with np.errstate(all="ignore"):
        keep = np.broadcast_to(mask_mod(*index_grids(shape)), shape)
    q, k = (np.zeros((batch, heads, length, 8), np.float32) for length in (queries, KEYS))
    v = k + np.arange(KEYS, dtype=np.float32)[:, None]
    out, lse = anyattn.attention(q, k, v, mask_mod=mask_mod, return_lse=True)
    counts = keep.sum(axis=3)
    np.testing.assert_array_equal(np.rint(np.exp(lse)), counts)
    np.testing.assert_allclose(out[..., 0] * counts, keep @ np.arange(KEYS), rtol=1e-6)


# Decode and prefill share the analysis, so they take turns.
@pytest.mark.parametrize(("structure", "queries"), list(enumerate([4, 100] * 5)))
def test_random_expressions(structure, queries):
    for values in range(24):
        assert_sees_exactly_what_is_kept(random_mask_mod(structure, values), queries)


@pytest.mark.parametrize("odd_one", [True, False], ids=["one visible", "one hidden"])
def test_one_key_unlike_the_rest_of_its_block(queries, odd_one):
    by_key = table(np.eye(KEYS, dtype=np.int8))
    assert_sees_exactly_what_is_kept(
        lambda b, h, i, j: ((by_key[b, j] > 0) & (i == b % queries)) == odd_one, queries, KEYS, 1
    )


def test_a_floating_condition(queries):
    assert_sees_exactly_what_is_kept(
        lambda b, h, i, j: (np.sqrt(j - 100.5) > i + 5) | ((j / 64).astype(int) == h), queries
    )


def test_products_that_wrap_inside_a_block(queries):
    for factor in (2**58, 2**57 + 1, -(2**61), 2**25 + 1):
        assert_sees_exactly_what_is_kept(
            lambda b, h, i, j, factor=factor: (j + i) * factor < 0, queries
        )
