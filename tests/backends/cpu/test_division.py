"""How work is cut for threads, worked out for more of them than a test machine has."""

import heapq

import numpy as np
import pytest
from support import assert_matches_reference, random_qkv
from targets import FOREIGN, use_target

import anyattn
from anyattn.api import prepare
from anyattn.bench.suites import SUITES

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


def test_ten_times_the_tokens_take_no_more_than_ten_times_the_scratch_memory():
    def scratch(queries, keys):
        q, k = (np.broadcast_to(np.zeros(64, "float32"), (8, n, 64)) for n in (queries, keys))
        work = prepare(q, k, k).plan.job.work
        return work.scratch_size + work.shared_size

    for queries in (1, 16, 25, 256, 4096):
        assert scratch(queries, 40_960) <= 10 * scratch(queries, 4096)
    assert scratch(40_960, 40_960) == scratch(4096, 4096)
