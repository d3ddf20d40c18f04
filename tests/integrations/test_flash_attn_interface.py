"""FlashAttention 3's interface against float64."""

import numpy as np
import pytest
from optional import require
from support import exact_attention, relative_error

import anyattn

torch = require("torch")
flash = anyattn.integrations.flash_attn_interface
rotary = require("anyattn.integrations.flash_attn.layers.rotary")

FLOAT8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def descales(batch):
    return {f"{name}_descale": torch.rand(batch, 2) + 0.3 for name in "qkv"}


def assert_exact(out, lse, q, k, v, scales=None, b=0, chunk=0, **meaning):
    """Of one sequence."""
    arrays = [x.double() for x in (q, k, v)]
    if q.dtype == FLOAT8:
        assert out.dtype == torch.bfloat16
        arrays = [
            x * scale[b].repeat_interleave(x.shape[1] // 2)[:, None]
            for x, scale in zip(arrays, scales.values(), strict=True)
        ]
    if chunk:
        positions = np.arange(len(q))[:, None] + len(k) - len(q)
        meaning["mask"] = positions // chunk == np.arange(len(k)) // chunk
    exact, exact_lse = exact_attention(*(x.numpy() for x in arrays), layout="bshd", **meaning)
    assert relative_error(out.double().numpy(), exact) < (4e-3 if q.dtype == FLOAT8 else 3e-6)
    np.testing.assert_allclose(lse, exact_lse, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, FLOAT8])
def test_dense_and_packed_along_the_heads(dtype):
    qkv, scales = torch.randn(2, 40, 8, 8).to(dtype), descales(2)
    options = {"causal": True, "attention_chunk": 16, "return_attn_probs": True}
    out, lse = flash.flash_attn_qkvpacked_func(qkv, num_heads_q=4, **options, **scales)
    for b in range(2):
        assert_exact(out[b], lse[b], *qkv[b].split((4, 2, 2), 1), scales, b, 16, causal=True)


def test_qv_adds_its_product_with_the_values_to_the_scores():
    (q, qv), (k, v) = torch.randn(2, 1, 20, 4, 4), torch.randn(2, 1, 17, 1, 4)
    out, lse = flash.flash_attn_func(q, k, v, qv=qv, causal=True, return_attn_probs=True)
    bias = torch.einsum("thd,sd->hts", qv[0].double(), v[0, :, 0].double()).numpy() / 8**0.5
    assert_exact(out[0], lse[0], q[0], k[0], v[0], bias=bias, scale=8**-0.5, causal=True)


@pytest.mark.parametrize(("dtype", "compiled"), [(FLOAT8, False), (torch.float32, True)])
def test_varlen_with_tokens_that_are_not_in_use(dtype, compiled):
    q, (k, v) = torch.randn(45, 4, 8).to(dtype), torch.randn(2, 70, 2, 8).to(dtype)
    run, scales = flash.flash_attn_varlen_func, descales(2)
    run = torch.compile(run, fullgraph=True, backend="eager") if compiled else run
    bounds = ints(0, 20, 40), ints(0, 35, 65), 20, 33, ints(17, 20), ints(33, 9)
    out, lse = run(q, k, v, *bounds, causal=True, return_attn_probs=True, **scales)
    for b, (i, j) in enumerate([(slice(17), slice(33)), (slice(20, 40), slice(35, 44))]):
        assert_exact(out[i], lse[:, i], q[i], k[j], v[j], scales, b, causal=True)
    unused = [17, 18, 19, 40, 44]
    assert not out[unused].any()
    assert (lse[:, unused] == -torch.inf).all()


def test_sequences_with_different_descales_share_a_page():
    q, pages = torch.randn(4, 4, 8).to(FLOAT8), torch.randn(2, 3, 16, 2, 8).to(FLOAT8)
    table, scales = ints([2, 0], [2, 1]), descales(2)
    out, lse, *rest = flash.flash_attn_with_kvcache(
        q, *pages, cache_seqlens=ints(20, 31), page_table=table, cu_seqlens_q=ints(0, 1, 4),
        causal=True, scheduler_metadata=flash.get_scheduler_metadata(), return_softmax_lse=True,
        **scales,
    )  # fmt: skip
    assert [x.numel() for x in rest] == [0, 0]
    for b, (i, keys) in enumerate([(slice(1), 20), (slice(1, 4), 31)]):
        k, v = pages[:, table[b]].flatten(1, 2)[:, :keys]
        assert_exact(out[i], lse[:, i], q[i], k, v, scales, b, causal=True)


@pytest.mark.parametrize("kind", ["plain", "float8", "packed, in chunks"])
def test_appending_with_rotary_positions_and_left_padding(kind):
    dtype, scales = FLOAT8 if kind == "float8" else torch.float32, descales(2)
    q, (k, v) = torch.randn(2, 3, 4, 8).to(dtype), torch.randn(2, 2, 3, 2, 8).to(dtype)
    caches, angles = torch.randn(2, 3, 32, 2, 8).to(dtype), torch.randn(32, 4)
    ends, rows, pads, tables = ints(9, 20), ints(2, 0), ints(0, 5), (angles.cos(), angles.sin())
    given, options, starts, chunk = (q, k, v), {}, ends, 0
    if "packed" in kind:
        given, starts, chunk = [x.flatten(0, 1) for x in given], ints(1, 7), 8
        options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), ints(0, 3, 6))
        options |= {"rotary_seqlens": starts, "attention_chunk": chunk}
    expected = caches.float().clone()
    out, lse, *_ = flash.flash_attn_with_kvcache(
        given[0], *caches, *given[1:], None, *tables, ends, rows, pads,
        causal=True, return_softmax_lse=True, **options, **scales,
    )  # fmt: skip
    if "packed" in kind:
        out, lse = out.view(q.shape), lse.view(4, 2, 3).swapaxes(0, 1)
    q, k = (rotary.apply_rotary(x.float(), *tables, starts, interleaved=True) for x in (q, k))
    for b in range(2):
        expected[:, rows[b], ends[b] : ends[b] + 3] = torch.stack((k[b].to(dtype), v[b])).float()
        keys = expected[:, rows[b], pads[b] : ends[b] + 3]
        assert_exact(out[b], lse[b], q[b].to(dtype), *keys, scales, b, chunk, causal=True)
    torch.testing.assert_close(caches.float(), expected)


def test_combine():
    q, k, v = torch.randn(3, 2, 20, 4, 8)
    (out, lse), *parts = (
        flash.flash_attn_func(q, k[:, keys], v[:, keys], return_attn_probs=True)
        for keys in (slice(20), slice(7), slice(7, 20))
    )
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    torch.testing.assert_close(flash.flash_attn_combine(outs, lses.mT), (out, lse.mT))


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"qv": torch.ones(2, 1, 2, 8)}, anyattn.UnsupportedError, "qv cannot"),
        ({"k_descale": torch.ones(2)}, anyattn.InputError, "k_descale must be"),
        ({"q": torch.ones(2, 1, 2, 8)}, anyattn.InputError, "float8_e4m3fn"),
        ({"v": torch.ones(2, 1, 2, 8)}, anyattn.InputError, "to go into v_cache"),
        ({"cache_seqlens": None}, anyattn.InputError, "cache_seqlens is needed"),
        ({"cache_seqlens": 16}, anyattn.InputError, "16"),
        ({"softmax_scale": float("nan")}, anyattn.InputError, "scale"),
    ],
)
def test_a_refused_append_writes_nothing(changes, error, cause):
    caches, new = torch.zeros(2, 2, 16, 2, 8).to(FLOAT8), torch.ones(2, 1, 2, 8).to(FLOAT8)
    given = dict.fromkeys("qkv", new) | {"k_cache": caches[0], "v_cache": caches[1]}
    with pytest.raises(error, match=cause):
        flash.flash_attn_with_kvcache(**given | {"cache_seqlens": 5} | changes)
    assert not caches.float().any()
