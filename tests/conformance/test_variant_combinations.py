"""Random calls that mix every option, in every layout."""

import random
from typing import NamedTuple

import numpy as np
import pytest
from drawing import seeded, sizes
from gpu_runs import TEST_ALL
from hypothesis import given
from hypothesis import strategies as st
from ragged import Ragged, poison
from support import (
    FLOAT8,
    QUANTISED,
    assert_matches_reference,
    normal,
    random_mask,
    random_stored,
)

import anyattn

LAYOUTS = ["dense", "varlen", "paged", "paged with packed q"]
SWITCHES = ["softcap", "alibi_slopes", "bias", "sinks", "score_mod", "mask_mod"]


class Variant(NamedTuple):
    """What selects a kernel. Everything else is drawn freely."""

    layout: str
    dtypes: tuple
    scales: tuple
    head_sizes: tuple
    mask: str | None
    switches: frozenset
    decode_queries: int
    block_kv: int | None


def variant(number):
    """The first of each layout has every option on."""
    choose, everything = random.Random(number).choice, number < len(LAYOUTS)
    q_dtype = choose(
        ["float32", "float32", "float16", "bfloat16", "float64", "int8", choose(FLOAT8)]
    )
    cache = [q_dtype, "int8", choose(FLOAT8)] + ["int32"] * (q_dtype in ("float32", "float64"))
    dtypes = (q_dtype, choose(cache), choose(cache))
    grains = ["tensor", "head", "token", "token"]
    return Variant(
        LAYOUTS[number % len(LAYOUTS)],
        dtypes,
        tuple(choose(grains + [None] * 4 * (dtype not in QUANTISED)) for dtype in dtypes),
        choose([(8, 8), (20, 12), (32, 32), (5, 33)]),
        choose(["bool", "float32"] + [None] * (not everything)),
        frozenset(name for name in SWITCHES if everything or choose([True, False])),
        choose([1, 1, 4]),
        choose([None, None, None, 24, 100]),
    )


def draw_lengths(draw, layout):
    batch = draw(st.integers(1, 4))
    rows = st.sampled_from([1, 24, 1, 25]) | st.integers(0, 50)
    if layout in ("dense", "paged"):
        rows = st.just(draw(rows))
    keys = st.integers(0, 620).map(lambda unused: 620 - unused) | sizes(40, 16, 64, 128, 512)
    return (draw(st.lists(lengths, min_size=batch, max_size=batch)) for lengths in (rows, keys))


def draw_tensor(shape, dtype, grain, seed):
    if grain is None:
        return normal(shape, dtype, seed), None
    scale_shape = {"tensor": None, "head": (shape[1], 1, 1), "token": (*shape[:3], 1)}[grain]
    return random_stored(shape, dtype, scale_shape, seed)


def draw_switches(draw, shape, seed):
    batch, heads, queries, keys = shape
    change = draw(st.sampled_from([0.01, 0.1, 0]))
    document = anyattn.table(np.cumsum(~random_mask((batch, 700), hidden=change, seed=seed), 1))
    first, prefix = draw(st.integers(0, 620)), draw(st.integers(0, 200))
    relative, gain = anyattn.table(normal((heads, 9), seed=seed)), draw(st.floats(-1.5, 1.5))
    return {
        "softcap": draw(st.floats(0.5, 60)),
        "alibi_slopes": np.abs(normal(draw(st.sampled_from([heads, (batch, heads)])))) / 20,
        "bias": random_mask((heads, queries, keys), "float32", 0.1, seed + 1),
        "sinks": normal(heads, seed=seed) * 3,
        "score_mod": lambda s, b, h, i, j: s * gain + relative[h, (i - j + b) // 3 % 9],
        "mask_mod": lambda b, h, i, j: (
            (document[b, i + first] == document[b, j]) | (j + h < prefix)
        ),
    }


@st.composite
def batches(draw, variant):
    q_lengths, kv_lengths = draw_lengths(draw, variant.layout)
    batch, keys = len(q_lengths), max(kv_lengths)
    kv_heads, seed = draw(st.sampled_from([2, 1, 3, 5])), draw(st.integers(0, 999))
    heads = kv_heads * draw(st.sampled_from([1, 4, 7]))
    # The decode kernel is compiled for its count of rows, so keep those counts few.
    few = variant.decode_queries
    q_lengths = [n if n * (heads // kv_heads) >= 16 or n == 0 else few for n in q_lengths]
    queries = max(q_lengths)
    head_size, value_size = variant.head_sizes
    shapes = [
        (batch, heads, queries, head_size),
        (batch, kv_heads, keys, head_size),
        (batch, kv_heads, keys, value_size),
    ]
    arrays, scales = zip(
        *map(draw_tensor, shapes, variant.dtypes, variant.scales, range(seed, seed + 3)),
        strict=True,
    )
    side, offset = st.none() | sizes(700, 1, 64), st.integers(-queries - 2, keys + 2)
    switches = draw_switches(draw, (batch, heads, queries, keys), seed)
    options = {
        **dict(zip(["q_scale", "k_scale", "v_scale"], scales, strict=True)),
        **{name: switches[name] for name in variant.switches},
        "mask": variant.mask and random_mask((batch, 1, queries, keys), variant.mask, seed=seed),
        "scale": draw(st.sampled_from([None, 0.0, -0.3])),
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.tuples(side, side)),
        "q_offset": draw(st.none() | offset | st.lists(offset, min_size=batch, max_size=batch)),
        "return_lse": draw(st.sampled_from([True, False])),
        "tiles": anyattn.Tiles(draw(st.none() | st.integers(4, 60)), variant.block_kv),
    }
    if keys and draw(st.sampled_from([False, False, False, True])):
        spoilt = draw(st.sampled_from(arrays[1:]))
        spoilt[tuple(draw(st.integers(0, n - 1)) for n in spoilt.shape)] = poison((), spoilt.dtype)
    return Ragged(*arrays, q_lengths, kv_lengths, options)


# Together these give each field of a variant all the values that the first 24 do.
@pytest.mark.parametrize("number", range(24) if TEST_ALL else [0, 1, 2, 3, 6, 7, 8, 10, 13, 16, 20])
@seeded(15)
@given(data=st.data())
def test_random_calls(backend, number, data):
    chosen = variant(number)
    batch = data.draw(batches(chosen)).using(backend=backend)
    if chosen.layout == "dense":
        arrays = (batch.q, batch.k, batch.v)
        assert_matches_reference(*arrays, kv_lengths=batch.kv_lengths, **batch.options)
    elif chosen.layout == "varlen":
        batch.check_varlen()
    else:
        page_size = data.draw(st.sampled_from([16, 1, 128]) | st.integers(1, 700))
        batch.check_paged(page_size, packed_q=chosen.layout != "paged")
