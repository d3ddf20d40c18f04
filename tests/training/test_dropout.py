"""Which scores are dropped, and that both passes agree on it."""

import math
from functools import cache

import numpy as np
import pytest
from optional import require
from training.oracle import assert_same, gradients, kept, learned, qkv, torch

import anyattn
from anyattn._problem.dropout import BlockSeed

checkpoint = require("torch.utils.checkpoint").checkpoint

SHAPE = (4, 6, 200, 256)
SIGMAS = 5


@cache
def pattern(dropout_p=0.5, seed=0):
    return kept(SHAPE, dropout_p, seed, "cpu")


def deviations(dropout_p=0.5, seed=0):
    """Mean 0 and variance 1, if the scores are dropped at the right rate."""
    return (pattern(dropout_p, seed).double() - 1 + dropout_p) / math.sqrt(dropout_p - dropout_p**2)


def assert_unbiased(values):
    assert abs(values.sum()) < SIGMAS * math.sqrt(values.numel())


@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (4, 9), (25, 65), (193, 129)])
def test_both_passes_drop_the_same_scores(check, queries, keys):
    tensors = qkv(queries, keys, batch=2, heads=4, kv_heads=2)
    check(*tensors, dropout_p=0.3, seed=7)
    check(*tensors, dropout_p=0.3, seed=7, window=(40, 3), kv_lengths=[keys, keys // 2])
    check(*(x.transpose(1, 2) for x in tensors), dropout_p=0.3, seed=7, layout="bshd")


@pytest.mark.parametrize("tiles", [(5, 7), (300, 200)], ids=str)
def test_whatever_the_tiles(check, tiles):
    check(*qkv(101, 133, heads=2), dropout_p=0.3, seed=7, tiles=anyattn.Tiles(*tiles))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_whatever_the_dtype(check, dtype):
    check(*qkv(50, 133, heads=2, dtype=dtype), dropout_p=0.3, seed=7)


def test_with_a_bias_and_sinks(check):
    check(*qkv(50, 133, heads=2), bias=learned(50, 133), sinks=learned(2), dropout_p=0.3, seed=7)


@pytest.mark.parametrize("seed", [-(2**63), -1, 2**63, 2**64 - 1, np.int64(5)])
def test_seeds_at_the_ends_of_their_range(check, seed):
    check(*qkv(25, 65), dropout_p=0.3, seed=seed)


@pytest.mark.parametrize("shape", [(1, 1, 1, 256), (2, 3, 3, 70), (3, 6, 97, 129)], ids=str)
def test_a_score_depends_on_its_indices_and_not_on_the_sizes(backend, shape):
    assert torch.equal(kept(shape, 0.5, 0, backend), pattern()[tuple(map(slice, shape))])


@pytest.mark.parametrize("dropout_p", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_rate(dropout_p):
    assert_unbiased(deviations(dropout_p))


@pytest.mark.parametrize("axis", range(4))
def test_rate_of_each_entry_head_row_and_key(axis):
    slices = deviations(0.1).movedim(axis, 0).flatten(1)
    scores = slices.sum(1) / math.sqrt(slices.shape[1])
    assert scores.abs().max() < SIGMAS
    assert_unbiased((scores**2 - 1) / math.sqrt(2))


@pytest.mark.parametrize("dropout_p", [0.1, 0.5])
@pytest.mark.parametrize("axis", range(4))
def test_independence_along_each_axis(axis, dropout_p):
    values = deviations(dropout_p).movedim(axis, 0)
    for lag in (1, 2, 3, 4, 8, 16, 32, 64, 128):
        if lag < len(values):
            assert_unbiased(values[lag:] * values[:-lag])


@pytest.mark.parametrize("axes", [(0, 1), (1, 2), (1, 3), (2, 3)], ids=str)
def test_independence_across_two_axes(axes):
    """Fails for a generator that adds its counters, or combines one number from each axis."""
    values = deviations().movedim(axes, (0, 1))
    rising, falling = values[1:, 1:] * values[:-1, :-1], values[1:, :-1] * values[:-1, 1:]
    for products in (rising, falling, rising * falling):
        assert_unbiased(products)


def test_no_two_rows_are_alike():
    rows = deviations().flatten(0, 2).float()
    assert (rows @ rows.T).fill_diagonal_(0).abs().max() < 7 * math.sqrt(SHAPE[3])


@pytest.mark.parametrize("seed", [1, 2, 2**32, 2**63])
def test_independence_between_seeds(seed):
    assert_unbiased(deviations(seed=seed) * deviations())
    for axis in range(4):
        assert_unbiased(deviations(seed=seed) * deviations().roll(-1, axis))


def test_no_dropout_draws_nothing(attend):
    tensors, state = qkv(25, 65), torch.get_rng_state()
    assert torch.equal(attend(*tensors, dropout_p=0.0), attend(*tensors))
    assert torch.equal(torch.get_rng_state(), state)


def test_dropping_everything_leaves_only_lse(check, attend):
    q, k, v = qkv(25, 65)
    assert not attend(q, k, v, dropout_p=1.0).any()
    assert not check(q, k, v, dropout_p=1.0, seed=0)["v"].any()


@pytest.mark.parametrize(
    "options", [{}, {"mask_mod": lambda b, h, i, j: j < 70}], ids=["plain", "function"]
)
def test_follows_manual_seed_with_or_without_gradients(options):
    tensors = qkv(25, 65)

    def two_calls(seed):
        torch.manual_seed(seed)
        return torch.stack([anyattn.attention(*tensors, dropout_p=0.5, **options) for _ in "12"])

    first = two_calls(1)
    assert not torch.equal(*first)
    assert torch.equal(two_calls(1), first)
    assert not torch.equal(two_calls(2), first)
    with torch.no_grad():
        torch.testing.assert_close(two_calls(1), first)


def test_numpy_arrays_follow_numpys_seed():
    arrays = [x.detach().numpy() for x in qkv(25, 65)]
    np.random.seed(1)
    first, second = (anyattn.attention(*arrays, dropout_p=0.5) for _ in range(2))
    np.random.seed(1)
    assert np.array_equal(anyattn.attention(*arrays, dropout_p=0.5), first)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"mask_mod": lambda b, h, i, j: j < 70}], ids=["plain", "function"]
)
def test_checkpointing(options, use_reentrant):
    def layers(q, k, v):
        for _ in range(2):
            q = anyattn.attention(q, k, v, dropout_p=0.4, **options).sin()
        return q

    def step(run):
        torch.manual_seed(0)
        tensors = qkv(25, 65)
        out = run(*tensors)
        torch.rand(3)  # Whatever the rest of a model draws.
        out.sum().backward()
        return {"out": out} | {name: x.grad for name, x in zip("qkv", tensors, strict=True)}

    assert_same(step(lambda *x: checkpoint(layers, *x, use_reentrant=use_reentrant)), step(layers))


@pytest.mark.parametrize(
    "options",
    [{"dropout_p": 1.5}, {"dropout_p": math.nan}, {"seed": 2**64}, {"seed": 0.5}],
    ids=str,
)
def test_bad_arguments(options):
    call = dict(zip("qkv", qkv(4, 9), strict=True), dropout_p=0.5) | options
    with pytest.raises(anyattn.InputError, match=f"^{next(iter(options))} "):
        gradients(anyattn.attention(**call), call)


def test_a_block_of_a_longer_call_has_its_part_of_the_pattern(backend):
    block = kept((1, 2, 5, 30), 0.5, BlockSeed(7, 11, 9), backend)
    assert torch.equal(block, kept((1, 2, 16, 39), 0.5, 7)[:, :, 11:, 9:])
