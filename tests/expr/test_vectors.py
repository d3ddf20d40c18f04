"""Rows of a table as vectors, and the functions that are made of polynomials."""

import math

import numpy as np
import pytest
from optional import require
from support import assert_accurate, exact_attention, normal, random_qkv

import anyattn
from anyattn import table

torch = require("torch")

POINTS, WEIGHTS = torch.from_numpy(normal((40, 3))), torch.from_numpy(normal((3, 2)))
CHOSEN = torch.arange(120, dtype=torch.int16).view(40, 3) * 7 % 10


def reduced(i, j):
    apart = POINTS[i] - POINTS[j]
    sums = apart.square().sum() + apart.mean(-1) + apart.prod(dim=0) + (apart > 0).sum()
    extremes = apart.max() - apart.amin(-1, keepdim=True) + (apart > -1).all()
    return (sums / 4 + extremes + apart.norm() - torch.linalg.vector_norm(apart, 1)).squeeze()


def indexed(i, j):
    x, y, _ = POINTS[i] * 2
    products = torch.dot(POINTS[i], WEIGHTS[:, j % 2]) + POINTS[j, 1:] @ WEIGHTS[0]
    picked = (POINTS[i, ...] + 1)[j % 3 - 1] + POINTS[CHOSEN[i].long(), 0].sum()
    return torch.atan2(x, y) + products + picked + torch.stack([x, y * j]).tanh().flatten()[-1]


def broadcast(i, j):
    waves = torch.cos(WEIGHTS[:, 0] * (i - j)).sum() + (2 - POINTS[j]).clamp(max=i / 9).sum()
    is_chosen = (CHOSEN[i] == (j // 4).unsqueeze(-1)).any(dim=-1)
    return torch.where(is_chosen, waves, torch.cat([POINTS[j], i[None]]).sum() / 9)


def together(score, b, h, i, j):
    return score + (reduced(i, j) + indexed(i, j) + broadcast(i, j)) / 4


@pytest.fixture(scope="module")
def bias():
    """What PyTorch itself makes of the function."""
    pairs = torch.cartesian_prod(torch.arange(29), torch.arange(20))
    return torch.stack([together(0, 0, 0, *pair) for pair in pairs]).view(29, 20).numpy()


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton", "webgpu"])
def test_vectors_mean_what_they_do_in_pytorch(backend, bias):
    q, k, v = random_qkv(29, 20)
    out = anyattn.attention(*map(torch.from_numpy, (q, k, v)), score_mod=together, backend=backend)
    np.testing.assert_allclose(out, exact_attention(q, k, v, bias=bias)[0], atol=2e-5)


def test_numpy_spellings_in_a_mask(queries):
    points, qkv = normal((40, 2)), random_qkv(queries, 40)

    def is_near(b, h, i, j):
        apart = table(points)[i] - table(points)[j]
        return (np.linalg.norm(apart) < 1.5) | np.all(np.abs(apart) > np.array([1, 0.5]), axis=0)

    apart = points[:queries, None] - points
    mask = (np.linalg.norm(apart, axis=2) < 1.5) | (abs(apart) > [1, 0.5]).all(2)
    assert_accurate(anyattn.attention(*qkv, mask_mod=is_near), exact_attention(*qkv, mask=mask)[0])


WHOLE = normal((9, 4), "float64").clip(-2, 2) * 60 // 1
BYTES, FLAGS, HALVES = WHOLE.astype(np.int8), WHOLE > -20, (WHOLE * 8).astype(np.float16)
HUGE = BYTES.view("B").astype(np.uint64) << 56


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("rows", "function", "exact"),
    [
        (FLAGS, lambda x, y: x @ y, (FLAGS * 1.0 @ FLAGS.T) > 0),
        (BYTES, lambda x, y: x @ y, (WHOLE @ WHOLE.T + 128) % 256 - 128),
        (BYTES.view("B"), lambda x, y: (y.sum() - 600) >> 63, BYTES.view("B").sum(1) < 600),
        (
            HUGE,
            lambda x, y: np.linalg.norm(y) / y.mean(),
            np.linalg.norm(HUGE, axis=1) / HUGE.mean(1),
        ),
        (BYTES, lambda x, y: np.linalg.norm(y), np.linalg.norm(WHOLE, axis=1)),
        (HALVES, lambda x, y: y.norm(), np.linalg.norm(WHOLE * 8, axis=1).astype("e")),
        (HALVES, lambda x, y: (abs(y) * 64).mean(), abs(WHOLE * 512).mean(1).astype("e")),
        (HALVES / 64, lambda x, y: x @ y, (WHOLE @ WHOLE.T / 64).astype("e")),
    ],
)
def test_narrow_vectors_are_reduced_widely_and_rounded_once(backend, rows, function, exact):
    def score_mod(score, b, h, i, j):
        return function(table(rows)[i // 9], table(rows)[i % 9])

    q, k = np.zeros((81, 8), np.float32), np.zeros((1, 8), np.float32)
    lse = anyattn.attention(q, k, k, score_mod=score_mod, return_lse=True, backend=backend)[1]
    np.testing.assert_allclose(lse, np.broadcast_to(exact, (9, 9)).ravel(), rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda i: POINTS[i], "one number, got a vector of 3"),
        (lambda i: torch.ones(9, 65)[i].sum(), "1 to 64"),
        (lambda i: torch.ones(9, 2, 2)[i].sum(), "more than one axis"),
        (lambda i: (POINTS[i] + WEIGHTS[i]).sum(), "vectors of 2 and 3"),
        (lambda i: (POINTS[i].unsqueeze(1) * POINTS[i]).sum(), "one axis"),
        (lambda i: POINTS[i].sum(1), "one axis"),
        (lambda i: POINTS[i].max(0), "amax"),
        (lambda i: np.max(i, 0), "amax"),
        (lambda i: (POINTS[i] * 2)[True], "boolean index"),
        (lambda i: i.masked_fill(i > 2, -np.inf), "-inf into an integer"),
        (lambda i: np.stack([i, i], dtype=np.int8)[0], "dtype"),
        (lambda i: POINTS[i].norm(3), "order 1 and 2"),
        (lambda i: (POINTS[i] * 2)[i], "out of range"),
    ],
)
def test_refused(function, message):
    with pytest.raises(anyattn.InputError, match=message):
        anyattn.attention(
            *random_qkv(4, 4), score_mod=lambda s, b, h, i, j: s + function(i), backend="reference"
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_series_are_accurate_to_a_few_units_in_the_last_place(dtype):
    edges = torch.tensor([0, -0.0, 1e-15, 1, -1, 1e15, math.inf, -math.inf, math.nan], dtype=dtype)
    xs = torch.cat([torch.linspace(-7, 7, 999, dtype=dtype), edges.repeat(9)])
    ys = torch.cat([xs[:999].sin() * 3, edges.repeat_interleave(9)])

    def by_head(h, y, x):
        return torch.where(h == 0, x.erf(), torch.where(h == 1, torch.atan2(y, x), x.erfc()))

    # With one key, a row's lse is its score.
    q, k = (torch.zeros(1, 3, rows, 8, dtype=dtype) for rows in (len(xs), 1))
    options = {"score_mod": lambda s, b, h, i, j: by_head(h, ys[i], xs[i]), "return_lse": True}
    found = anyattn.attention(q, k, k, **options)[1][0].double()
    exact, eps = by_head(torch.arange(3)[:, None], ys.double(), xs.double()), torch.finfo(dtype).eps
    torch.testing.assert_close(found[:2], exact[:2], rtol=8 * eps, atol=0, equal_nan=True)
    # The rounding of x**2 grows in the exponential.
    torch.testing.assert_close(found[2], exact[2], rtol=80 * eps, atol=0, equal_nan=True)
