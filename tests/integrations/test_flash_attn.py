import itertools

import numpy as np
import pytest
from optional import require
from support import assert_accurate, exact_attention

import anyattn

torch = require("torch")
flash = anyattn.integrations.flash_attn
_kvcache = flash._kvcache

SLOPES = torch.tensor([0.1, 0.05, 0.02, 0.01])
OPTIONS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.2}, {"causal": True, "scale": 0.2}),
    ({"window_size": (-1, 3)}, {"window": (None, 3)}),
    (
        {"window_size": (20, -1), "softcap": 2.0, "alibi_slopes": SLOPES},
        {"window": (20, None), "softcap": 2.0, "alibi_slopes": SLOPES.numpy()},
    ),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def offsets(*lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def assert_exact(out, lse, q, k, v, meaning):
    exact, exact_lse = exact_attention(q.numpy(), k.numpy(), v.numpy(), layout="bshd", **meaning)
    assert_accurate(out.numpy(), exact)
    np.testing.assert_allclose(lse, np.where(exact_lse == -np.inf, np.inf, exact_lse), atol=1e-5)


@pytest.mark.parametrize(("options", "meaning"), OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [(25, 130), (70, 30)])
def test_dense(options, meaning, queries, keys):
    q, (k, v) = torch.randn(2, queries, 4, 8), torch.randn(2, 2, keys, 2, 8)
    out, lse, weights = flash.flash_attn_func(q, k, v, return_attn_probs=True, **options)
    assert_exact(out, lse, q, k, v, meaning)
    assert weights.shape == (0,)


@pytest.mark.parametrize(("options", "meaning"), OPTIONS[1:3])
@pytest.mark.parametrize("paged", [False, True])
def test_varlen_with_spare_tokens(options, meaning, paged):
    q, (k, v) = torch.randn(65, 4, 8), torch.randn(2, 160, 2, 8)
    rows, keys = offsets(20, 40), offsets(80, 30)
    cache, table = (k, v), None
    if paged:
        cache, table = (
            [x.view(10, 16, 2, 8).flip(0) for x in cache],
            9 - torch.arange(10).view(2, 5),
        )
    out, lse, _ = flash.flash_attn_varlen_func(
        q, *cache, rows, keys, 40, 80, return_attn_probs=True, block_table=table, **options
    )
    for i, j in ((slice(20), slice(80)), (slice(20, 60), slice(80, 110))):
        assert_exact(out[i], lse[:, i], q[i], k[j], v[j], meaning)
    assert torch.equal(out[60:], torch.zeros(5, 4, 8))
    assert torch.equal(lse[:, 60:], torch.full((4, 5), torch.inf))


def test_packed_forms_pass_on_every_argument_and_gradient():
    qkv, cu = torch.randn(2, 30, 3, 4, 8, requires_grad=True), offsets(30, 30)
    flat, settings = qkv.flatten(0, 1), (0.3, 0.2, True, (9, -1), 2.0, SLOPES, True)
    meaning = {"scale": 0.2, "window": (9, 0), "softcap": 2.0, "alibi_slopes": SLOPES}

    def result(function, *arguments, **options):
        torch.manual_seed(1)
        out = function(*arguments, **options).view(2, 30, 4, 8)
        return out, torch.autograd.grad(out.square().sum(), qkv)

    expected = result(anyattn.attention, *qkv.unbind(2), dropout_p=0.3, layout="bshd", **meaning)
    for function, *arguments in (
        (flash.flash_attn_qkvpacked_func, qkv),
        (flash.flash_attn_kvpacked_func, qkv[:, :, 0], qkv[:, :, 1:]),
        (flash.flash_attn_varlen_qkvpacked_func, flat, cu, 30),
        (flash.flash_attn_varlen_kvpacked_func, flat[:, 0], flat[:, 1:], cu, cu, 30, 30),
    ):
        torch.testing.assert_close(result(function, *arguments, *settings), expected)
        with pytest.raises(anyattn.UnsupportedError, match="return_attn_probs with dropout"):
            function(*arguments, *settings, True)


def test_compiles_into_one_graph():
    def both(qkv, cu):
        return (
            flash.flash_attn_qkvpacked_func(qkv[None], causal=True, window_size=(9, -1)),
            flash.flash_attn_varlen_qkvpacked_func(qkv, cu, 30, return_attn_probs=True),
        )

    inputs = torch.randn(50, 3, 4, 8), offsets(30, 20)
    compiled = torch.compile(both, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*inputs), both(*inputs))


def test_bad_input():
    x, cu = torch.randn(5, 2, 8), offsets(2, 3)
    for call, cause in (
        (lambda: flash.flash_attn_func(x, x, x), r"q must be \(batch, seqlen"),
        (lambda: flash.flash_attn_varlen_qkvpacked_func(x[None], cu, 3), r"\(total, 3,"),
        (lambda: flash.flash_attn_varlen_func(x, x, x, cu, cu, 3, 2), "max_seqlen_k"),
        (lambda: flash.flash_attn_varlen_func(x[:4], x, x, cu, cu, 3, 3), "cu_seqlens_q must end"),
        (lambda: flash.flash_attn_varlen_func(x, x.half(), x, cu, cu, 3, 3), "one floating"),
        (lambda: flash.flash_attn_func(*[x[None].to(torch.float8_e5m2)] * 3), "16 bits or more"),
        (lambda: flash.flash_attn_func(*[x[None]] * 3, window_size=4), "window_size"),
    ):
        with pytest.raises(anyattn.InputError, match=cause):
            call()


def test_unpadding_and_padding():
    pad_input, unpad_input = flash.bert_padding.pad_input, flash.bert_padding.unpad_input
    qkv, mask = torch.randn(2, 30, 3, 4, 8), torch.arange(30) >= torch.tensor([[0], [12]])
    packed, indices, cu_seqlens, longest, used = unpad_input(qkv, mask.long())
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 30, 48], 30, [30, 18])
    out = flash.flash_attn_varlen_qkvpacked_func(packed, cu_seqlens, longest)
    out = pad_input(out, indices, 2, 30)
    both = mask[:, None, :, None] & mask[:, None, None]
    exact, _ = exact_attention(*qkv.movedim(2, 0).numpy(), mask=both.numpy(), layout="bshd")
    assert_accurate(out.numpy(), exact)


def test_unpadding_rows_of_several_sequences():
    x, padding = torch.randn(2, 4, 3, requires_grad=True), flash.bert_padding
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    tokens, indices, cu, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), cu.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)
    chosen, residual = padding.IndexFirstAxisResidual.apply(x.flatten(0, 1), indices)
    assert torch.equal(chosen, tokens)
    (padding.index_put_first_axis(chosen, indices, 8) + residual).sum().backward()
    assert x.grad[..., 0].tolist() == [[2, 2, 2, 1], [2, 2, 2, 2]]
    with pytest.raises(anyattn.InputError, match="at most 4"):
        padding.unpad_input_for_concatenated_sequences(x, lengths + 1)


ANGLES = torch.arange(160.0)[:, None] * torch.tensor([1.0, 0.3, 0.01])
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}


def turned(x, positions, interleaved):
    """As a product of complex numbers. The last two of the eight elements stay."""
    pairs = torch.tensor([[0, 1], [2, 3], [4, 5]] if interleaved else [[0, 3], [1, 4], [2, 5]])
    numbers = torch.view_as_complex(x[..., pairs].contiguous())
    result = x.clone()
    result[..., pairs] = torch.view_as_real(numbers * (1j * ANGLES[positions, None]).exp())
    return result


@pytest.mark.parametrize(
    ("options", "meaning", "placement"),
    [(*OPTIONS[0], "dense"), (*OPTIONS[1], "block_table"), (*OPTIONS[2], "cache_batch_idx")],
)
@pytest.mark.parametrize(
    ("new", "interleaved", "leftpad"),
    [(0, None, [0, 70]), (1, None, None), (3, True, None), (20, False, [5, 70])],
)
def test_kvcache(options, meaning, placement, new, interleaved, leftpad):
    q, (k, v) = torch.randn(2, new or 2, 4, 8), torch.randn(2, 2, new, 2, 8)
    ends, starts = [15, 126], leftpad or [0, 0]
    slots = torch.arange(3 * 160).view(3, 160)
    options = options | {"cache_seqlens": torch.tensor(ends, dtype=torch.int32)}
    if placement == "cache_batch_idx":
        options[placement] = torch.tensor([2, 0], dtype=torch.int32)
        slots = slots[[2, 0]]
    elif placement == "block_table":
        options[placement] = torch.randperm(30, dtype=torch.int32)[:20].view(2, 10)
        slots = slots.view(30, 16)[options[placement]].flatten(1)
    if new:
        options |= {"k": k, "v": v}
    if interleaved is not None:
        options |= ROTARY | {"rotary_interleaved": interleaved}
    if leftpad:
        options["cache_leftpad"] = torch.tensor(leftpad, dtype=torch.int32)
    memory = torch.full((2, 3 * 160, 2, 8), torch.nan)
    for b in range(2):
        memory[:, slots[b, starts[b] : ends[b]]] = torch.randn(2, ends[b] - starts[b], 2, 8)
    expected = memory.clone()

    caches = memory.view(2, -1, 16 if placement == "block_table" else 160, 2, 8)
    out, lse = flash.flash_attn_with_kvcache(q, *caches, return_softmax_lse=True, **options)

    for b in range(2):
        positions, q_b, k_b = ends[b] + torch.arange(new), q[b], k[b]
        if interleaved is not None:
            q_b = turned(q_b, positions if meaning else positions[:1], interleaved)
            k_b = turned(k_b, positions, interleaved)
        expected[:, slots[b, positions]] = torch.stack([k_b, v[b]])
        assert_exact(
            out[b], lse[b], q_b, *expected[:, slots[b, starts[b] : ends[b] + new]], meaning
        )
    torch.testing.assert_close(memory, expected, equal_nan=True)
    assert options["cache_seqlens"].tolist() == ends


@pytest.mark.parametrize(
    ("dtype", "interleaved", "causal"),
    [(torch.float32, True, True), (torch.bfloat16, False, False), (torch.float32, None, True)],
)
def test_the_cold_the_warm_and_the_gpus_way_agree(dtype, interleaved, causal, monkeypatch):
    """The heads are wider than a vector, and two sequences share slots."""
    q, (k, v) = torch.randn(3, 2, 4, 88, dtype=dtype), torch.randn(2, 3, 4, 2, 88, dtype=dtype)
    memory, angles = torch.randn(2, 2, 16, 2, 88, dtype=dtype), torch.randn(16, 41)
    lengths, rows = torch.tensor([0, 9, 2]), torch.tensor([1, 0, 1])

    tables = (None, None) if interleaved is None else (angles.cos(), angles.sin())

    def step():
        caches = memory.clone()
        out = flash.flash_attn_with_kvcache(
            q, *caches, k, v, *tables, lengths, rows,
            causal=causal, rotary_interleaved=interleaved is not False,
        )  # fmt: skip
        return out, caches

    with monkeypatch.context() as patch:
        patch.setattr(_kvcache.host, "run_if_warm", lambda *_: None)
        cold = step()
    monkeypatch.delattr(_kvcache, "run")
    torch.testing.assert_close(step(), cold, rtol=0, atol=0)


def test_a_cache_may_hold_fewer_keys_than_there_are_queries():
    q, (k, v) = torch.randn(1, 5, 4, 8), torch.randn(2, 1, 16, 2, 8)
    expected = flash.flash_attn_func(q, k[:, :3], v[:, :3], causal=True)
    cached = flash.flash_attn_with_kvcache(q, k, v, cache_seqlens=3, causal=True)
    appended = flash.flash_attn_with_kvcache(
        q, k, v, k[:, 2:3], v[:, 2:3], cache_seqlens=2, causal=True
    )
    ends, table = (torch.tensor([0, 5]), torch.tensor([0, 3])), torch.tensor([[0]])
    packed = flash.flash_attn_varlen_func(q[0], k, v, *ends, 5, 3, causal=True, block_table=table)
    torch.testing.assert_close([cached, appended, packed[None]], [expected] * 3)


def test_kvcache_is_full_by_default_and_has_no_gradient():
    q, (k, v) = torch.randn(2, 1, 4, 8, requires_grad=True), torch.randn(2, 2, 40, 2, 8)
    out = flash.flash_attn_with_kvcache(q, k, v)
    assert not out.requires_grad
    for _ in range(2):
        last = k[:, 39:].clone(), v[:, 39:].clone()
        appended = flash.flash_attn_with_kvcache(q, k, v, *last, cache_seqlens=39)
        assert torch.equal(appended, out) and not appended.requires_grad
    assert torch.is_grad_enabled()
    torch.testing.assert_close(out, flash.flash_attn_func(q.detach(), k, v))
    assert torch.equal(out, flash.flash_attn_with_kvcache(q, k, v, cache_seqlens=40))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"v": None}, "v must be a PyTorch tensor"),
        ({"v": torch.ones(2, 1, 2, 8)}, "to go into v_cache"),
        ({"v": torch.ones(2, 3, 2, 8).half()}, "to go into v_cache"),
        ({"cache_seqlens": None}, "cache_seqlens is needed"),
        ({"cache_seqlens": torch.tensor([0, 14])}, "no room for 3 more"),
        ({"cache_seqlens": -1}, "cache_seqlens must"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "cache_batch_idx must lie"),
        ({"cache_leftpad": torch.tensor([0, 6])}, r"cache_leftpad\[1\]"),
        ({"block_table": torch.tensor([[0], [2]])}, r"block_table\[1, 0\]"),
        ({"block_table": [[0, 0], [7, 1]], "cache_seqlens": 16}, r"block_table\[1, 0\]"),
        ({"block_table": torch.tensor([[0, 0], [7, 1]]), "cache_seqlens": 16}, r"table\[1, 0\]"),
        ({"block_table": [[0], [1]], "cache_batch_idx": [0, 1]}, "cannot be used with"),
        ({"rotary_cos": ANGLES}, "rotary_sin must be"),
        (dict.fromkeys(ROTARY, ANGLES[:7]), "position 7"),
        (dict.fromkeys(ROTARY, torch.ones(16, 5)), "half of headdim"),
        (ROTARY | {"k": None, "v": None}, "only when new k and v"),
        ({"q": torch.ones(2, 1, 3, 8)}, "multiple of"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
        ({"softmax_scale": float("nan")}, "scale"),
        ({"num_splits": -1}, "num_splits"),
        ({"v_cache": torch.zeros(16, 2, 8).expand(2, -1, -1, -1)}, "broadcast view"),
        ({"v_cache": torch.inference_mode()(torch.zeros)(2, 16, 2, 8)}, "inference_mode"),
        (dict.fromkeys(("k_cache", "v_cache"), torch.zeros(2, 16, 2, 8)), "overlaps"),
    ],
)
def test_a_refused_append_writes_nothing(changes, cause):
    for rotary in ({}, ROTARY):  # Generated code is then the first to see the call.
        tokens, caches = torch.ones(2, 3, 2, 8), torch.zeros(2, 2, 16, 2, 8)
        flash.flash_attn_with_kvcache(tokens, *caches, tokens, tokens, cache_seqlens=5, **rotary)
    arguments = {name: torch.ones(2, 3, 2, 8) for name in "qkv"} | {"cache_seqlens": 5}
    arguments |= {name: torch.zeros(2, 16, 2, 8) for name in ("k_cache", "v_cache")} | changes
    with pytest.raises(anyattn.InputError, match=cause):
        flash.flash_attn_with_kvcache(**arguments)
    assert not arguments["k_cache"].any()
    assert not arguments["v_cache"].any()


@pytest.mark.parametrize("paged", [False, True])
def test_padded_offsets_in_one_graph(paged):
    inputs = [x.requires_grad_(not paged) for x in torch.randn(3, 32, 4, 8)]
    options = {"causal": True, "alibi_slopes": torch.rand(3, 4), "return_attn_probs": True}
    if paged:
        options["block_table"] = torch.tensor([[3, 0], [1, 2], [0, 0]])

    def attend(q, k, v, cu_q, cu_k):
        k, v = (x.view(4, 8, 4, 8) if paged else x for x in (k, v))
        return flash.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 32, 32, **options)[:2]

    def results(function, *bounds):
        out, lse = function(*inputs, *bounds)
        return out, lse, () if paged else torch.autograd.grad(out.square().sum(), inputs)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for bounds in ((offsets(9, 16, 0), offsets(11, 16, 0)), (offsets(9, 16, 7),) * 2):
        torch.testing.assert_close(results(compiled, *bounds), results(attend, *bounds))


@pytest.mark.parametrize("compiled", [False, True])
def test_paged_varlen_raises_only_in_backward(compiled):
    q, pages = torch.randn(9, 4, 8, requires_grad=True), torch.randn(2, 2, 16, 2, 8)

    def attend(q, k, v, cu_q, cu_k, table):
        return flash.flash_attn_varlen_func(
            q, k, v, cu_q, cu_k, 9, 20, return_attn_probs=True, block_table=table
        )

    run = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    out, lse, _ = run(q, *pages, offsets(9), offsets(20), torch.tensor([[0, 1]]))
    assert_exact(out.detach(), lse.detach(), q.detach(), *pages.flatten(1, 2)[:, :20], {})
    with pytest.raises(anyattn.UnsupportedError, match="no backward pass with block_table"):
        out.sum().backward()


@pytest.mark.parametrize("placement", ["block_table", "cache_batch_idx"])
def test_filler_requests_may_share_a_scratch_page(placement):
    (q, k, v), caches = torch.randn(3, 4, 2, 2, 8), torch.randn(2, 3, 16, 2, 8)
    expected, rows = caches.clone(), torch.tensor([0, 2, 0, 0])
    options = {placement: rows[:, None] if placement == "block_table" else rows}
    out, lse = flash.flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        cache_seqlens=torch.tensor([0, 5, 0, 1]),
        return_softmax_lse=True,
        **options,
    )
    new = torch.stack([k, v])
    expected[:, 2, 5:7], expected[:, 0, 0], expected[:, 0, 1:3] = new[:, 1], new[:, 2, 0], new[:, 3]
    assert torch.equal(caches, expected)
    assert_exact(out[1], lse[1], q[1], *expected[:, 2, :7], {})
