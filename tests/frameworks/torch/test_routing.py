"""What autograd is told, what it is refused, and what may change between the two passes."""

import gc
import weakref

import numpy as np
import pytest
from training.oracle import assert_same, gradients, learned, qkv, torch

import anyattn


def tensors(**changes):
    return dict(zip("qkv", qkv(4, 9, batch=2, heads=2, **changes), strict=True))


def refused(cause):
    return pytest.raises(anyattn.UnsupportedError, match=cause)


@pytest.mark.parametrize("learns", [False, True], ids=["alone", "beside q"])
@pytest.mark.parametrize("name", ["q_scale", "k_scale", "v_scale", "softcap", "dropout_p"])
def test_options_that_have_no_gradient(name, learns):
    call = {name: x.requires_grad_(learns) for name, x in tensors().items()}
    call[name] = torch.full((), 0.5, requires_grad=True)
    with refused(f"^{name} requires gradients"):
        anyattn.attention(**call)


def test_pages():
    pages = torch.randn(4, 3, 2, 8)
    with refused("^paged_attention has no gradients"):
        anyattn.paged_attention(tensors()["q"], pages, pages, [[0, 1], [2, 3]], [5, 6])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_quantised_storage(dtype):
    call = tensors()
    with refused("quantised"):
        anyattn.attention(**call | {"k": call["k"].detach().to(dtype)}, k_scale=0.1)


def test_out():
    with refused("^out cannot be used with gradients"):
        anyattn.attention(**tensors(), out=torch.empty(2, 2, 4, 8))


def test_a_result_that_is_not_a_tensor_cannot_carry_gradients():
    call = tensors()
    with refused("^k requires gradients"):
        anyattn.attention(**call | {"q": call["q"].detach().numpy()})


@pytest.mark.parametrize(
    "change",
    [
        {"k": torch.zeros(2, 2, 8, 8)},
        {"v": torch.zeros(8)},
        {"v": None},
        {"mask": torch.zeros(5, 9)},
        {"mask": [True]},
        {"bias": "none"},
        {"window": (-1, 0)},
        {"window": 3},
        {"kv_lengths": [1, 10]},
        {"kv_lengths": [1.5, 2]},
        {"q_offset": 2**70},
        {"scale": float("inf")},
        {"causal": "yes"},
        {"layout": "sbhd"},
        {"out_dtype": torch.int32},
        {"backend": "abacus"},
        {"tiles": (8, 8)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_arguments_raise_as_they_do_without_gradients(change):
    call = tensors() | change
    with torch.no_grad(), pytest.raises(anyattn.InputError) as expected:
        anyattn.attention(**call)
    with pytest.raises(anyattn.InputError) as raised:
        anyattn.attention(**call)
    assert str(raised.value) == str(expected.value)


def test_arguments_of_other_types():
    call = tensors()
    usual = {"scale": 0.5, "causal": True, "window": (3, None), "q_offset": 2, "sinks": [1.0, 2.0]}
    others = {
        "scale": torch.tensor(0.5),
        "causal": np.True_,
        "window": [np.int32(3), 2**80],
        "q_offset": np.array([2, 2], np.uint8),
        "sinks": np.array([1.0, 2.0]),
        "out_dtype": np.float32,
        "k": call["k"].detach().numpy(),
    }
    expected = gradients(anyattn.attention(**call, **usual), call)
    del expected["k"]
    assert_same(gradients(anyattn.attention(**call | others), call | others), expected)


def test_explain_takes_tensors_that_need_gradients():
    assert anyattn.explain(**tensors()).backend == "cpu"


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "kv_lengths", "table", "result"])
def test_a_tensor_changed_in_place_is_noticed(name):
    call = tensors() | {"mask": torch.ones(4, 9).bool(), "kv_lengths": torch.tensor([9, 5])}
    table = torch.ones(9)
    result = anyattn.attention(**call, score_mod=lambda s, b, h, i, j: s * table[j])
    (call | {"table": table, "result": result})[name].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_arrays_and_lists_changed_in_place_are_harmless():
    mask, table, lengths, offsets = (
        np.ones((4, 9), bool),
        np.ones(9, "f4"),
        np.array([9, 5]),
        [1, 2],
    )
    call = tensors() | {"mask": mask, "kv_lengths": lengths, "q_offset": offsets, "causal": True}
    call["score_mod"] = lambda s, b, h, i, j: s * anyattn.table(table)[j]
    expected = gradients(anyattn.attention(**call), call)
    result = anyattn.attention(**call)
    mask[:, ::2], table[:], lengths[:], offsets[:] = False, 3, 1, [5, 5]
    assert_same(gradients(result, call), expected)


@pytest.mark.parametrize("goes_back", [False, True])
def test_nothing_outlives_the_graph(goes_back):
    call = tensors()
    anyattn.attention(**call).sum().backward()  # Imports leave cycles that hold their callers.
    gc.disable()
    try:
        k = call["k"] * 2
        loss = anyattn.attention(call["q"], k, call["v"]).sum()
        storage = weakref.ref(k.untyped_storage())
        del k
        assert storage() is not None
        if goes_back:
            loss.backward()
        else:
            del loss
        assert storage() is None
    finally:
        gc.enable()


def test_saved_tensors_may_be_moved_by_hooks():
    call = tensors() | {"bias": learned(4, 9)}
    expected = gradients(anyattn.attention(**call), call)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        result = anyattn.attention(**call)
    assert_same(gradients(result, call), expected)


class TestAutocast:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
    def test_casts_q_k_and_v(self, dtype):
        call = tensors()
        expected = anyattn.attention(*(x.to(dtype) for x in call.values()))
        with torch.autocast("cpu", dtype):
            out = anyattn.attention(call["q"].to(dtype), call["k"], call["v"])
            with torch.no_grad():
                torch.testing.assert_close(anyattn.attention(**call), expected)
        assert torch.equal(out, expected)
        assert_same(gradients(out, call), gradients(expected, call))

    def test_leaves_the_mask_and_lse_in_full_precision(self):
        mask = torch.full((4, 9), torch.finfo(torch.float32).min)
        with torch.autocast("cpu", torch.bfloat16):
            _, lse = anyattn.attention(**tensors(), mask=mask, return_lse=True)
        assert lse.dtype == torch.float32
        assert lse.isfinite().all()

    def test_leaves_float64_arrays_and_out_alone(self):
        q, k, v = (x.detach() for x in tensors().values())
        with torch.autocast("cpu", torch.bfloat16):
            assert anyattn.attention(q.double(), k, v).dtype == torch.float64
            assert anyattn.attention(q, k.numpy(), v).dtype == torch.float32
            assert anyattn.attention(q, k, v, out=torch.empty_like(q)).dtype == torch.float32


def test_explain_names_the_kernel_that_a_training_call_uses():
    tensors = qkv(1, 40)
    assert anyattn.explain(*tensors).kernel == "prefill"
    with torch.no_grad():
        assert anyattn.explain(*tensors).kernel == "decode"


def test_explain_knows_that_a_learned_table_makes_a_training_call():
    q, k, learned = torch.ones(2, 1, 8), torch.ones(2, 9, 8), torch.ones(9, requires_grad=True)
    options = {"score_mod": lambda score, b, h, q_idx, kv_idx: score + learned[kv_idx]}
    assert anyattn.explain(q, k, k, **options).kernel == "prefill"
    with torch.no_grad():
        assert anyattn.explain(q, k, k, **options).kernel == "decode"


def test_explain_follows_autocast():
    q, k = torch.ones(2, 1, 8, dtype=torch.float16), torch.ones(2, 9, 8)
    with torch.autocast("cpu"):
        assert anyattn.attention(q, k, k).dtype == torch.bfloat16
        assert anyattn.explain(q, k, k) == anyattn.explain(q.bfloat16(), *[k.bfloat16()] * 2)
