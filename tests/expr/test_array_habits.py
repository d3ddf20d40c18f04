"""Functions written for eager arrays mean the same when they are traced."""

import math

import numpy as np
import pytest
from optional import require
from support import assert_accurate, assert_matches_reference, exact_attention, random_qkv

import anyattn
from anyattn._api import prepare
from anyattn._expr.intervals import Arithmetic, Interval, intervals


def test_products_and_sums_of_booleans_are_booleans(backend, queries):
    assert_matches_reference(
        *random_qkv(queries, 30),
        score_mod=lambda s, b, h, i, j: (
            np.where(~((i >= j) * (i - j < 4)), s - 2, s) + 3.0 * ((i >= j) + (j < 4))
        ),
        mask_mod=lambda b, h, i, j: (j != 7) * (j != 9),
        backend=backend,
    )


@pytest.mark.parametrize("limit", [2.5, -2.5, 3.0, math.inf, -math.inf, math.nan, 1e300])
def test_integers_compare_with_floats(backend, queries, limit):
    def score_mod(s, b, h, i, j):
        gap = j - i
        return s + (gap < limit) + 2 * (gap <= limit) - (gap > limit) * 0.5 - (gap >= limit) * 0.25

    assert_matches_reference(*random_qkv(queries, 30), score_mod=score_mod, backend=backend)


def test_a_float_width_still_proves_blocks_hidden():
    call = prepare(*random_qkv(64, 900), mask_mod=lambda b, h, i, j: abs(i - j) <= 65 / 2)
    function = call.inputs.mask_mod
    box = dict.fromkeys("bh", Interval(0, 0)) | {"q": Interval(0, 63), "kv": Interval(96, 899)}
    found = intervals(function.expression, box, Arithmetic(function.numbers))
    assert found[function.expression.result] == (0, 0)


def test_a_traced_dtype_belongs_to_the_framework_of_q():
    torch = require("torch")
    slopes = torch.tensor([0.5], dtype=torch.float64)

    def score_mod(s, b, h, i, j):
        everywhere = torch.ones_like(j, dtype=torch.bool)
        s = torch.nn.functional.silu(s) + torch.nn.functional.logsigmoid(s) / 4
        s = s - slopes.to(s.dtype)[h] * j.type(s.dtype)
        return torch.where((i >= j) & everywhere, s, torch.finfo(s.dtype).min)

    q, k, v = map(torch.from_numpy, random_qkv(20, 20))
    positions = torch.arange(20)
    scores = score_mod(q @ k.mT / 8**0.5, 0, 0, positions[:, None], positions)
    torch.testing.assert_close(
        anyattn.attention(q, k, v, score_mod=score_mod), scores.softmax(-1) @ v
    )


def test_a_method_of_a_partly_indexed_table_says_what_to_do():
    values = anyattn.table(np.ones((1, 5)))
    with pytest.raises(anyattn.InputError, match="index it down"):
        anyattn.attention(*random_qkv(4, 5), score_mod=lambda s, b, h, i, j: values[0].float()[j])


ROWS = anyattn.table(np.arange(120.0).reshape(40, 3) / 100)


def test_updates_in_place():
    def updated(s, b, h, i, j):
        old, whole, row, pair = s.copy(), np.floor(j), ROWS[j], np.stack([s, s])
        s *= 0.5
        j //= 2
        pair += row[:2]
        s += old + row[2] + pair.sum() + (whole - j) / 9
        return s

    def plain(s, b, h, i, j):
        return 3.5 * s + ROWS[j].sum() + (j - j // 2) / 9

    def earlier(b, h, i, j):
        j += 3
        return j % 5 > 0

    qkv, causal = random_qkv(9, 30), anyattn.masks.causal()
    found, expected = (
        anyattn.attention(*qkv, score_mod=score_mod, mask_mod=mask & causal, backend="reference")
        for score_mod, mask in ((updated, earlier), (plain, lambda b, h, i, j: (j + 3) % 5 > 0))
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("value", [lambda s, j: s, lambda s, j: ROWS[j], lambda s, j: ROWS[j] * s])
def test_another_name_for_an_updated_value_is_refused(value):
    def score_mod(s, b, h, i, j):
        x = y = value(s, j)
        x += 1
        return np.sum(x * y)

    for _ in range(2):  # The second trace is put together from remembered operations.
        with pytest.raises(anyattn.InputError, match="in place"):
            anyattn.attention(*random_qkv(2, 3), score_mod=score_mod)


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_a_move_to_a_gpu_changes_nothing(device):
    qkv = random_qkv(5, 9)
    out = anyattn.attention(*qkv, score_mod=lambda s, b, h, i, j: s + j.to(device))
    assert_accurate(out, exact_attention(*qkv, bias=np.arange(9.0))[0])


def test_masked_fill_keeps_the_type():
    qkv = random_qkv(5, 9)
    out = anyattn.attention(*qkv, score_mod=lambda s, b, h, i, j: s + j.masked_fill(j > 2, 1.5))
    assert_accurate(out, exact_attention(*qkv, bias=np.array([0.0, 1, 2, *[1] * 6]))[0])


@pytest.mark.parametrize(("number", "filled"), [(0.5, 2.5), (1, 2.0), (False, 1.0)])
def test_masked_fill_of_a_captured_number(number, filled):
    qkv, x = random_qkv(5, 9), require("torch").tensor(number)
    out = anyattn.attention(*qkv, score_mod=lambda s, b, h, i, j: s + x.masked_fill(j > 2, 2.5))
    assert_accurate(out, exact_attention(*qkv, bias=np.where(np.arange(9) > 2, filled, number))[0])
