"""How work is cut for threads, worked out for more of them than a test machine has."""

import heapq

import numpy as np
import pytest
from backends.cpu.pages import PAGE, forbid, guarded
from processes import posix_only, run_isolated
from support import assert_matches_reference, random_qkv
from targets import FOREIGN, run_no_kernel, schedule_of, use_target

import anyattn
from anyattn._backends.cpu import entry
from anyattn.workbench._bench.suites import SUITES

CORES = 64
LARGE = [
    case
    for case in SUITES["models"].cases
    if case.group in ("prefill", "half", "decode") and case.name != "mha-decode"
]
SHAPES = {
    **{it.name: (it.batch, it.heads, it.kv_heads, it.queries, it.keys, it.causal) for it in LARGE},
    "one head, one query": (1, 1, 1, 1, 131_072, False),
    "one head, 16 queries": (1, 1, 1, 16, 131_072, True),
    "speculative decoding": (1, 32, 8, 8, 32_768, True),
    "a chunk after a prefix": (1, 8, 1, 32, 32_768, True),
}


@pytest.mark.parametrize("target", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("name", SHAPES)
def test_64_cores_get_even_shares(target, name):
    batch, heads, kv_heads, queries, keys, causal = SHAPES[name]
    q, k = (
        np.broadcast_to(np.zeros(64, "float32"), (batch, *sizes, 64))
        for sizes in ((heads, queries), (kv_heads, keys))
    )
    anyattn.set_num_threads(CORES)
    with use_target(FOREIGN[target]):
        units = schedule_of(q, k, k, causal=causal)["units"]
    # Where the keys are as many as the queries, a causal head's units get lighter one by one.
    of_a_head = units // (batch * kv_heads)
    costs = range(of_a_head, 0, -1) if causal and queries == keys else [1] * of_a_head
    loads = [0] * CORES
    for cost in [*costs] * (batch * kv_heads):
        heapq.heapreplace(loads, loads[0] + cost)
    assert sum(loads) / CORES >= 0.74 * max(loads)


@pytest.mark.parametrize("keys", [1024, 1025, 2047, 3100])
@pytest.mark.parametrize("queries", [20, 128, 129])
def test_few_rows_over_split_keys(queries, keys):
    anyattn.set_num_threads(3)
    inputs = random_qkv(queries, keys, batch=2, heads=2, kv_heads=1)
    for options in (
        {"causal": True},
        {"window": (30, 0), "kv_lengths": [keys, 0]},
        {"window": (990, 5), "tiles": anyattn.Tiles(block_q=75)},
    ):
        assert_matches_reference(*inputs, return_lse=True, **options)


def test_rows_that_barely_reach_a_split_or_none():
    inputs = random_qkv(40, 2049, batch=4)
    for options in (
        {"window": (0, 0), "q_offset": [984, 985, 1023, 1024]},
        {"window": (3, 1), "q_offset": [-99, 984, 1026, 9999]},
        {"kv_lengths": [0, 1024, 1025, 2049], "tiles": anyattn.Tiles(block_q=8192)},
    ):
        assert_matches_reference(*inputs, return_lse=True, **options)


def workspace_for(queries, keys, batch=1, heads=8, **options):
    q, k = (
        np.broadcast_to(np.zeros(64, "float32"), (batch, heads, n, 64)) for n in (queries, keys)
    )
    return schedule_of(q, k, k, **options)["workspace_used"]


def test_ten_times_the_tokens_take_no_more_than_ten_times_the_scratch_memory():
    anyattn.set_num_threads(2)
    for queries in (1, 16, 25, 256, 4096):
        assert workspace_for(queries, 40_960) <= 10 * workspace_for(queries, 4096)
    assert workspace_for(40_960, 40_960) == workspace_for(4096, 4096)


@pytest.mark.parametrize("queries", [1, 15, 32, 256])
def test_split_kv_takes_memory_for_the_threads_and_not_for_the_batch(queries):
    anyattn.set_num_threads(2)
    few, many = (workspace_for(queries, 32_768, batch) for batch in (1, 64))
    assert many - few < 64 * 512


@pytest.mark.parametrize("queries", [1, 32])
def test_split_kv_takes_memory_only_for_the_keys_in_reach(queries):
    anyattn.set_num_threads(2)
    short = workspace_for(queries, 2048)
    assert workspace_for(queries, 1 << 26, window=(100, 0)) <= short
    assert workspace_for(queries, 1 << 26, kv_lengths=2048) == short


def test_only_sequences_that_are_split_get_memory_for_partials(monkeypatch):
    sizes = []
    run_no_kernel(monkeypatch, lambda *job, **_: sizes.append(job[4][0]["buffer_size"]))
    for q_lengths, kv_lengths, tiles in (
        ([16], [5000], None),
        ([50_000, 16], [50_000, 5000], None),
        ([16], [5000], anyattn.Tiles(block_q=8192)),
    ):
        q, k = (np.zeros((sum(lengths), 1, 8), "float32") for lengths in (q_lengths, kv_lengths))
        ends = (np.cumsum([0, *lengths]) for lengths in (q_lengths, kv_lengths))
        anyattn.varlen_attention(q, k, k, *ends, tiles=tiles)
    assert sizes == [sizes[0]] * 3 and sizes[0] > 0


def attend_with_hidden_partials_forbidden(queries):
    def grow(frame, size):
        size = frame["workspace_used"]
        frame._workspace = guarded(np.zeros(size, "uint8"), "before")
        frame.update(workspace=frame._workspace.ctypes.data, workspace_size=size)
        if frame["buffer_size"] > 1 << 17:  # Its middle lies between the visible keys.
            start = (frame["buffer_size"] // 2) // PAGE * PAGE
            forbid(frame._workspace[start : start + 2 * PAGE])

    entry.Frame._grow, keys = grow, 1 << 18
    inputs = random_qkv(queries, keys)
    mask_mod = anyattn.masks.sliding_window(1500, sink_tokens=4)
    sinks_and_window = [x[:, :, np.r_[:4, keys - 2000 : keys]] for x in inputs[1:]]
    expected = anyattn.attention(inputs[0], *sinks_and_window, mask_mod=mask_mod)
    np.testing.assert_allclose(anyattn.attention(*inputs, mask_mod=mask_mod), expected, atol=1e-6)


@posix_only
@pytest.mark.parametrize("queries", [2, 32])
def test_splits_that_a_function_hides_touch_no_memory(queries):
    run_isolated(attend_with_hidden_partials_forbidden, queries)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_many_split_sequences_share_a_few_buffers(threads):
    """Decode and split prefill, more segments than buffers, and claims that cross segments."""
    rng = np.random.default_rng(threads)
    queries, keys = rng.choice([0, 1, 2, 20, 70], 40), rng.integers(0, 4000, 40)
    q, k, v = random_qkv(70, 4000, batch=40, heads=4, kv_heads=2)
    options = {"q_lengths": queries, "kv_lengths": keys, "window": (2500, 0)}
    anyattn.set_num_threads(1)
    expected = anyattn.attention(q, k, v, **options)
    for b in range(6):
        alone = (q[b, :, : queries[b]], k[b, :, : keys[b]], v[b, :, : keys[b]])
        out = assert_matches_reference(*alone, window=(2500, 0))
        np.testing.assert_array_equal(expected[b, :, : queries[b]], out)
    anyattn.set_num_threads(threads)
    for _ in range(5):
        np.testing.assert_array_equal(anyattn.attention(q, k, v, **options), expected)
