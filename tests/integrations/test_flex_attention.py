"""The FlexAttention drop-in, against dense attention and PyTorch's own meaning of a mask."""

import math
import runpy
import sys
from pathlib import Path

import pytest
from optional import require
from training.oracle import exact_attention, learned, qkv, torch

import anyattn

flex = require("anyattn.integrations.flex_attention")
theirs = require("torch.nn.attention.flex_attention")

EXAMPLE = Path(__file__).parents[2] / "examples" / "learned_bias.py"


@pytest.fixture(autouse=True)
def seeded_generator():
    torch.manual_seed(0)


def window(b, h, i, j):
    return (j <= i) & (i - j < 40 + 30 * h)


def assert_like_dense(out, leaves, q, k, v, **options):
    exact = exact_attention(q.double(), k.double(), v.double(), **options)[0].float()
    torch.testing.assert_close(out, exact)
    found, expected = (torch.autograd.grad(it.square().sum(), leaves) for it in (out, exact))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_signatures_are_pytorchs():
    inspect = require("inspect")
    for name in ("flex_attention", "create_block_mask"):
        ours, original = (inspect.signature(getattr(it, name)).parameters for it in (flex, theirs))
        defaults = [[(it.name, it.default) for it in each.values()] for each in (ours, original)]
        assert defaults[0] == defaults[1]
    assert {*theirs.__all__} <= {*flex.__all__}


@pytest.mark.parametrize("maker", [flex, theirs], ids=["our mask", "PyTorch's mask"])
@pytest.mark.parametrize("size", [16, (24, 40), 128])
def test_training_with_a_learned_bias(maker, size):
    tensors, table = qkv(150, 170, batch=2, heads=4, kv_heads=2), learned(4, 170)

    def score_mod(score, b, h, i, j):
        return score + table[h, i - j]

    blocks = maker.create_block_mask(window, None, 4, 150, 170, "cpu", size)
    out = flex.flex_attention(*tensors, score_mod, blocks, 0.3, enable_gqa=True)
    options = {"score_mod": score_mod, "mask_mod": window, "scale": 0.3}
    assert_like_dense(out, [*tensors, table], *tensors, **options)


@pytest.mark.parametrize("size", [4, 16, 32])
def test_only_listed_blocks_are_seen_and_the_function_acts_on_partial_ones(size):
    blocks = -(-150 // size)
    order = torch.rand(2, 1, blocks, blocks).argsort().int()
    counts, full_counts = torch.randint(3, (2, 2, 1, blocks), dtype=torch.int32)
    lists = counts, order, full_counts, order.flip(-1)
    block_mask = flex.BlockMask.from_kv_blocks(*lists, size, window, (150, 150))
    tensors = qkv(150, 150, batch=2, heads=2)
    for _ in range(2):
        places = order.argsort().repeat_interleave(size, 2).repeat_interleave(size, 3)
        partial, full = (it.repeat_interleave(size, 2)[..., None] for it in (counts, full_counts))
        partial, full = (it[..., :150, :150] for it in (places < partial, places >= blocks - full))
        mask = full | partial & flex.create_mask(window, 2, 2, 150, 150, "cpu")
        out = flex.flex_attention(*tensors, block_mask=block_mask)
        assert_like_dense(out, tensors, *tensors, mask=mask)
        counts.clamp_(max=1)


def test_our_mask_is_lazy_and_then_the_same_as_pytorchs():
    huge = flex.create_block_mask(window, 64, 64, 10**8, 10**8).to("cpu")
    assert huge.shape == (64, 64, 10**8, 10**8)
    ours, original = (
        it.create_block_mask(window, 2, 2, 150, 99, "cpu", 16) for it in (flex, theirs)
    )
    assert ours.sparsity() == original.sparsity()
    torch.testing.assert_close(ours.as_tuple()[:-1], original.as_tuple()[:-1])
    assert torch.equal(ours._adjust(70, 70).to_dense(), original._adjust(70, 70).to_dense())


def test_decoding_from_a_slice_of_the_mask():
    q, k, v = (x.detach() for x in qkv(100, 100, heads=2))
    whole = flex.create_block_mask(window, None, 2, 100, 100, "cpu", 16)
    step = whole[:, :, 83 // 16]
    with pytest.raises(anyattn.InputError, match="created for the lengths"):
        flex.flex_attention(q[:, :, 83:84], k, v, block_mask=step)
    step.seq_lengths, step.mask_mod = (1, 100), lambda b, h, i, j: window(b, h, i + 83, j)
    found = flex.flex_attention(q[:, :, 83:84], k, v, block_mask=step)
    torch.testing.assert_close(found, exact_attention(q, k, v, mask_mod=window)[0][:, :, 83:84])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lse_and_max_scores(dtype):
    q, k, v = qkv(20, 30, heads=2, dtype=dtype)
    blocks = flex.create_block_mask(lambda b, h, i, j: j < i, None, None, 20, 30)
    options = {"score_mod": lambda s, b, h, i, j: s - j / 8, "block_mask": blocks}
    _, aux = flex.flex_attention(q, k, v, **options, return_aux=flex.AuxRequest(True, True))
    scores = q @ k.mT / math.sqrt(8) - torch.arange(30) / 8
    scores = scores.masked_fill(torch.ones(20, 30).triu() > 0, -math.inf)
    torch.testing.assert_close(aux, flex.AuxOutput(scores.logsumexp(3), scores.amax(3)))
    assert aux.lse.requires_grad
    assert torch.equal(flex.flex_attention(q, k, v, **options, return_lse=True)[1], aux.lse)
    assert flex.flex_attention(q, k, v, **options, return_aux=flex.AuxRequest())[1] == (None, None)


def test_max_scores_of_rows_that_a_huge_number_hides():
    lowest, wanted = torch.finfo().min, flex.AuxRequest(max_scores=True)
    _, aux = flex.flex_attention(*qkv(4, 4), lambda s, *_: s + lowest, return_aux=wanted)
    assert aux.lse is None
    assert (aux.max_scores == lowest).all()


def test_ready_made_masks_count_rows_however_they_arrive():
    tensors, causal = qkv(20, 30, heads=2), anyattn.masks.causal()
    alone, listed, joined = (
        flex.create_block_mask(it, None, None, 20, 30, "cpu", 16)
        for it in (causal, causal, flex.and_masks(causal))
    )
    assert listed.kv_num_blocks.any()
    exact = exact_attention(*tensors, mask_mod=lambda b, h, i, j: j <= i)[0]
    for blocks in (alone, listed, joined):
        torch.testing.assert_close(flex.flex_attention(*tensors, block_mask=blocks), exact)


def test_one_cache_for_the_batch_and_the_querys_layout():
    q, (_, k, v) = learned(3, 20, 2, 8).transpose(1, 2), qkv(20, 30, heads=2)
    out = flex.flex_attention(q, k, v)
    assert out.stride() == q.stride()
    assert_like_dense(out, [q, k, v], q, k, v)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("maker", [flex, theirs], ids=["our mask", "PyTorch's mask"])
def test_compiled(maker):
    torch.compiler.reset()
    tensors, gain = qkv(50, 50, heads=2), learned(2)
    mask_mod = flex.or_masks(window, flex.and_masks(flex.noop_mask, lambda b, h, i, j: j < 2))
    options = {"score_mod": lambda s, b, h, i, j: s * gain[h]}
    compiled = torch.compile(flex.flex_attention, fullgraph=True, backend="aot_eager")
    blocks = maker.create_block_mask(mask_mod, None, 2, 50, 50, "cpu", 16)
    out, _ = compiled(
        *tensors, block_mask=blocks, return_aux=flex.AuxRequest(True, True), **options
    )
    assert_like_dense(out, [*tensors, gain], *tensors, mask_mod=mask_mod, **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_call_follows_lists_that_change_later():
    torch.compiler.reset()
    tensors, blocks = qkv(20, 30, heads=2), flex.create_block_mask(window, None, 2, 20, 30, "cpu")
    compiled = torch.compile(flex.flex_attention, fullgraph=True, backend="eager")
    assert compiled(*tensors, block_mask=blocks).any()
    blocks.kv_num_blocks.zero_()
    assert not compiled(*tensors, block_mask=blocks).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"enable_gqa": False}, "enable_gqa=True"),
        ({"query": torch.ones(2, 4, 8)}, "query must be"),
        ({"key": torch.ones(1, 1, 4, 8).char()}, "key must be floating"),
        ({"block_mask": torch.ones(4, 4)}, "must be a BlockMask"),
        ({"return_lse": True, "return_aux": flex.AuxRequest()}, "not both"),
    ],
)
def test_bad_input(changes, message):
    call = dict(zip(("query", "key", "value"), qkv(4, 4, heads=2, kv_heads=1), strict=True))
    with pytest.raises(anyattn.InputError, match=message):
        flex.flex_attention(**call | {"enable_gqa": True} | changes)


def test_the_example_learns_where_to_look(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["learned_bias.py"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "largest at a distance of 5" in capsys.readouterr().out
