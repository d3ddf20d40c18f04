"""The closed forms and block counts, against a dense table of visible keys."""

import numpy as np
import pytest
from support import random_mask, random_qkv, visible_keys

from anyattn._api import prepare
from anyattn._core.checks import UNBOUNDED
from anyattn._problem import visibility

SHAPE = (2, 4, 19, 37)
QKV = random_qkv(19, 37, batch=2, heads=4, kv_heads=2, value_size=5)

POSITIONS = [
    {},
    {"causal": True},
    {"causal": True, "q_offset": [-7, 30]},
    {"causal": True, "window": (3, 9), "kv_lengths": [37, 11], "q_lengths": [7, 19]},
    {"window": (0, 0)},
    {"window": (None, 2), "q_offset": 0},
    {"window": (5, None), "kv_lengths": [0, 20]},
    {"window": (2**60 - 9, 2**60 + 9), "q_offset": [2**60, -(2**60)]},
]
MASKS = {
    "no mask": None,
    "per head": random_mask(SHAPE, hidden=0.97),
    "per entry": random_mask((2, 1, 1, 37), hidden=0.8),
    "per row": random_mask((19, 1), hidden=0.8),
    "floating": random_mask((4, 19, 37), "bfloat16", hidden=0.97),
    "lowest number": np.full(37, np.finfo(np.float32).min),
}

any_positions = pytest.mark.parametrize("options", POSITIONS, ids=str)
any_mask = pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)


@pytest.fixture(params=[False, True], ids=["at once", "in runs"])
def any_run_length(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(visibility, "_SCORES_AT_ONCE", 100)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (UNBOUNDED, UNBOUNDED)),
        ({"causal": True}, (UNBOUNDED, 0)),
        ({"window": (0, 4)}, (0, 4)),
        ({"window": (3, 4), "causal": True}, (3, 0)),
    ],
)
def test_reach(options, expected):
    assert visibility.reach(prepare(*QKV, **options).problem) == expected


@any_positions
def test_key_ranges(options):
    call = prepare(*QKV, **options)
    keys = np.arange(37)
    for entry, visible in enumerate(visible_keys(SHAPE, **options)[:, 0]):
        starts, stops = visibility.key_ranges(call.problem, call.inputs, entry)
        np.testing.assert_array_equal((starts[:, None] <= keys) & (keys < stops[:, None]), visible)


@any_positions
@any_mask
def test_flops_count_visible_scores_only(options, mask, any_run_length):
    call = prepare(*QKV, mask=mask, **options)
    scores = visible_keys(SHAPE, mask=mask, **options).sum()
    assert visibility.flops(call.problem, call.inputs) == 2 * scores * (8 + 5)


@any_positions
@any_mask
def test_hidden_share(options, mask, any_run_length):
    call = prepare(*QKV, mask=mask, **options)
    by_group = visible_keys(SHAPE, mask=mask, **options).reshape(4, 2, 19, 37)
    for rows, keys in [(1, 1), (4, 8), (5, 3), (19, 37), (64, 64)]:
        hidden = [
            ~by_group[:, :, i : i + rows, j : j + keys].any(axis=(1, 2, 3))
            for i in range(0, 19, rows)
            for j in range(0, 37, keys)
        ]
        share = visibility.hidden_share(call.problem, call.inputs, rows, keys)
        assert share == pytest.approx(np.mean(hidden))


@pytest.mark.parametrize("axis", ["batch", "heads", "queries", "keys"])
def test_an_empty_problem_has_no_work(axis):
    sizes = {"batch": 2, "heads": 2, "queries": 3, "keys": 5, axis: 0}
    call = prepare(*random_qkv(**sizes), mask=np.ones(tuple(sizes.values()), bool))
    assert visibility.flops(call.problem, call.inputs) == 0
    assert visibility.hidden_share(call.problem, call.inputs, 4, 4) == 0


def test_bytes_moved_counts_a_broadcast_element_once():
    q, k, v = QKV
    mask = np.ones((2, 1, 1, 37), bool)
    shared_k = np.broadcast_to(k[:1], k.shape)
    problem = prepare(q, shared_k, v, mask=mask, out_dtype="float16").problem
    out_bytes = 2 * 4 * 19 * 5 * 2
    assert visibility.bytes_moved(problem) == q.nbytes + k[0].nbytes + v.nbytes + 74 + out_bytes
