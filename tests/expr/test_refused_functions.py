"""What cannot be traced gets an error that says what to write instead."""

import math

import numpy as np
import pytest
from optional import require
from support import random_qkv

import anyattn
from anyattn import table

QKV = random_qkv(4, 9)
ROW, GRID = np.arange(9.0), np.ones((9, 9))

REFUSED = {
    "if": (lambda s, i, j: s if i > j else 0, "where"),
    "and": (lambda s, i, j: s + (i > j and j > 0), "&"),
    "or": (lambda s, i, j: s + (i > j or j > 0), r"\|"),
    "not": (lambda s, i, j: s + (not i > j), "~"),
    "chained comparison": (lambda s, i, j: s + (0 < j < i), "&"),
    "min": (lambda s, i, j: min(s, 1), "minimum"),
    "max": (lambda s, i, j: max(i, j), "maximum"),
    "math": (lambda s, i, j: math.exp(s), "NumPy's or PyTorch's"),
    "float": (lambda s, i, j: float(i), "score_mod"),
    "int": (lambda s, i, j: int(s), "score_mod"),
    "unknown ufunc": (lambda s, i, j: np.arcsinh(s), "arcsinh"),
    "unknown function": (lambda s, i, j: np.cumsum(s), "cumsum"),
    "unknown method": (lambda s, i, j: s.erfinv(), "erfinv"),
    "reduction": (lambda s, i, j: np.add.reduce(s), "add"),
    "bare array": (lambda s, i, j: s + ROW[j], r"anyattn\.table"),
    "bare array, two indices": (lambda s, i, j: s + GRID[i, j], r"anyattn\.table"),
    "list": (lambda s, i, j: s + [1, 2][j], r"anyattn\.table"),
    "whole array": (lambda s, i, j: s + ROW, r"anyattn\.table"),
    "whole table": (lambda s, i, j: s + table(ROW), "ind"),
    "too few indices": (lambda s, i, j: s + table(GRID)[i], "ind"),
    "too many indices": (lambda s, i, j: s + table(ROW)[i, j], "ind"),
    "floating index": (lambda s, i, j: s + table(ROW)[j / 2], "integer"),
    "boolean index": (lambda s, i, j: s + table(ROW)[j > 2], "integer"),
    "slice": (lambda s, i, j: s + table(GRID)[i, :], "integer"),
    "constant index out of range": (lambda s, i, j: s + table(ROW)[9], "9"),
    "complex table": (lambda s, i, j: s + table(ROW + 1j)[j], "complex"),
    "bits of a float": (lambda s, i, j: s & 1, "float"),
    "number past 64 bits": (lambda s, i, j: s + (j < 2**70), "64"),
    "new array": (lambda s, i, j: s + s.new_ones((2,)), "shape"),
    "no result": (lambda s, i, j: None, "None"),
    "two results": (lambda s, i, j: (s, s), "score_mod"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_score_mod(case):
    function, advice = REFUSED[case]
    with pytest.raises(anyattn.InputError, match=advice):
        anyattn.explain(*QKV, score_mod=lambda s, b, h, i, j: function(s, i, j))


def test_an_unknown_torch_function():
    torch = require("torch")
    with pytest.raises(anyattn.InputError, match="erfinv"):
        anyattn.explain(*QKV, score_mod=lambda s, b, h, i, j: torch.erfinv(s))


@pytest.mark.parametrize(
    "mask_mod",
    [lambda b, h, i, j: i - j, lambda b, h, i, j: table(ROW)[j], lambda b, h, i, j: 1],
    ids=["integer", "floating", "constant"],
)
def test_a_mask_mod_must_return_a_boolean(mask_mod):
    with pytest.raises(anyattn.InputError, match=r"mask_mod.*bool"):
        anyattn.explain(*QKV, mask_mod=mask_mod)


@pytest.mark.parametrize("name", ["score_mod", "mask_mod"])
@pytest.mark.parametrize("value", [True, GRID, lambda i, j: i >= j], ids=["flag", "array", "arity"])
def test_something_that_cannot_be_called_with_the_indices(name, value):
    with pytest.raises(anyattn.InputError, match=name):
        anyattn.explain(*QKV, **{name: value})


def chain(steps):
    def score_mod(score, b, h, i, j):
        for _ in range(steps):
            score = np.tanh(score)
        return score

    return score_mod


@pytest.mark.parametrize("steps", [513, 5000])
def test_too_many_operations(steps):
    with pytest.raises(anyattn.InputError, match="512"):
        anyattn.explain(*QKV, score_mod=chain(steps))


def test_a_deep_expression_within_the_limit(backend):
    def score_mod(score, b, h, i, j):
        for _ in range(240):
            score = (score + score) / 2  # As a tree this would have 2**240 nodes.
        return score

    out = anyattn.attention(*QKV, score_mod=score_mod, backend=backend)
    np.testing.assert_allclose(out, anyattn.attention(*QKV), atol=1e-6)


def test_the_functions_own_error_passes_through():
    with pytest.raises(KeyError, match="slope"):
        anyattn.explain(*QKV, score_mod=lambda s, b, h, i, j: s * {}["slope"])
