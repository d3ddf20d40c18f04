"""Values keep their framework's types, and floats that decide something are exact."""

import math

import numpy as np
import pytest
from optional import require
from support import assert_accurate, exact_attention, normal, random_qkv

import anyattn
from anyattn import table
from anyattn._call.parsing import traced
from anyattn._expr.intervals import Arithmetic, Interval, intervals


def visible(mask_mod, heads, queries, keys, backend, convert=np.asarray):
    q, k = (np.zeros((heads, length, 8), np.float32) for length in (queries, keys))
    v = np.tile(np.eye(keys, dtype=np.float32), (heads, 1, 1))
    out = anyattn.attention(*map(convert, (q, k, v)), mask_mod=mask_mod, backend=backend)
    return np.asarray(out) > 0


def kinds(score_mod, q):
    return {node.kind for node in traced("score_mod", score_mod, q).expression.nodes}


def test_a_float64_table_keeps_its_digits(backend, queries):
    seconds = 1.7e9 + 3.1 * np.arange(40)
    gap = seconds[:queries, None] - seconds
    q, k, v = random_qkv(queries, 40)
    out = anyattn.attention(
        q, k, v, backend=backend,
        score_mod=lambda s, b, h, i, j: s + table(seconds)[i] - table(seconds)[j],
        mask_mod=lambda b, h, i, j: abs(table(seconds)[j] - np.float64(1.7e9) - 3.1 * i) < 10,
    )  # fmt: skip
    assert_accurate(out, exact_attention(q, k, v, bias=gap, mask=abs(gap) < 10)[0])


def test_float64_beyond_the_range_of_float32(backend, queries):
    values, qkv = normal(30).astype(float), random_qkv(queries, 30)
    tiny = table(values * 1e-60)
    out = anyattn.attention(
        *qkv, score_mod=lambda s, b, h, i, j: s + tiny[j] * 1e60, backend=backend
    )
    assert_accurate(out, exact_attention(*qkv, bias=values)[0])


@pytest.mark.parametrize("needs_jax_numpy", [False, True])
def test_a_numpy_table_under_jax(needs_jax_numpy):
    jax = require("jax")
    seconds, ids = 1.7e9 + 3.0 * np.arange(20), np.arange(20, dtype=np.uint32)

    def mask_mod(b, h, i, j):
        if needs_jax_numpy:
            return (jax.numpy.asarray(ids)[j] * 1_000_000_007 >> 29) > i % 4
        return abs(table(seconds)[i] - table(seconds)[j]) < 10

    i, j = np.indices((20, 20))
    exact = (ids[j] * 1_000_000_007 >> 29) > i % 4 if needs_jax_numpy else abs(i - j) < 4
    assert (visible(mask_mod, 1, 20, 20, "reference", jax.numpy.asarray) == exact).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_hit_the_results_that_their_type_holds(backend, queries, dtype):
    n = np.arange(32.0)
    tens = 10.0 ** (n % 11)
    cases = [
        (np.log2, 2 ** (4 * n - 61), 4 * n - 61),
        (np.log10, tens, n % 11),
        (np.log, 2 ** (n + 1), [math.log(2 ** (at + 1)) for at in n]),
        (np.exp2, 4 * n - 61, 2 ** (4 * n - 61)),
        (np.sqrt, (41 * n) ** 2, 41 * n),
        (lambda x: x / 41, 41 * n, n),
        (lambda x: x * 0.1 + 0.3, n, n.astype(dtype) * 0.1 + 0.3),
    ]
    # Bases and exponents of the remaining heads, which share one power.
    powers = [
        (10 + 0 * n, n % 11),
        (3 + 0 * n, n % 16),
        ((7 * n) ** 2, 0.5),
        (n**2, 1.5),
        (n**4, 0.25),
    ]
    exponents = table(np.array([0 * n] * len(cases) + [y + 0 * n for _, y in powers], dtype))
    functions = [case[0] for case in cases]
    cases += [(None, x, np.round(x**y)) for x, y in powers]
    operands, results = (table(np.array([case[at] for case in cases], dtype)) for at in (1, 2))

    def mask_mod(b, h, i, j):
        x = operands[h, j]
        found = x ** exponents[h, j]
        for head, function in enumerate(functions):
            found = np.where(h == head, function(x), found)
        return (found == results[h, j]) & (j != 31)

    seen = visible(mask_mod, len(cases), queries, 32, backend)
    assert not np.argwhere((seen != (n != 31)).any(axis=1)).tolist()


def test_float64_logarithms_are_nearly_always_the_nearest(queries):
    x = np.random.default_rng(0).uniform(0, 40, 500) ** 3
    results = table(np.array([list(map(f, x)) for f in (math.log, math.log2)]))

    def mask_mod(b, h, i, j):
        return np.where(h == 0, np.log(table(x)[j]), np.log2(table(x)[j])) == results[h, j]

    assert visible(mask_mod, 2, queries, 500, "cpu").mean() > 0.98


def test_the_buckets_of_t5(backend, queries):
    torch = require("torch")

    def buckets(gap):
        sides = [(8, 128), (16, 128), (16, 256), (4, 1024)]
        found = [(torch.log(gap.float() / n) / math.log(far / n) * n).long() for n, far in sides]
        return found[0] + 100 * found[1] + 10_000 * found[2] + 1_000_000 * found[3]

    exact = buckets(torch.arange(1, 320))
    seen = visible(
        lambda b, h, i, j: (buckets(j + 1) == exact[j]) & (j != 2),
        1, queries, len(exact), backend, torch.from_numpy,
    )  # fmt: skip
    assert (seen == (np.arange(len(exact)) != 2)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_gradients_pass_through_casts(backend, dtype):
    torch = require("torch")
    seconds = 1.7e9 + torch.arange(20, dtype=torch.float64) / 3

    def score_mod(s, b, h, i, j):
        rounded = (s.clamp(-1, 1) * 0 + j / 7).bfloat16() + s.float().exp().log2() / 4
        return (rounded + (s.abs() + 1).log10() + seconds[i] - seconds[j]).to(s.dtype)

    def gradient(attend, dtype):
        q, k, v = (torch.from_numpy(x).to(dtype).requires_grad_() for x in random_qkv(20, 20))
        return torch.autograd.grad(attend(q, k, v).square().sum(), q)[0].double()

    def plain(q, k, v):
        return (
            score_mod(q @ k.mT / 8**0.5, 0, 0, torch.arange(20)[:, None], torch.arange(20)).softmax(
                -1
            )
            @ v
        )

    found = gradient(
        lambda *x: anyattn.attention(*x, score_mod=score_mod, backend=backend),
        getattr(torch, dtype),
    )
    torch.testing.assert_close(found, gradient(plain, torch.float64), rtol=1e-4, atol=1e-5)


def test_a_cast_of_the_score_rounds_it_and_keeps_its_slope():
    torch = require("torch")
    q = torch.tensor([[1.001]], requires_grad=True)
    one = torch.ones(1, 1)
    _, lse = anyattn.attention(q, one, one, score_mod=lambda s, *_: s.half() * 2, return_lse=True)
    assert lse.item() == pytest.approx(2 * q.half().item(), rel=1e-6)
    assert torch.autograd.grad(lse.sum(), q)[0].item() == pytest.approx(2)


def test_ordinary_functions_need_no_float64():
    q, slopes, biases = np.zeros((1, 8), np.float32), table([0.5, 0.25]), table(normal((2, 9)))
    for score_mod in [
        lambda s, b, h, i, j: s - slopes[h] * abs(i - j),
        lambda s, b, h, i, j: s * np.sqrt(2) + biases[h, 0] * (i - j) + biases[h, j] + 0.1 * j,
        lambda s, b, h, i, j: np.tanh(s / 30) * 30 - np.clip(np.log1p(abs(i - j)), 0, 4),
        lambda s, b, h, i, j: np.where(s > 0, s, np.exp2(-(h + 1) * 8 / 12) * s),
    ]:
        assert "double" not in kinds(score_mod, q)


def test_a_range_that_may_wrap_proves_nothing():
    def verdict(first_key):
        mask_mod = lambda b, h, i, j: j.astype(np.int8) < 0  # noqa: E731
        function = traced("mask_mod", mask_mod, np.zeros((1, 8)))
        box = dict.fromkeys(["b", "h", "q", "kv"], Interval(first_key, first_key + 63))
        return intervals(function.expression, box, Arithmetic(function.numbers))[
            function.expression.result
        ]

    assert (verdict(64), verdict(65)) == ((0, 0), (0, 1))


def test_blocks_are_not_skipped_where_a_key_wraps_into_view(backend, queries):
    seen = visible(lambda b, h, i, j: j.astype(np.uint8) < 3, 1, queries, 600, backend)
    assert (seen == (np.arange(600) % 256 < 3)).all()


def test_rounding_to_float8_is_refused():
    with pytest.raises(anyattn.UnsupportedError, match="rounds to float8_e5m2"):
        anyattn.attention(*random_qkv(4, 4), score_mod=lambda s, *_: s.astype("float8_e5m2"))
