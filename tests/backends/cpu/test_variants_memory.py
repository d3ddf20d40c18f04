"""Pages, scales and tables beside guard pages, and hidden keys on them."""

import itertools
import tracemalloc

import numpy as np
import pytest
import shared_functions
from backends.cpu.pages import PAGE, forbid, guard_what_anyattn_allocates, guarded
from conformance import test_variant_combinations as combinations
from processes import posix_only, run_isolated
from ragged import Ragged
from support import assert_accurate, exact_attention, normal, random_mask, random_qkv, random_stored

import anyattn

pytestmark = posix_only

SIDES = ("before", "after")


def all_guarded(call, side):
    guard_what_anyattn_allocates(side)
    return {n: guarded(x, side) if isinstance(x, np.ndarray) else x for n, x in call.items()}


def loaded(q_lengths, kv_lengths, side):
    """Odd sizes, with every option that reads memory."""
    batch, queries, keys = len(q_lengths), max(q_lengths), max(kv_lengths)
    q, q_scale = random_stored((batch, 2, queries, 5), "float16", (batch, 2, queries, 1))
    k, k_scale = random_stored((batch, 1, keys, 5), "int8", (batch, 1, keys, 1), 1)
    v, v_scale = random_stored((batch, 1, keys, 3), "float8_e4m3fn", (batch, 1, keys, 1), 2)
    by_row, by_key, by_pair = (
        anyattn.table(guarded(x, side))
        for x in (normal(queries), np.arange(keys, dtype=np.int8), normal(queries + keys - 1, "f2"))
    )
    options = {
        "q_scale": q_scale,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "bias": normal((queries, keys), "bfloat16"),
        "alibi_slopes": np.full((batch, 2), 0.01, np.float32),
        "sinks": normal(2),
        "mask_mod": lambda b, h, i, j: by_key[j] != 3,
        "score_mod": lambda s, b, h, i, j: s * by_row[i] + by_pair[i + j],
    }
    return Ragged(q, k, v, q_lengths, kv_lengths, options)


def dense_arrays(queries):
    for keys, side in itertools.product([1, 37, 1027], SIDES):
        batch = loaded([queries], [keys], side)
        call = {"q": batch.q, "k": batch.k, "v": batch.v, **batch.options}
        assert_accurate(anyattn.attention(**all_guarded(call, side)), batch.exact()[0])


def packed_arrays(queries):
    lengths = [
        ([queries, 4], [9, 515]),
        ([20, queries], [1027, 2049]),
        ([4, queries], [37, 1]),
        ([0, 4, queries], [0, 3, 0]),
    ]
    for (q_lengths, kv_lengths), side in itertools.product(lengths, SIDES):
        batch = loaded(q_lengths, kv_lengths, side)
        out = anyattn.varlen_attention(**all_guarded(batch.as_varlen(), side))
        np.testing.assert_array_equal(out, batch.check_varlen())


def a_pool_with_no_spare_page(queries):
    for page_size, side in itertools.product([1, 7, 16], SIDES):
        batch = loaded([queries], [5 * page_size], side)
        call = batch.as_paged(page_size)
        used = call["block_table"][0, :5][::-1]
        call |= {name: call[name][used] for name in ("k_pages", "v_pages", "k_scale", "v_scale")}
        call["block_table"] = np.arange(4, -1, -1)[None]
        assert_accurate(anyattn.paged_attention(**all_guarded(call, side)), batch.exact()[0])


def pages_of_other_sequences(queries):
    page_size = PAGE // 32
    q, table, length = normal((1, 2, queries, 8)), np.array([[4, 0, 2, 3]]), 3 * page_size - 1
    k, v = (guarded(normal((6, page_size, 1, 8), seed=seed), "before") for seed in (1, 2))
    gathered = (x[table].reshape(1, 1, -1, 8) for x in (k, v))
    exact, _ = exact_attention(q, *gathered, kv_lengths=length)
    for pool, page in itertools.product((k, v), (1, 3, 5)):
        forbid(pool[page])
    assert_accurate(anyattn.paged_attention(q, k, v, table, [length]), exact)


def keys_that_no_list_names(queries):
    for side in SIDES:
        q, k, v = (guarded(x, "before") for x in random_qkv(queries, 4096))
        lists = np.random.default_rng(0).integers(0, 2048, (queries, 1101))
        lists = np.where(lists < 1024, lists, lists + 2048)
        lists[:, :3], lists[0, 20:] = (0, -1, 4095), -1
        options = {"kv_indices": lists, "k_scale": normal(8), "v_scale": normal(8, "float16")}
        exact, _ = exact_attention(q, k, v, **options)
        forbid(k[0, 0, 1024:3072])
        forbid(v[0, 0, 1024:3072])
        assert_accurate(anyattn.attention(q, k, v, **all_guarded(options, side)), exact)


def odd_sizes_with_lists_and_channel_scales(queries):
    for side in SIDES:
        batch = loaded([queries], [37], side)
        batch = batch.using(k_scale=normal((1, 1, 5)) / 30, v_scale=normal((1, 1, 3), "float16"))
        for it in (batch, batch.using(kv_indices=np.arange(36, -2, -1, np.int32))):
            call = {"q": it.q, "k": it.k, "v": it.v, **it.options}
            assert_accurate(anyattn.attention(**all_guarded(call, side)), it.exact()[0])


def a_table_that_hidden_keys_would_overrun(queries):
    arrays, options = random_qkv(queries, 200), {"window": (2, 0), "q_offset": 0}
    exact, _ = exact_attention(
        *arrays, score_mod=lambda s, b, h, i, j: s + normal(3)[(i - j) % 3], **options
    )
    for side in SIDES:
        values = anyattn.table(guarded(normal(3), side))
        out = anyattn.attention(
            *arrays, score_mod=lambda s, b, h, i, j, values=values: s + values[i - j], **options
        )
        assert_accurate(out, exact)


def blocks_that_a_mask_mod_hides(queries):
    document = anyattn.table(np.repeat([0, 1, 2, 0], [200, 3000, 4500, 492]))
    for mask_mod in (
        lambda b, h, i, j: (j < 4) | (abs(i + 8000 - j) <= 100),
        lambda b, h, i, j: (i + 8000) // 256 == j // 256,
        lambda b, h, i, j: document[i] == document[j],
        lambda b, h, i, j: np.sqrt(j) < 9.5,
    ):
        q, k, v = (guarded(x, "before") for x in random_qkv(queries, 8192))
        exact, _ = exact_attention(q, k, v, mask_mod=mask_mod)
        forbid(k[0, 0, 2048:6144])
        forbid(v[0, 0, 2048:6144])
        assert_accurate(anyattn.attention(q, k, v, mask_mod=mask_mod), exact)
        assert anyattn.explain(q, k, v, mask_mod=mask_mod).skipped > 0.75


def a_table_of_small_blocks(queries):
    q, k, v = random_qkv(queries, 1027)
    seen = random_mask((-(-queries // 16), 65), hidden=0.6)
    seen[:, -1] = True
    exact, _ = exact_attention(q, k, v, mask_mod=lambda b, h, i, j: seen[i // 16, j // 16])
    for side in SIDES:
        call, blocks = (
            all_guarded({"q": q, "k": k, "v": v}, side),
            anyattn.table(guarded(seen, side)),
        )
        out = anyattn.attention(**call, mask_mod=lambda b, h, i, j, it=blocks: it[i // 16, j // 16])
        assert_accurate(out, exact)


def in_decode_and_prefill(name):
    shared_functions.start()
    for queries in (4, 77):
        globals()[name](queries)


@pytest.mark.parametrize(
    "case",
    [
        dense_arrays,
        packed_arrays,
        a_pool_with_no_spare_page,
        pages_of_other_sequences,
        keys_that_no_list_names,
        odd_sizes_with_lists_and_channel_scales,
        a_table_that_hidden_keys_would_overrun,
        blocks_that_a_mask_mod_hides,
        a_table_of_small_blocks,
    ],
)
def test_no_guard_page_is_read(case):
    run_isolated(in_decode_and_prefill, case.__name__)


def attend_every_pair_between_guards():
    shared_functions.start()
    for number in range(len(combinations.VARIANTS)):
        calls = combinations.draw_calls(number, "cpu")
        for side, (batch, name, call) in zip(SIDES[::-1], calls, strict=False):
            combinations.check_call(batch, name, all_guarded(call, side))


def test_no_pair_of_options_touches_a_guard_page():
    run_isolated(attend_every_pair_between_guards)


def test_no_square_array_is_built_for_a_mask_mod():
    length = 32768
    q, k, v = random_qkv(length, length)
    document = anyattn.table(np.arange(length) // 100)
    relative = anyattn.table(normal(100))
    options = {
        "mask_mod": lambda b, h, i, j: (document[i] == document[j]) & (j <= i),
        "score_mod": lambda s, b, h, i, j: s + relative[i - j],
    }
    anyattn.attention(q[:, :, :99], k[:, :, :99], v[:, :, :99], **options)
    tracemalloc.start()
    try:
        anyattn.attention(q, k, v, **options)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < length**2 // 32
