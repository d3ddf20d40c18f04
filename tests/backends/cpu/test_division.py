"""How work is cut for threads, worked out for more of them than a test machine has."""

import heapq
from types import SimpleNamespace

import numpy as np
import pytest
from backends.cpu.pages import forbid, guarded
from processes import posix_only, run_isolated
from support import assert_matches_reference, random_qkv
from targets import FOREIGN, use_target

import anyattn
from anyattn.api import prepare
from anyattn.bench.suites import SUITES
from anyattn.runtime import workspace
from anyattn.runtime.job import Job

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
    with use_target(FOREIGN[target]):
        work = prepare(q, k, k, causal=causal).plan.job.work
    # Where the keys are as many as the queries, a causal head's units get lighter one by one.
    of_a_head = work.units // (batch * kv_heads)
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


def test_ten_times_the_tokens_take_no_more_than_ten_times_the_scratch_memory():
    def scratch(queries, keys):
        q, k = (np.broadcast_to(np.zeros(64, "float32"), (8, n, 64)) for n in (queries, keys))
        work = prepare(q, k, k).plan.job.work
        return work.scratch_size + work.shared_size

    for queries in (1, 16, 25, 256, 4096):
        assert scratch(queries, 40_960) <= 10 * scratch(queries, 4096)
    assert scratch(40_960, 40_960) == scratch(4096, 4096)


def shared_bytes(monkeypatch, q_lengths, kv_lengths, **options):
    """What the largest job of a packed batch asks for."""
    sizes = [0]
    monkeypatch.setattr(Job, "run", lambda job, *_: sizes.append(job.work.shared_size))
    q, k = (np.zeros((sum(lengths), 1, 8), "float32") for lengths in (q_lengths, kv_lengths))
    ends = (np.cumsum([0, *lengths]) for lengths in (q_lengths, kv_lengths))
    anyattn.varlen_attention(q, k, k, *ends, **options)
    return max(sizes)


def test_only_rows_that_are_split_get_memory_for_partials(monkeypatch):
    alone = shared_bytes(monkeypatch, [16], [5000])
    assert alone > 0
    assert shared_bytes(monkeypatch, [50_000, 16], [50_000, 5000]) == alone
    assert shared_bytes(monkeypatch, [16], [5000], tiles=anyattn.Tiles(block_q=8192)) == alone


def attend_with_partials_forbidden():
    inputs, part = random_qkv(256, 16 * 1024), 48 << 10

    def take(size):
        # The partials fill over three times this part, after a few bytes for the job and the marks.
        memory = guarded(np.zeros(size, "uint8"), "before")
        forbid(memory[part : 2 * part])
        return SimpleNamespace(address=memory.ctypes.data, bytes=memory.data)

    workspace.take, workspace.give_back = take, lambda _: None
    for options in ({"kv_lengths": [1500]}, {"window": (1500, 0)}):
        assert anyattn.attention(*inputs, **options).all()


@posix_only
def test_splits_out_of_reach_touch_no_memory():
    run_isolated(attend_with_partials_forbidden)
