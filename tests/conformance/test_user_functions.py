"""`score_mod` and `mask_mod`: what they are given, and how they meet the other options."""

import numpy as np
import pytest
from support import normal, random_mask, random_qkv

import anyattn

KEYS = 600


@pytest.fixture
def qkv(queries):
    return random_qkv(queries, KEYS, batch=3, heads=4, kv_heads=2)


def striped(period, width):
    return lambda b, h, i, j: (j + 3 * i + 5 * h + 7 * b) % period < width


def rippled(period, depth):
    return lambda score, b, h, i, j: score + (j + 3 * i + 5 * h + 7 * b) % period * depth


POSITIONS = [
    {},
    {"causal": True},
    {"causal": True, "q_offset": [0, 300, -2]},
    {"window": (70, 3), "kv_lengths": [KEYS, 0, 131]},
]


@pytest.mark.parametrize("options", POSITIONS, ids=str)
@pytest.mark.parametrize(("period", "width"), [(11, 4), (400, 130), (5, 0), (5, 5), (1000, 1)])
def test_mask_mod_gets_the_entry_the_query_head_the_row_and_the_key(
    check, qkv, options, period, width
):
    check(*qkv, mask_mod=striped(period, width), **options)


@pytest.mark.parametrize("options", POSITIONS, ids=str)
def test_score_mod_gets_the_entry_the_query_head_the_row_and_the_key(check, qkv, options):
    check(*qkv, score_mod=rippled(11, 0.3), **options)


@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads"), [(1, 12, 1), (3, 6, 2), (7, 10, 2), (5, 71, 1)]
)
def test_heads_that_share_a_key_head_keep_their_own_index(check, rows, heads, kv_heads):
    arrays = random_qkv(rows, 200, batch=2, heads=heads, kv_heads=kv_heads)
    check(*arrays, mask_mod=striped(150, 40))
    check(*arrays, score_mod=rippled(11, 0.3))


@pytest.mark.parametrize("rank", [2, 3])
def test_missing_axes_have_index_zero(check, qkv, rank):
    arrays = (x[(0,) * (4 - rank)] for x in qkv)
    check(*arrays, mask_mod=striped(11, 4))


@pytest.mark.parametrize("keep", [True, False, np.True_])
def test_a_constant_mask_mod(check, qkv, keep):
    check(*qkv, mask_mod=lambda b, h, i, j: keep)


@pytest.mark.parametrize(
    "score_mod",
    [lambda s, b, h, i, j: s, lambda s, b, h, i, j: 2, lambda s, b, h, i, j: j % 3],
    ids=["identity", "constant", "integer"],
)
def test_plain_score_mods(check, qkv, score_mod):
    check(*qkv, score_mod=score_mod, causal=True)


def test_a_mask_mod_hides_nan(check, qkv):
    q, k, v = qkv
    k[:, :, 3::7] = np.inf
    v[:, :, 3::7] = np.nan
    out, _ = check(q, k, v, mask_mod=lambda b, h, i, j: j % 7 != 3)
    assert np.isfinite(out).all()


def test_a_score_of_minus_infinity_hides_its_key(check, qkv):
    q, k, v = qkv
    k[:, :, :530] = v[:, :, :530] = np.nan
    out, lse = check(
        q, k, v, score_mod=lambda s, b, h, i, j: np.where(j >= 530 + 40 * b, s, -np.inf)
    )
    assert np.isfinite(out).all()
    assert (lse[2] == -np.inf).all()


@pytest.mark.parametrize(
    "hider", ["boolean mask", "floating mask", "bias", "mask_mod", "positions"]
)
def test_score_mod_cannot_revive_a_hidden_key(check, qkv, queries, hider):
    q, k, v = qkv
    keep = np.arange(KEYS) < 333
    added = np.where(keep, 0, -np.inf).astype(np.float32)
    options = {
        "boolean mask": {"mask": keep},
        "floating mask": {"mask": added},
        "bias": {"bias": added},
        "mask_mod": {"mask_mod": lambda b, h, i, j: j < 333},
        "positions": {"causal": True, "q_offset": 333 - queries},
    }[hider]
    v[:, :, 333:] = np.nan
    out, _ = check(q, k, v, score_mod=lambda s, b, h, i, j: np.tanh(s), **options)
    assert np.isfinite(out).all()


def test_a_nan_score_counts_only_where_the_key_is_visible(check, qkv):
    def score_mod(score, b, h, i, j):
        return score + np.log(i - j + 0.5)

    out, _ = check(*qkv, score_mod=score_mod, causal=True, q_offset=0)
    assert np.isfinite(out).all()
    out, _ = check(*qkv, score_mod=score_mod, causal=True, q_offset=1)
    assert np.isnan(out).all()


@pytest.mark.parametrize("seed", range(4))
def test_documents_and_relative_positions_from_tables(check, qkv, queries, seed):
    documents = np.cumsum(~random_mask((3, KEYS), hidden=0.01, seed=seed), axis=1)
    document, relative = anyattn.table(documents), anyattn.table(normal((4, 65), seed=seed))
    first = seed * (KEYS - queries) // 3
    check(
        *qkv,
        mask_mod=lambda b, h, i, j: document[b, i + first] == document[b, j],
        score_mod=lambda s, b, h, i, j: s + relative[h, np.clip(j - i - first, -32, 32) + 32],
    )
