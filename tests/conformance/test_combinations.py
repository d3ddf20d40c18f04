"""All options combine: every subset of them, then random calls."""

import itertools

import numpy as np
import pytest
from drawing import seeded, sizes
from hypothesis import given
from hypothesis import strategies as st
from support import random_mask, random_qkv

from anyattn import Tiles

# A fixed few, because each needs its own kernels: dtype, mask dtype, head size, V's head size.
VARIANTS = [
    ("float32", None, 8, 8),
    ("float32", "bool", 8, 8),
    ("float32", "float32", 8, 8),
    ("bfloat16", "bool", 20, 12),
    ("float64", "float64", 8, 8),
]


@pytest.mark.parametrize("mask_dtype", [None, "bool", "float32"])
def test_every_subset_of_the_options(check, queries, mask_dtype):
    q, k, v = random_qkv(queries, 150, batch=2, heads=4, kv_heads=2)
    mask = mask_dtype and random_mask((2, 1, queries, 150), mask_dtype)
    options = {
        "scale": -0.4,
        "causal": True,
        "window": (66, 9),
        "q_offset": [63, -2],
        "kv_lengths": [131, 65],
        "return_lse": False,
    }
    for chosen in itertools.product([False, True], repeat=len(options)):
        check(q, k, v, mask=mask, **dict(itertools.compress(options.items(), chosen)))


@st.composite
def calls(draw):
    dtype, mask_dtype, head_size, value_size = draw(st.sampled_from(VARIANTS))
    batch, kv_heads = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    heads = kv_heads * draw(st.sampled_from([1, 2, 3, 5]))
    queries, keys = draw(sizes(110, 2, 4, 16, 24, 64)), draw(sizes(600, 4, 32, 64, 128, 512))
    seed = draw(st.integers(0, 999))
    arrays = random_qkv(
        queries, keys, batch=batch, heads=heads, kv_heads=kv_heads,
        head_size=head_size, value_size=value_size, dtype=dtype, seed=seed,
    )  # fmt: skip
    layout = draw(st.sampled_from(["bhsd", "bshd"]))
    if layout == "bshd":
        arrays = [x.swapaxes(1, 2) for x in arrays]
    outer_axes = st.sets(st.integers(0, 2)).map(tuple)
    q, k, v = (np.flip(x, draw(outer_axes)) for x in arrays)

    def per_entry(numbers):
        return draw(st.none() | numbers | st.lists(numbers, min_size=batch, max_size=batch))

    side = st.none() | sizes(700, 1, 64)
    options = {
        "layout": layout,
        "scale": draw(st.sampled_from([None, 0.0, -0.3, 0.5])),
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.tuples(side, side)),
        "q_offset": per_entry(st.integers(-queries - 2, keys + 2)),
        "kv_lengths": per_entry(st.integers(0, keys).map(lambda unused: keys - unused)),
        "q_lengths": per_entry(st.integers(0, queries)) if dtype == "float32" else None,
        "return_lse": draw(st.booleans()),
        "tiles": Tiles(block_q=draw(st.none() | st.integers(1, 130))),
    }
    if mask_dtype:
        shape = [draw(st.sampled_from([size, 1])) for size in (batch, heads, queries)]
        hidden = draw(st.sampled_from([0.3, 0, 0.99]))
        options["mask"] = random_mask((*shape, keys), mask_dtype, hidden, seed)
    if draw(st.booleans()):
        options["out"] = np.flip(np.full((*q.shape[:3], value_size), np.nan, dtype), 2)
    return q, k, v, options


@seeded(200)
@given(call=calls())
def test_random_calls(check, call):
    q, k, v, options = call
    check(q, k, v, **options)


@seeded(80)
@given(call=calls(), data=st.data())
def test_random_calls_with_a_nan(check, call, data):
    q, k, v, options = call
    poisoned = data.draw(st.sampled_from([v, k, q]))
    if poisoned.size:
        poisoned[tuple(data.draw(st.integers(0, size - 1)) for size in poisoned.shape)] = np.nan
    check(q, k, v, **options)
