"""The planner's choices, as `explain` shows them."""

import numpy as np
import pytest
from support import random_qkv
from targets import FOREIGN, program_of, schedule_of, use_target

import anyattn


def blank(*shape, dtype="float32"):
    return np.empty(shape, dtype)


@pytest.mark.parametrize(
    ("queries", "group", "kernel"),
    [(1, 1, "decode"), (1, 15, "decode"), (5, 3, "decode"), (16, 1, "prefill"), (2, 8, "prefill")],
)
def test_the_kernel_follows_the_rows_and_not_the_batch_or_keys(queries, group, kernel):
    programs = set()
    for batch, keys in [(1, 1), (1, 100_000), (9, 70)]:
        q, k = blank(batch, group, queries, 64), blank(batch, 1, keys, 64)
        assert anyattn.explain(q, k, k).kernel == kernel
        programs.add(program_of(q, k, k))
    assert len(programs) == 1


@pytest.mark.parametrize(
    ("name", "lanes"), [("plain", 4), ("neon", 4), ("avx2", 8), ("avx512", 16)]
)
def test_vector_widths_follow_the_target_and_the_sums(name, lanes, queries):
    with use_target(FOREIGN[name]):
        for dtype, width in [("float32", lanes), ("float16", lanes), ("float64", lanes // 2)]:
            q = blank(queries, 64, dtype=dtype)
            plan = anyattn.explain(q, q, q)
            assert plan.target.startswith(name)
            assert plan.vector_widths == dict.fromkeys(["q", "k", "v", "out"], width)


def test_each_tensor_has_its_own_vector_width(queries):
    q, k, v = blank(queries, 64), blank(64, 100).T, blank(100, 6)
    mask = blank(queries, 100, dtype="bool")
    with use_target(FOREIGN["avx2"]):
        widths = anyattn.explain(q, k, v, mask=mask).vector_widths
        assert widths == {"q": 8, "k": 1, "v": 4, "mask": 8, "out": 4}
        for sparse in (mask[:, :1], mask[:, ::-1]):
            assert anyattn.explain(q, k, v, mask=sparse).vector_widths["mask"] == 1


def test_tiles_override_the_plan():
    tiles = anyattn.Tiles(block_q=40, block_kv=48)
    assert anyattn.explain(*random_qkv(500, 500), tiles=tiles).tiles == tiles
    assert anyattn.explain(*random_qkv(1, 500), tiles=tiles).tiles.block_kv == 48


@pytest.mark.parametrize(
    ("queries", "keys", "threads"), [(1, 16, 1), (16, 16, 1), (1, 100_000, 4), (1024, 1024, 4)]
)
def test_threads_are_used_where_one_head_is_worth_them(queries, keys, threads):
    anyattn.set_num_threads(4)
    k = blank(keys, 64)
    assert anyattn.explain(blank(queries, 64), k, k).threads == threads


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 0),
        ({"causal": True}, 0.5),
        ({"window": (255, 0)}, 0.92),
        ({"kv_lengths": [1024]}, 0.75),
        ({"mask": np.arange(4096) // 1024 != 1}, 0.25),
    ],
)
def test_the_share_of_blocks_skipped(options, share):
    x = blank(1, 1, 4096, 64)
    assert anyattn.explain(x, x, x, **options).skipped == pytest.approx(share, abs=0.03)


def test_a_mask_of_whole_rows_is_scanned_once_for_each_row():
    x, rows = blank(50_000, 8), np.ones((50_000, 1), bool)
    assert schedule_of(x, x, x, mask=rows).seconds - schedule_of(x, x, x).seconds < 1e-3


def test_a_heavy_function_counts_towards_a_call_worth_interrupting():
    def heavy(score, b, h, q_idx, kv_idx):
        for _ in range(100):
            score = np.sin(score)
        return score

    x = blank(4096, 16)
    plain, modified = (schedule_of(x, x, x, score_mod=mod) for mod in (None, heavy))
    assert modified.seconds > 20 * plain.seconds
