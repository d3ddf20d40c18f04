import numpy as np
import pytest
from optional import require
from support import FLOATING, assert_accurate, exact_attention, random_mask, random_qkv

import anyattn

torch = require("torch")


def to_torch(array):
    return torch.tensor(array.astype(np.float64)).to(getattr(torch, array.dtype.name))


def to_numpy(tensor):
    return tensor.detach().double().numpy().astype(str(tensor.dtype).removeprefix("torch."))


def tensors(dtype="float32"):
    return [to_torch(x) for x in random_qkv(4, 9, batch=2, heads=2, dtype=dtype)]


def assert_right(out, q, k, v, **options):
    assert type(out) is torch.Tensor
    assert_accurate(to_numpy(out), exact_attention(*map(to_numpy, (q, k, v)), **options)[0])


def self_attention(x):
    return anyattn.attention(x, x, x)


@pytest.mark.parametrize("dtype", FLOATING)
def test_dtypes(dtype):
    q, k, v = tensors(dtype)
    out, lse = anyattn.attention(q, k, v, return_lse=True)
    assert (out.dtype, lse.dtype) == (q.dtype, torch.promote_types(q.dtype, torch.float32))
    assert_right(out, q, k, v)


def test_options_as_tensors():
    q, k, v = tensors()
    options = {
        "mask": random_mask((4, 9)),
        "kv_lengths": np.array([9, 5], np.int32),
        "q_offset": np.array(2),
        "scale": np.array(0.25),
    }
    out = anyattn.attention(q, k, v, causal=True, **{n: to_torch(x) for n, x in options.items()})
    assert_right(out, q, k, v, causal=True, **options)


def test_out_dtype_as_a_torch_dtype():
    assert anyattn.attention(*tensors(), out_dtype=torch.bfloat16).dtype == torch.bfloat16


def test_views():
    q, k, v = tensors()
    q, k, v = q.transpose(0, 1), k[:1, :, 1::2].expand(2, -1, -1, -1), v[:, :, 5:]
    assert_right(anyattn.attention(q, k, v), q, k, v)


def test_a_lazily_negated_view_is_read_with_its_sign():
    q, k, v = tensors()
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    assert_right(anyattn.attention(q, k, negated), q, k, -v)
    with pytest.raises(anyattn.InputError, match=r"^out is a lazily negated view"):
        anyattn.attention(q, k, v, out=negated[:, :, :4])


def test_empty_tensors():
    q, k, v = tensors()
    assert anyattn.attention(torch.empty(2, 2, 0, 8), k, v).shape == (2, 2, 0, 8)
    assert not anyattn.attention(q, *torch.empty(2, 2, 2, 0, 8)).any()


def test_the_result_is_of_the_kind_of_q():
    q, k, v = tensors()
    assert_right(anyattn.attention(q, k.numpy(), v.numpy()), q, k, v)
    assert type(anyattn.attention(q.numpy(), k, v)) is np.ndarray


def test_the_default_device_does_not_move_the_result():
    q, k, v = tensors()
    with torch.device("meta"):
        out = anyattn.attention(q, k, v)
    assert_right(out, q, k, v)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_without_gradients(mode):
    q, k, v = map(torch.nn.Parameter, tensors())
    with mode():
        out = anyattn.attention(q, k, v)
        into = anyattn.attention(q, k, v, out=torch.empty_like(q))
    assert not out.requires_grad
    assert_right(out, q, k, v)
    assert_right(into, q, k, v)


def test_an_out_that_needs_gradients_is_refused():
    q, k, v = tensors()
    with pytest.raises(anyattn.UnsupportedError, match=r"^out cannot be used with gradients"):
        anyattn.attention(q, k, v, out=torch.zeros_like(q, requires_grad=True))


def test_autograd_notices_that_out_was_overwritten():
    q, k, v = tensors()
    out = torch.ones_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * out).sum()
    assert anyattn.attention(q, k, v, out=out) is out
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_not_overlap_an_input_of_another_framework():
    q, k, v = tensors()
    with pytest.raises(anyattn.InputError, match=r"^out overlaps q"):
        anyattn.attention(q, k, v, out=q.numpy())


def test_meta_tensors():
    q, k, v = tensors()
    assert anyattn.attention(q.to("meta"), k.to("meta"), v.to("meta")).is_meta
    with pytest.raises(anyattn.InputError, match=r"^v is on device meta"):
        anyattn.attention(q, k, v.to("meta"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    ],
    ids=["coo", "csr", "nested", "jagged"],
)
def test_tensors_that_are_not_dense(convert):
    q, k, v = tensors()
    with pytest.raises(anyattn.InputError, match=r"^k must be a dense tensor"):
        anyattn.attention(q, convert(k), v)


def test_a_view_of_freed_storage():
    """Sharded training frees a parameter's storage and keeps the tensor."""
    q, k, v = tensors()
    view = k[:, :, 1:]
    k.untyped_storage().resize_(0)
    with pytest.raises(anyattn.UnsupportedError, match=r"^k is a tensor with no memory"):
        anyattn.attention(q, view, v[:, :, 1:])


@pytest.mark.parametrize("name", ["q", "k", "mask", "kv_lengths", "out"])
def test_shrunk_storage_is_refused_unless_it_still_holds_the_tensor(name):
    call = dict(zip("qkv", tensors(), strict=True))
    call |= {"mask": torch.randn(call["k"].shape[2]), "kv_lengths": torch.tensor(3)}
    expected = anyattn.attention(**call)
    given = (call | {"out": expected})[name]
    longer = torch.cat([given.flatten()] * 3)
    call[name] = longer[given.numel() : 2 * given.numel()].view(given.shape)
    longer.untyped_storage().resize_(2 * given.nbytes)
    for _ in ("cold", "warm"):
        assert torch.equal(anyattn.attention(**call), expected)
    longer.untyped_storage().resize_(2 * given.nbytes - 1)
    with pytest.raises(anyattn.InputError, match=f"^{name} reaches .* has been shrunk"):
        anyattn.attention(**call)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fake_tensors_give_a_fake_result():
    q, k, v = tensors()
    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    assert anyattn.attention(q, k, mode.from_tensor(v)).fake_mode is mode
    with mode:
        assert anyattn.attention(q, k, v).fake_mode is mode


def test_functionalize_is_refused():
    with pytest.raises(anyattn.UnsupportedError, match=r"^q "):
        torch.func.functionalize(self_attention)(tensors()[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace_is_refused():
    for x in (tensors()[0], tensors()[0].requires_grad_()):
        with pytest.raises(anyattn.UnsupportedError, match=r"^q is being traced"):
            torch.jit.trace(self_attention, x)


def test_make_fx_records_the_kernel():
    make_fx = require("torch.fx.experimental.proxy_tensor").make_fx
    x = tensors()[0]
    assert torch.equal(make_fx(self_attention)(x)(x * 2), self_attention(x * 2))

    def masked(x):
        return anyattn.attention(x, x, x, mask_mod=lambda b, h, i, j: i > j)

    assert torch.equal(make_fx(masked)(x)(x * 2), masked(x * 2))


def test_out_and_a_table_under_a_mode_that_only_watches():
    (q, k, v), gain = tensors(), torch.rand(99)
    options = {"score_mod": lambda s, b, h, i, j: s * gain[j]}
    expected = anyattn.attention(q, k, v, **options)
    with require("torch.utils.flop_counter").FlopCounterMode(display=False):
        out = anyattn.attention(q, k, v, out=torch.empty_like(expected), **options)
    assert torch.equal(out, expected)


def test_a_dispatch_mode_that_only_watches_is_allowed():
    q, k, v = tensors()
    with require("torch.utils.flop_counter").FlopCounterMode(display=False):
        out = anyattn.attention(q, k, v)
    assert_right(out, q, k, v)


def test_torch_compile_runs_a_call_with_arrays_between_two_graphs():
    graphs, lengths = [], np.array([4, 2])

    def record(graph, example_inputs):
        graphs.append(graph)
        return graph

    def layer(x):
        return anyattn.attention(x * 2, x + 1, x - 1, causal=True, q_lengths=lengths) + 1

    compiled = torch.compile(layer, backend=record)
    for x in (tensors()[0], tensors()[0] * 3):
        assert torch.equal(compiled(x), layer(x))
    assert len(graphs) == 2
    for length in range(5, 17):
        x = to_torch(random_qkv(length, 0, batch=2)[0])
        assert torch.equal(compiled(x), layer(x))


def test_torch_compile_sees_what_was_written_to_out():
    def layer(x):
        out = torch.zeros_like(x)
        anyattn.attention(x, x, x, out=out)
        return out + 1

    x = tensors()[0]
    assert torch.equal(torch.compile(layer, backend="aot_eager")(x), self_attention(x) + 1)
