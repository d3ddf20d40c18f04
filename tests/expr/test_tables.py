"""Arrays that users' functions index."""

import numpy as np
import pytest
from support import (
    assert_accurate,
    assert_matches_reference,
    exact_attention,
    normal,
    random_mask,
    random_qkv,
)

import anyattn
from anyattn import table

KEYS = 150
DTYPES = [
    ["bool", "int8", "uint8", "int16", "uint16", "int32"],
    ["uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"],
]


@pytest.fixture
def qkv(queries):
    return random_qkv(queries, KEYS, batch=2, heads=2)


def extremes(dtype):
    """Values that fill the dtype, and their size."""
    if np.dtype(dtype).kind not in "iu":
        return (normal(KEYS) * random_mask(KEYS)).astype(dtype), 1.0
    limits = np.iinfo(dtype)
    highest = min(limits.max, 2**63 - 1)
    return np.random.default_rng(0).integers(limits.min, highest, KEYS, dtype), float(highest)


@pytest.mark.parametrize("dtypes", DTYPES, ids=["narrow", "wide"])
def test_every_dtype_by_row_and_by_key(backend, qkv, dtypes):
    tables = [extremes(dtype) for dtype in dtypes]

    def score_mod(score, b, h, i, j, wrap=table):
        for values, size in tables:
            by_key, by_row = (wrap(values)[at].astype(np.float32) for at in (j, i))
            score = score + (by_key / size) * (0.5 + by_row / size) / 4
        return score

    exact, _ = exact_attention(*qkv, score_mod=lambda *x: score_mod(*x, lambda a: a.astype(float)))
    assert_accurate(anyattn.attention(*qkv, score_mod=score_mod, backend=backend), exact)


def unaligned(array):
    view = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
    view[...] = array
    return view


VIEWS = {
    "contiguous": lambda x: x,
    "column major": np.asfortranarray,
    "reversed": np.flip,
    "every other": lambda x: x.repeat(2, axis=2)[:, :, ::2],
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    "unaligned": unaligned,
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(backend, qkv, queries, view):
    values = VIEWS[view](normal((2, queries, KEYS)))
    out = anyattn.attention(
        *qkv, score_mod=lambda s, b, h, i, j: s + table(values)[h, i, j], backend=backend
    )
    assert_accurate(out, exact_attention(*qkv, bias=values)[0])


def test_chained_constant_negative_and_nested_indices(backend, qkv):
    grid, order = normal((2, 3, KEYS)), np.random.default_rng(0).permutation(KEYS) - 70
    number = np.array(0.5)

    def traced(s, b, h, i, j):
        first, second = table(grid)[b][-1][i - j], table(grid)[1, -h - 1][table(order)[j]]
        return s * table(number)[()] + first + second + table(grid)[0][2, 5] * (j % 2)

    def eager(s, b, h, i, j):
        return s * number + grid[b, -1, i - j] + grid[1, -h - 1, order[j]] + grid[0, 2, 5] * (j % 2)

    out = anyattn.attention(*qkv, score_mod=traced, backend=backend)
    assert_accurate(out, exact_attention(*qkv, score_mod=eager)[0])


def test_a_boolean_table_is_a_mask(backend, qkv, queries):
    keep = random_mask((queries, KEYS))
    keep[:, :130] = False
    keep[-1, 64] = True
    out = anyattn.attention(*qkv, mask_mod=lambda b, h, i, j: table(keep)[i, j], backend=backend)
    assert_accurate(out, exact_attention(*qkv, mask=keep)[0])


def reading(role, values, index):
    """Options with a function that reads `values[index(i, j)]`."""
    if role == "mask_mod":
        return {"mask_mod": lambda b, h, i, j: table(values)[index(i, j)] > -0.5}
    return {"score_mod": lambda s, b, h, i, j: s + table(values)[index(i, j)]}


either_function = pytest.mark.parametrize("role", ["mask_mod", "score_mod"])


@either_function
@pytest.mark.parametrize(
    ("size", "shift"),
    [(KEYS - 1, 0), (KEYS, 1), (KEYS, -KEYS - 1), (KEYS, 2**32), (KEYS, -(2**62)), (0, 0)],
)
def test_an_index_out_of_range_raises_before_anything_is_written(backend, qkv, role, size, shift):
    options = reading(role, normal(size), lambda i, j: j + shift)
    out = np.full_like(qkv[0], 7)
    with pytest.raises(anyattn.InputError, match=f"{role}.*{size}"):
        anyattn.attention(*qkv, **options, out=out, backend=backend)
    assert (out == 7).all()


@either_function
def test_each_axis_is_checked_and_not_only_the_address(backend, qkv, role):
    options = reading(role, normal((40, KEYS - 1)), lambda i, j: (i, j))
    with pytest.raises(anyattn.InputError, match=role):
        anyattn.attention(*qkv, **options, backend=backend)


@either_function
def test_an_index_out_of_range_that_came_from_a_table(backend, qkv, role):
    order = np.arange(KEYS)
    options = reading(role, normal(KEYS), lambda i, j: table(order)[j])
    assert_matches_reference(*qkv, **options, backend=backend)
    order[77] = KEYS
    with pytest.raises(anyattn.InputError, match=role):
        anyattn.attention(*qkv, **options, backend=backend)


@either_function
@pytest.mark.parametrize("hider", ["kv_lengths", "causal", "mask", "bias"])
def test_an_index_out_of_range_at_a_hidden_key_is_harmless(backend, qkv, queries, role, hider):
    values, keep = normal(KEYS), np.arange(KEYS) < 70
    hiding = {
        "kv_lengths": {"kv_lengths": 70},
        "causal": {"causal": True, "q_offset": 70 - queries},
        "mask": {"mask": keep},
        "bias": {"bias": np.where(keep, 0, -np.inf).astype(np.float32)},
    }[hider]
    short, whole = (reading(role, x, lambda i, j: j + 0) for x in (values[:70], values))
    out = anyattn.attention(*qkv, **short, **hiding, backend=backend)
    assert_accurate(out, exact_attention(*qkv, **whole, **hiding)[0])


def test_a_table_of_distances_need_cover_only_the_window(backend, qkv):
    values = normal(6)
    options = {"window": (5, 0), "q_offset": 0}
    short, wrapped = (
        reading("score_mod", values, f) for f in (np.subtract, lambda i, j: (i - j) % 6)
    )
    out = anyattn.attention(*qkv, **short, **options, backend=backend)
    assert_accurate(out, exact_attention(*qkv, **wrapped, **options)[0])


def test_score_mod_may_be_out_of_range_where_mask_mod_hides(backend, qkv):
    values = normal(KEYS)
    short, whole = (reading("score_mod", x, lambda i, j: j + 0) for x in (values[:70], values))
    out = anyattn.attention(*qkv, **short, mask_mod=lambda b, h, i, j: j < 70, backend=backend)
    assert_accurate(out, exact_attention(*qkv, **whole, kv_lengths=70)[0])


def test_an_index_that_depends_on_the_score(backend, qkv):
    values = np.float32([0.5, -1, 2])

    def score_mod(score, b, h, i, j):
        return score + table(values)[np.where(score > 0, 2, j % 2)]

    assert_matches_reference(*qkv, score_mod=score_mod, backend=backend)


def test_out_may_not_overlap_a_table(qkv):
    out = np.zeros_like(qkv[0])
    options = reading("score_mod", out[0, 0, 0], lambda i, j: j % 8)
    with pytest.raises(anyattn.InputError, match=r"^out overlaps"):
        anyattn.attention(*qkv, **options, out=out)
