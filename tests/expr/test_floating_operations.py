"""Floating operations against NumPy's float64, in every kernel."""

import operator

import numpy as np
import pytest

import anyattn

MAGNITUDES = [0, 1e-20, 1e-6, 0.01, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 7.25, 20, 80, 1000.5, 1e9]
VALUES = np.array([*MAGNITUDES, *np.negative(MAGNITUDES[1:]), np.nan, np.inf, -np.inf], np.float32)


def unary(*names):
    return {name: lambda x, y, name=name: getattr(np, name)(x) for name in names}


def by_method(name, exact):
    """A function that NumPy lacks."""
    return lambda x, y: exact(x) if isinstance(x, np.ndarray) else getattr(x, name)()


GROUPS = {
    "arithmetic": {
        "+": operator.add,
        "-": operator.sub,
        "*": operator.mul,
        "/": operator.truediv,
        "minimum": np.minimum,
        "maximum": np.maximum,
        "clip": lambda x, y: np.clip(x, -1.5, y),
        "<": operator.lt,
        "<=": operator.le,
        "==": operator.eq,
        "!=": operator.ne,
        "not >": lambda x, y: ~(x > y),
        "where": lambda x, y: np.where(x >= y, x, 2),
        "relu": by_method("relu", lambda x: np.maximum(x, 0)),
        **unary("negative", "abs", "sign", "square", "reciprocal", "sqrt"),
        "rsqrt": by_method("rsqrt", lambda x: 1 / np.sqrt(x)),
    },
    "rounding": {
        **unary("floor", "ceil", "round", "trunc"),
        "// 0.25": lambda x, y: x // 0.25,
        "% -2": lambda x, y: x % -2.0,
        "to integer": lambda x, y: np.where(abs(x) < 1e10, x, 0).astype(np.int64),
        "to boolean": lambda x, y: x.astype(bool),
    },
    "exponentials": {
        **unary("exp", "exp2", "expm1", "tanh"),
        "sigmoid": by_method("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        "softplus": by_method("softplus", lambda x: np.logaddexp(x, 0)),
    },
    "logarithms": unary("log", "log2", "log10", "log1p"),
    "waves": {
        "sin": lambda x, y: np.sin(np.clip(x, -2000, 2000)),
        "cos": lambda x, y: np.cos(np.clip(x, -2000, 2000)),
    },
    "powers": {
        "**": lambda x, y: np.clip(x, -3, 3) ** np.clip(y, -3, 3),
        "** 2": lambda x, y: x**2,
        "** -1": lambda x, y: x**-1,
        "2 **": lambda x, y: 2 ** np.clip(x, -8, 8),
    },
}


def scores(score_mod, batch, heads, queries, dtype, backend):
    """What `score_mod` gave on the diagonal: with one visible key, that is the log-sum-exp."""
    x = np.zeros((batch, heads, queries, 8), dtype)
    options = {"window": (0, 0), "return_lse": True, "backend": backend}
    return anyattn.attention(x, x, x, score_mod=score_mod, **options)[1]


def assert_close(operations, x, y, queries, dtype, backend):
    """Head h runs operation h, so that one kernel serves a whole group."""
    x, y = (np.resize(z, (-(-z.size // queries), queries)).astype(dtype) for z in (x, y))

    def score_mod(score, b, h, i, j):
        operands = score + anyattn.table(x)[b, j], anyattn.table(y)[b, i]
        for head, f in enumerate(operations.values()):
            score = np.where(h == head, f(*operands), score)
        return score

    results = scores(score_mod, len(x), len(operations), queries, dtype, backend)
    limits = np.finfo(dtype)
    for (name, f), result in zip(operations.items(), results.swapaxes(0, 1), strict=True):
        with np.errstate(all="ignore"):
            exact = f(x.astype(np.float64), y.astype(np.float64)).astype(dtype)
        overflows = exact == np.inf
        assert not (result[overflows] < np.inf).any(), name
        # The rounding of an exponent costs more the larger it is.
        ulps = 128 if name in ("exp", "expm1", "sigmoid", "softplus", "**") else 16
        floor = 4 * limits.eps if name in ("sin", "cos") else 4 * limits.tiny
        np.testing.assert_allclose(
            result[~overflows], exact[~overflows], rtol=ulps * limits.eps, atol=floor, err_msg=name
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(("backend", "queries"), [("cpu", 4), ("cpu", 29), ("reference", 200)])
def test_special_and_random_operands(backend, queries, group, dtype):
    assert_close(GROUPS[group], *np.meshgrid(VALUES, VALUES), queries, dtype, backend)
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 2000)) * 10 ** rng.uniform(-3, 1.3, (2, 2000))
    assert_close(GROUPS[group], x, y, queries, dtype, backend)


def test_powers_of_zeros_ones_and_infinities(queries):
    values = np.array([0, 1, -1, 0.5, 3, -3, np.inf, -np.inf, np.nan])
    operations = {"**": lambda x, y: (-x) ** y}
    assert_close(operations, *np.meshgrid(values, values), queries, "float32", "cpu")


def test_integers_become_floats_where_python_would_make_them_so(backend, queries):
    def score_mod(score, b, h, i, j):
        return (i - 2) / 4 + np.sqrt(j) + (j > 1) * 0.5 + (b * 2**40) * 2.0**-40 + 2.0**-h

    b, h, i = np.indices((2, 3, queries))
    result = scores(score_mod, 2, 3, queries, "float32", backend)
    np.testing.assert_allclose(result, score_mod(0, b, h, i, i), rtol=1e-6)


def test_a_captured_number_keeps_float64_precision(backend, queries):
    result = scores(lambda s, b, h, i, j: s + 0.1 + 1e-12 * j, 1, 1, queries, "float64", backend)
    np.testing.assert_allclose(result[0, 0], 0.1 + 1e-12 * np.arange(queries), rtol=1e-15)
