"""The rotary functions against products of complex numbers in float64."""

import pytest
from optional import require

import anyattn

torch = require("torch")
rotary = require("anyattn.integrations.flash_attn.layers.rotary")

ANGLES = torch.arange(20.0).double()[:, None] * 100.0 ** (-torch.arange(3.0).double() / 3)
TABLES = ANGLES.cos().float(), ANGLES.sin().float()
STARTS = torch.tensor([0, 9])
POSITIONS = STARTS[:, None] + torch.arange(5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def turned(x, positions, interleaved=False, lengths=1):
    pairs = torch.tensor([[0, 1], [2, 3], [4, 5]] if interleaved else [[0, 3], [1, 4], [2, 5]])
    numbers = torch.view_as_complex(x.double()[..., pairs].contiguous())
    turns = ((1j * ANGLES).exp() * lengths)[positions].unsqueeze(-2)
    result = x.clone()
    result[..., pairs] = torch.view_as_real(numbers * turns).to(x.dtype)
    return result


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", ["no", "a result", "a view from unbind"])
def test_results_and_gradients(interleaved, inplace):
    leaf, weights = torch.randn(2, 5, 3, 8, requires_grad=True), torch.randn(2, 5, 3, 8)
    x = leaf[None].clone().unbind()[0] if "view" in inplace else leaf.clone()
    out = rotary.apply_rotary_emb(x, *TABLES, interleaved, inplace != "no", STARTS)
    rows = [table[POSITIONS] for table in TABLES]
    results = out, rotary.apply_rotary_emb_torch(leaf, *rows, interleaved)
    expected = turned(leaf, POSITIONS, interleaved)
    torch.testing.assert_close(results, (expected,) * 2)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaf, weights) for y in (out, expected)))
    assert torch.equal(x, leaf if inplace == "no" else out)


def test_packed_sequences_and_the_way_back():
    x, cu = torch.randn(9, 3, 8), torch.tensor([0, 2, 2, 7], dtype=torch.int32)
    options = {"seqlen_offsets": torch.tensor([4, 99, 1]), "cu_seqlens": cu, "max_seqlen": 5}
    out = rotary.apply_rotary_emb(x, *TABLES, **options)
    torch.testing.assert_close(out, turned(x, [4, 5, 1, 2, 3, 4, 5, 0, 0]))
    torch.testing.assert_close(rotary.apply_rotary(out, *TABLES, conjugate=True, **options), x)


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("form", ["stacked", "side by side", "apart"])
def test_the_module(form, scale_base):
    layer = rotary.RotaryEmbedding(6, base=100, scale_base=scale_base)
    q, k, v = torch.randn(3, 2, 5, 2, 8)
    steps = (torch.arange(20.0)[:, None] - 7) / (scale_base or torch.inf)
    decay = ((torch.tensor([0, 2, 4]) + 2.4) / 8.4) ** steps
    parts = turned(q, POSITIONS, lengths=decay), turned(k, POSITIONS, lengths=1 / decay), v
    layer(torch.zeros(1, 2, 3, 1, 8))  # The tables must then grow.
    if form == "apart":
        layer(q, kv := torch.stack((k, v), 2), STARTS)
        torch.testing.assert_close((q, *kv.unbind(2)), parts)
    else:
        join = torch.stack if form == "stacked" else torch.cat
        qkv = join((q, k, v), 2)
        assert layer(qkv, seqlen_offset=STARTS, num_heads_q=2) is qkv
        torch.testing.assert_close(qkv, join(parts, 2))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"seqlen_offsets": 16}, "position 20"),
        ({"seqlen_offsets": -STARTS}, "position -9"),
        ({"seqlen_offsets": STARTS[:1]}, "one for each sequence"),
        ({"cos": torch.ones(20, 5), "sin": torch.ones(20, 5)}, "half of headdim"),
    ],
)
def test_a_refused_call_writes_nothing(changes, cause):
    x, tables = torch.ones(2, 5, 3, 8), {"cos": TABLES[0], "sin": TABLES[1]}
    with pytest.raises(anyattn.InputError, match=cause):
        rotary.apply_rotary_emb(x, inplace=True, **tables | changes)
    assert (x == 1).all()
