"""The reference back end and the tests' oracle, each against a third opinion."""

import tracemalloc

import numpy as np
import pytest
from optional import require
from support import assert_accurate, exact_attention, random_mask, random_qkv

import anyattn


def reference(q, k, v, **options):
    return anyattn.attention(q, k, v, backend="reference", return_lse=True, **options)


@pytest.mark.parametrize("compute", [reference, exact_attention])
@pytest.mark.parametrize("case", ["plain", "scale", "causal", "boolean mask", "floating mask"])
def test_agrees_with_pytorch(compute, case):
    torch = require("torch")
    q, k, v = random_qkv(11, 23, batch=2, heads=6, kv_heads=2, value_size=5, dtype="float64")
    keep, addend = random_mask((2, 1, 11, 23)), random_mask((6, 11, 23), "float64")
    ours, theirs = {
        "plain": ({}, {}),
        "scale": ({"scale": 0.7}, {"scale": 0.7}),
        "causal": ({"causal": True, "q_offset": 0}, {"is_causal": True}),
        "boolean mask": ({"mask": keep}, {"attn_mask": torch.tensor(keep)}),
        "floating mask": ({"mask": addend}, {"attn_mask": torch.tensor(addend)}),
    }[case]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(torch.tensor(x) for x in (q, k.repeat(3, axis=1), v.repeat(3, axis=1))), **theirs
    )
    assert_accurate(compute(q, k, v, **ours)[0], expected.numpy())


@pytest.mark.parametrize("compute", [reference, exact_attention])
def test_lse_is_the_natural_log_of_the_denominator(compute):
    q, k, v = random_qkv(11, 23, dtype="float64")
    _, lse = compute(q, k, v, scale=0.7)
    np.testing.assert_allclose(np.exp(lse), np.exp(0.7 * q @ k.swapaxes(2, 3)).sum(3), rtol=1e-13)


def test_narrow_inputs_are_computed_in_float64():
    q, k, v = random_qkv(11, 23, dtype="float16")
    assert_accurate(reference(q, k, v, out_dtype="float64")[0], exact_attention(q, k, v)[0])


def test_memory_does_not_grow_with_the_square_of_the_length():
    q, k, v = random_qkv(4096, 4096, head_size=1)
    tracemalloc.start()
    try:
        reference(q, k, v, causal=True, mask=np.ones(4096, bool))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4096 * 4096 * 8 / 2


def test_strict_floating_point_settings_do_not_trip_it():
    q, k, v = random_qkv(11, 5)
    with np.errstate(all="raise"):
        _, lse = reference(q * 1e4, k, v, causal=True)
    assert (lse[0, 0, :6] == -np.inf).all()


@pytest.mark.parametrize(
    ("index", "change"),
    [((1, 0), 1e-4), ((1, 0), np.nan), ((1, 0), np.inf), ((0, 0), 1e-20)],
    ids=["error", "nan", "infinity", "empty row"],
)
def test_the_accuracy_check_can_fail(index, change):
    exact = np.array([[0.0, 0.0], [1.0, 2.0]])
    out = exact.astype(np.float32)
    assert_accurate(out, exact)
    out[index] += change
    with pytest.raises(AssertionError):
        assert_accurate(out, exact)
