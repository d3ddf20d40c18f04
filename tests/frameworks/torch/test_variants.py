"""PyTorch tensors as tables, scales, boundaries and pages."""

import numpy as np
import pytest
from optional import require
from ragged import Ragged
from support import QUANTISED, assert_accurate, exact_attention, normal, random_qkv, random_stored

import anyattn

torch = require("torch")

QKV = random_qkv(4, 9, batch=2, heads=2)


def to_torch(value):
    if not isinstance(value, np.ndarray):
        return value
    return torch.tensor(value.astype(np.float64)).to(getattr(torch, value.dtype.name))


def as_tensors(call):
    return {name: to_torch(value) for name, value in call.items()}


def test_functions_written_for_flex_attention():
    flex = require("torch.nn.attention.flex_attention")
    q, k, v = map(to_torch, random_qkv(40, 40, batch=2, heads=2))
    document, relative = torch.arange(80).view(2, 40) // 17, to_torch(normal((9, 2))).T
    cap = torch.tensor(3.0)

    def score_mod(score, b, h, q_idx, kv_idx):
        return cap * torch.tanh(score / cap) + relative[h][(q_idx - kv_idx).abs().clamp(max=8)]

    mask_mod = flex.or_masks(
        flex.and_masks(
            lambda b, h, i, j: document[b, i] == document[b, j], lambda b, h, i, j: i >= j
        ),
        lambda b, h, i, j: j < 2,
    )
    indices = torch.meshgrid(*map(torch.arange, (2, 2, 40, 40)), indexing="ij")
    scores = q.double() @ k.double().mT / 8**0.5
    scores = cap * torch.tanh(scores / cap)
    scores += relative[indices[1], (indices[2] - indices[3]).abs().clamp(max=8)]
    exact = scores.masked_fill(~mask_mod(*indices), -np.inf).softmax(3) @ v.double()
    out = anyattn.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod)
    assert_accurate(out.numpy(), exact.numpy())


def test_a_tensor_that_changes_in_place_is_read_again():
    limits = torch.tensor([3, 5])

    def mask_mod(b, h, i, j):
        return j < limits[b]

    for _ in range(2):
        out = anyattn.attention(*QKV, mask_mod=mask_mod)
        assert_accurate(out, exact_attention(*QKV, kv_lengths=limits.numpy())[0])
        limits += 4


@pytest.mark.parametrize(
    "read",
    [lambda x, j: x[j], lambda x, j: anyattn.table(x)[j], lambda x, j: x[3] * j],
    ids=["directly", "through table", "as a number"],
)
def test_a_table_that_needs_gradients(read):
    learned = torch.nn.Parameter(torch.linspace(0, 1, 9))
    options = {"score_mod": lambda s, b, h, i, j: s + read(learned, j)}
    with pytest.raises(anyattn.UnsupportedError, match="gradients"):
        anyattn.attention(*QKV, **options)
    with torch.no_grad():
        out = anyattn.attention(*QKV, **options)
    bias = np.array([float(read(learned.detach(), j)) for j in range(9)])
    assert_accurate(out, exact_attention(*QKV, bias=bias)[0])


@pytest.mark.parametrize("name", ["bias", "alibi_slopes", "sinks", "q_scale", "k_scale", "softcap"])
def test_options_that_need_gradients(name):
    value = torch.ones(2 if name in ("alibi_slopes", "sinks") else (), requires_grad=True)
    with pytest.raises(anyattn.UnsupportedError, match=f"^{name} requires gradients"):
        anyattn.attention(*QKV, **{name: value})


def test_a_table_on_another_device():
    values = torch.ones(9, device="meta")
    with pytest.raises((anyattn.InputError, anyattn.UnsupportedError), match="meta"):
        anyattn.attention(*QKV, score_mod=lambda s, b, h, i, j: s + values[j])


@pytest.mark.parametrize("dtype", QUANTISED)
def test_quantised_tensors(dtype):
    x, scale = random_stored((2, 2, 4, 8), dtype, (2, 2, 4, 1))
    call = dict.fromkeys("qkv", x) | dict.fromkeys(["q_scale", "k_scale", "v_scale"], scale)
    out = anyattn.attention(**as_tensors(call))
    assert out.dtype == torch.float32
    assert_accurate(out.numpy(), exact_attention(**call)[0])


@pytest.mark.parametrize("layout", ["varlen", "paged"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "torch.compile"])
def test_packed_and_paged_tensors(layout, compiled):
    batch = Ragged.random([4, 0, 30], [70, 2, 30]).using(sinks=normal(2, "bfloat16"))
    function = getattr(anyattn, f"{layout}_attention")
    call = batch.as_varlen() if layout == "varlen" else batch.as_paged(16, packed_q=True)

    def layer(q, **others):
        out, lse = function(q + 0, **others)
        return out + 0, lse

    out, lse = (torch.compile(layer, backend="eager") if compiled else layer)(**as_tensors(call))
    for tensor, expected in zip((out, lse), function(**call), strict=True):
        assert torch.equal(tensor, torch.tensor(expected))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "torch.compile"])
def test_kv_indices_from_a_top_k(compiled):
    def layer(q, k, v):
        return anyattn.attention(q, k, v, kv_indices=(q @ k.mT).topk(3).indices)

    q, k, v = map(torch.from_numpy, QKV)
    run = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    lists = np.argsort(QKV[0] @ QKV[1].swapaxes(2, 3))[..., -3:]
    assert_accurate(run(q, k, v).numpy(), exact_attention(*QKV, kv_indices=lists)[0])


def test_kv_indices_have_no_backward_pass():
    q, k, v = map(torch.from_numpy, QKV)
    for lists in ([[1, 2]], torch.tensor([1, 2])):
        anyattn.attention(q, k, v, kv_indices=lists)
        with pytest.raises(anyattn.UnsupportedError, match="gradients with kv_indices"):
            anyattn.attention(q.clone().requires_grad_(), k, v, kv_indices=lists)
