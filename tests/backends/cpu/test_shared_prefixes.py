"""Sequences that share pages are scheduled as families, and keep the bits that they have alone."""

from dataclasses import replace

import numpy as np
import pytest
from backends.cpu.pages import guard_what_anyattn_allocates, guarded
from backends.cpu.products import bfloat16_pairs
from processes import posix_only, run_isolated
from ragged import Ragged, packed
from support import assert_result, normal, random_mask, random_stored

import anyattn
from anyattn._call.preparing import prepare_call
from anyattn._problem.options import Arguments

# Each is a prefix's name, the keys taken from it, and the length. Two prefixes take turns, some
# sequences share part of one or nothing, and the ends fall around the tiles and the splits.
SEQUENCES = [
    ("a", 1100, 1100),
    ("b", 500, 511),
    ("a", 1100, 1600),
    (None, 0, 700),
    ("a", 208, 1025),
    ("b", 500, 513),
    ("a", 130, 130),
    ("a", 1100, 1101),
    (None, 0, 0),
    ("b", 448, 512),
    ("a", 48, 60),
    *(("a", 1024, 1024 + 7 * number) for number in range(16)),
]
LENGTHS = [length for _, _, length in SEQUENCES]
BATCH, KEYS = len(LENGTHS), max(LENGTHS)


def sharing(batch, page_size=16):
    """`batch` with common prefixes, and its call, whose block table shares their whole pages."""
    owners = {"a": 0, "b": 1, None: 0}
    by_token = [it for name, it in batch.options.items() if name in ("k_scale", "v_scale")]
    for entry, (name, keys, _) in enumerate(SEQUENCES):
        for array in (batch.k, batch.v, *by_token):
            array[entry, :, :keys] = array[owners[name], :, :keys]
    call = batch.as_paged(page_size, packed_q=True)
    for entry, (name, keys, _) in enumerate(SEQUENCES):
        pages = keys // page_size
        call["block_table"][entry, :pages] = call["block_table"][owners[name], :pages]
    return call


def random_batch(queries=(1,), dtype="float32", **options):
    q_lengths = np.resize(queries, BATCH).tolist()
    sizes = {"heads": 4, "kv_heads": 2, "value_size": 19, "dtype": dtype}
    return Ragged.random(q_lengths, LENGTHS, **sizes).using(**options)


def schedule_of(q, k_pages, v_pages, **options):
    call = prepare_call(Arguments(q, k_pages, v_pages, layout="bshd", **options))
    return call.plan.scheduled(call.inputs)


def alone(call, entry):
    first, stop = call["cu_seqlens_q"][entry : entry + 2]
    own = {
        n: call[n][entry : entry + 1] for n in ("block_table", "kv_lengths", "mask") if n in call
    }
    own |= {"q": call["q"][first:stop], "cu_seqlens_q": [0, int(stop - first)]}
    return anyattn.paged_attention(**call | own)


def check(batch, page_size=16):
    call = sharing(batch, page_size)
    anyattn.set_num_threads(1)
    assert schedule_of(**call)["order_size"] <= BATCH - 10
    outs, lses = zip(*(alone(call, entry) for entry in range(BATCH)), strict=True)
    expected = np.concatenate(outs), np.concatenate(lses, axis=1)
    out, lse = (packed(it, batch.q_lengths) for it in batch.exact())
    assert_result(expected, (out, lse.T), batch.q.dtype, batch.options)
    for threads in (1, 2, 3, 7):
        anyattn.set_num_threads(threads)
        for result, wanted in zip(anyattn.paged_attention(**call), expected, strict=True):
            assert result.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("page_size", [1, 16, 50])
def test_families_of_uneven_lengths(page_size):
    check(random_batch(), page_size)


@pytest.mark.parametrize("left", [200, 700, 1050])
def test_windows(left):
    check(random_batch(window=(left, 0)))


def test_several_queries_beside_prompts_and_idle_sequences():
    check(random_batch((3, 3, 3, 20, 3, 1, 3, 3, 0), causal=True))


def test_bfloat16_with_several_passes_and_an_odd_tile():
    check(random_batch((5,), "bfloat16", causal=True, tiles=anyattn.Tiles(block_kv=48)))


def test_bfloat16_pairs():
    with bfloat16_pairs():
        check(random_batch(dtype="bfloat16"))


def test_neighbours_that_share_different_pages_after_a_common_prefix():
    q, k, v = normal((8, 4, 1, 21)), *normal((2, 400, 16, 2, 21), "float16")
    table = np.arange(400).reshape(8, 50)
    table[:, :10], table[1::2, 10:] = table[0, :10], table[::2, 10:]
    table[5, 30] = 399
    anyattn.set_num_threads(1)
    out = anyattn.paged_attention(q, k, v, table, 800)
    for entry in range(8):
        own = anyattn.paged_attention(q[[entry]], k, v, table[[entry]], 800)
        assert out[entry].tobytes() == own.tobytes()


def test_masks_and_functions_that_hide_tiles_and_splits():
    mask = random_mask((BATCH, 1, 1, KEYS))
    mask[2, ..., :600] = mask[7] = mask[12, ..., 100:] = False
    options = {"mask": mask, "sinks": normal(4), "softcap": 5.0}
    options["mask_mod"] = lambda b, h, i, j: (j // 50 != 7) & (j // 512 != 1)
    check(random_batch(dtype="float16", **options))


def quantised_batch():
    (k, k_scale), (v, v_scale) = (
        random_stored((BATCH, 2, KEYS, 8), "int8", (BATCH, 2, KEYS, 1), seed) for seed in (1, 2)
    )
    return replace(random_batch(k_scale=k_scale, v_scale=v_scale), k=k, v=v)


def test_int8_pages():
    check(quantised_batch())


def test_a_shared_nan_reaches_only_the_members_that_see_it():
    mask = np.ones((BATCH, 1, 1, KEYS), bool)
    mask[2::2, ..., [70, 600]] = False
    batch = random_batch(dtype="float16", mask=mask)
    batch.v[0, 0, 70], batch.v[0, 1, 600] = np.nan, np.inf
    check(batch)


def attend_between_guard_pages():
    call = sharing(quantised_batch())
    expected, _ = anyattn.paged_attention(**call)
    for side, threads in (("before", 1), ("after", 1), ("after", 3)):
        guard_what_anyattn_allocates(side)
        anyattn.set_num_threads(threads)
        arrays = {name: guarded(it, side) for name, it in call.items() if type(it) is np.ndarray}
        np.testing.assert_array_equal(anyattn.paged_attention(**call | arrays)[0], expected)


@posix_only
def test_no_guard_page_is_touched():
    run_isolated(attend_between_guard_pages)


def schedule_for(batch, keys, shared, threads=2):
    """Of requests with 8 key/value heads, whose first `shared` keys are the same pages."""
    table = np.arange(batch * keys // 64).reshape(batch, -1)
    table[:, : shared // 64] = table[0, : shared // 64]
    page = np.zeros((64, 8, 8), "float32")
    pages, q = np.broadcast_to(page, (table.size, *page.shape)), normal((batch, 1, 8, 8))
    anyattn.set_num_threads(threads)
    return schedule_of(q, pages, pages, block_table=table, kv_lengths=keys)


def test_only_sequences_that_share_form_families():
    assert schedule_for(40, 4096, shared=0)["order_size"] == 40
    assert schedule_for(40, 4096, shared=64)["order_size"] == 40
    assert schedule_for(40, 4096, shared=4032)["order_size"] == 3


@pytest.mark.parametrize("shared", [1024, 4032])
@pytest.mark.parametrize("threads", [2, 16, 64])
def test_families_leave_every_thread_several_units(shared, threads):
    assert schedule_for(16, 4096, shared, threads)["units"] >= 4 * threads


def test_the_scratch_memory_of_families_does_not_follow_the_batch():
    few, many = (schedule_for(batch, 4096, 4096) for batch in (64, 512))
    assert (many["buffer_count"], many["buffer_size"]) == (few["buffer_count"], few["buffer_size"])
    assert many["scratch_size"] == few["scratch_size"]
    long, longer = (schedule_for(16, keys, keys)["buffer_size"] for keys in (1 << 15, 1 << 18))
    assert long == longer
