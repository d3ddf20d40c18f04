"""What is particular to these kernels. They run on a GPU if there is one, or else emulated."""

import numpy as np
import pytest
from backend_rules.triton import (
    ARCHITECTURES,
    EMULATED,
    QUICK_TILES,
    on_device,
    to_numpy,
    to_tensor,
)
from optional import require
from ragged import Ragged
from support import assert_result, exact_attention, meaning_of, normal, random_qkv

import anyattn

torch = require("torch")
pytestmark = pytest.mark.usefixtures("gpu")


def check(q, k, v, **options):
    options |= {"backend": "triton", "return_lse": True}
    result = on_device(anyattn.attention)(q, k, v, **options)
    assert_result(result, exact_attention(q, k, v, **meaning_of(options)), q.dtype, options)


def unchecked(function, **call):
    moved = {name: to_tensor(value) for name, value in call.items()}
    fixed = {"backend": "triton", "validate": False, "return_lse": False}
    return function(**moved | fixed, tiles=QUICK_TILES if EMULATED else None)


# Each would take the emulated GPU several seconds to compile.
WIDE_HEADS = [] if EMULATED else [(64, "float16"), (128, "bfloat16"), (256, "float16")]


@pytest.mark.parametrize("gpu", ARCHITECTURES, indirect=True)
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize(("size", "dtype"), [(40, "bfloat16"), *WIDE_HEADS])
def test_long_16_bit_prefill_with_nan_past_the_length(size, dtype, layout):
    q, k, v = random_qkv(300, 450, heads=2, kv_heads=1, head_size=size, dtype=dtype)
    k[:, :, 401:] = v[:, :, 401:] = np.nan
    if layout == "bshd":
        q, k, v = (np.ascontiguousarray(x.swapaxes(1, 2)) for x in (q, k, v))
    check(q, k, v, layout=layout, kv_lengths=[401], window=(280, 3))


def test_hidden_blocks_are_never_read():
    """Were they read, their NaN values would spread through weights of zero."""
    q, k, v = random_qkv(16, 1024)
    v[:, :, :384] = v[:, :, 640:] = np.nan
    check(q, k, v, window=(100, 100), q_offset=500)


def test_decoding_folds_heads_and_splits_the_keys():
    arrays = random_qkv(1, 2000, heads=8, kv_heads=2, head_size=64, dtype="float16")
    plan = on_device(anyattn.explain)(*arrays, backend="triton")
    assert (plan.kernel, plan.details["heads folded"]) == ("split keys", "4")
    check(*arrays, sinks=normal(8), kv_lengths=[1500])


@pytest.mark.parametrize("form", ["packed and paged", *([] if EMULATED else ["varlen", "paged"])])
def test_unchecked_calls_equal_checked_ones(form):
    batch = Ragged.random([3, 0, 40], [50, 9, 140]).using(causal=True, return_lse=False)
    function = anyattn.varlen_attention if form == "varlen" else anyattn.paged_attention
    call = batch.as_varlen() if form == "varlen" else batch.as_paged(16, form != "paged")
    call |= {"kv_lengths": np.array([50, 8, 131]), "q_offset": np.array([47, 0, 70])}
    call["q_lengths"] = np.array([2, 0, 33])
    checked = on_device(function)(**call, backend="triton")
    np.testing.assert_array_equal(to_numpy(unchecked(function, **call)), checked)
    np.testing.assert_allclose(checked, function(**call), atol=1e-5)


def fenced(array):
    """On the device between two runs of NaN, so that a stray read shows."""
    buffer = to_tensor(np.stack([array * np.nan, array, array * np.nan]))
    return buffer[1]


def test_unchecked_lengths_and_offsets_are_clamped():
    q, k, v = random_qkv(5, 40, batch=3)
    wild = {"kv_lengths": np.array([41, -3, 2**40]), "q_offset": np.array([2**63 - 1, 0, -(2**63)])}
    out = unchecked(anyattn.attention, q=q, k=fenced(k), v=fenced(v), causal=True, **wild)
    exact, _ = exact_attention(q, k, v, kv_lengths=[40, 0, 0])
    np.testing.assert_allclose(to_numpy(out), exact, atol=1e-5)


@pytest.mark.parametrize("keys", [40, 600], ids=["whole rows", "split keys"])
def test_unchecked_q_lengths_are_clamped(keys):
    q, k, v = random_qkv(5, keys, batch=3, heads=2, kv_heads=1)
    out, lengths = to_tensor(np.full_like(q, np.nan)), np.array([2**40, -3, 2])
    unchecked(anyattn.attention, q=fenced(q), k=k, v=v, causal=True, q_lengths=lengths, out=out)
    exact, _ = exact_attention(q, k, v, causal=True, q_lengths=[5, 0, 2])
    np.testing.assert_allclose(to_numpy(out), exact, atol=1e-5)


def test_unchecked_page_numbers_are_clamped():
    q, pages = normal((1, 2, 1, 8)), normal((3, 4, 2, 8), seed=1)
    call = {"q": q, "k_pages": fenced(pages), "v_pages": fenced(pages)}
    table, lengths = np.array([[-1, 1, 3]]), np.array([99])
    out = unchecked(anyattn.paged_attention, **call, block_table=table, kv_lengths=lengths)
    exact = anyattn.paged_attention(q, pages, pages, [[0, 1, 2]], 12)
    np.testing.assert_allclose(to_numpy(out), exact, atol=1e-5)


@pytest.mark.parametrize("bounds", [[0, 9, 25], [-4, 30, 20], [15, 3, 2**31 - 1]], ids=str)
def test_unchecked_boundaries_stay_inside_the_arrays(bounds):
    x, bounds = normal((20, 2, 8)), np.array(bounds, np.int32)
    buffer = torch.zeros(3, *x.shape, device="cuda")
    call = {name: fenced(x) for name in "qkv"} | {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    unchecked(anyattn.varlen_attention, **call, out=buffer[1])
    assert buffer[1].isfinite().all()
    assert not buffer[::2].any()


def test_a_table_index_out_of_range_raises_unless_unchecked():
    q, k, v = map(to_tensor, random_qkv(4, 20))
    table = anyattn.table(fenced(np.zeros(10, np.float32)))
    call = {"q": q, "k": k, "v": v, "score_mod": lambda score, b, h, i, j: score + table[j]}
    with pytest.raises(anyattn.InputError, match="index out of range"):
        anyattn.attention(**call, backend="triton", tiles=QUICK_TILES)
    assert unchecked(anyattn.attention, **call).isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": [0.0, 4.0]}, "cu_seqlens_q must be an array on"),
        ({"cu_seqlens_q": np.array([0, 2, 4])}, "cu_seqlens_k must have 3 entries"),
        ({"cu_seqlens_k": np.array([0.0, 4.0])}, "cu_seqlens_k must hold integers"),
        ({"kv_lengths": np.array([1, 2])}, "kv_lengths must broadcast"),
    ],
)
def test_unchecked_arrays_still_have_their_forms_checked(change, message):
    call = dict.fromkeys("qkv", normal((4, 1, 8)))
    call |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], np.array([0, 4]))
    with pytest.raises(anyattn.InputError, match=message):
        unchecked(anyattn.varlen_attention, **call | change)


@pytest.mark.parametrize(
    ("sizes", "message"), [({"dtype": "float64"}, "float64"), ({"value_size": 513}, "above 512")]
)
def test_what_is_missing_is_refused(sizes, message):
    with pytest.raises(anyattn.UnsupportedError, match=f'"triton" back end .* {message}'):
        anyattn.attention(*map(to_tensor, random_qkv(4, 9, **sizes)), backend="triton")


def test_host_arrays_are_refused():
    with pytest.raises(anyattn.UnsupportedError, match=r"host memory.*that do: cpu, reference"):
        anyattn.attention(*random_qkv(3, 11, head_size=13), backend="triton")


@pytest.mark.parametrize(("size", "dtype"), [(40, "float16"), *WIDE_HEADS])
@pytest.mark.parametrize(
    ("gpu", "options"),
    [("sm_90", {}), ("sm_80", {"window": (270, 0), "kv_lengths": [330]})],
    indirect=["gpu"],
    ids=str,
)
def test_16_bit_gradients_across_full_and_partial_blocks(monkeypatch, size, dtype, options):
    oracle = require("training.oracle")
    monkeypatch.setattr(anyattn, "attention", on_device(anyattn.attention))
    leaves = oracle.qkv(290, 350, heads=2, kv_heads=1, size=size, dtype=getattr(torch, dtype))
    oracle.assert_gradients(*leaves, backend="triton", **options)
