"""The operator, under PyTorch's own checks, compilers and tracers."""

import pytest
from optional import require, require_program
from processes import run_isolated
from training.oracle import learned, qkv, torch

import anyattn

checkpoint = require("torch.utils.checkpoint").checkpoint
TorchDispatchMode = require("torch.utils._python_dispatch").TorchDispatchMode
compiles_once = require("torch._dynamo").config.patch(error_on_recompile=True)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, tmp_path_factory):
    # A cached graph would hide a change to the operator's formulas.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch.compiler.reset()


@pytest.fixture(params=["aot_eager", "inductor"])
def compiler(request):
    if request.param == "inductor":
        require_program("g++")
    return request.param


def whole_graph(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


def results_and_gradients(function, *arguments):
    results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    leaves = [x for x in arguments if getattr(x, "requires_grad", False)]
    return results, torch.autograd.grad(sum(x.sin().sum() for x in results), leaves)


def assert_like_eager(compiled, function, *arguments):
    torch.testing.assert_close(
        results_and_gradients(compiled, *arguments), results_and_gradients(function, *arguments)
    )


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "anyattn":
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


CALLS = {
    "plain": lambda: anyattn.attention(*qkv(5, 9, batch=2, heads=4, kv_heads=2), causal=True),
    "bshd": lambda: anyattn.attention(
        *learned(3, 2, 5, 4, 8, dtype=torch.bfloat16), layout="bshd", window=(2, 0)
    ),
    "options": lambda: anyattn.attention(
        *qkv(5, 9, heads=2), bias=learned(5, 9), sinks=learned(2), dropout_p=0.3, kv_lengths=[7]
    ),
    "padded": lambda: anyattn.attention(*qkv(5, 9, batch=2), q_lengths=[2, 5], causal=True),
    "function": lambda: anyattn.attention(
        *qkv(5, 9), score_mod=lambda s, b, h, i, j: s * torch.ones(9)[j]
    ),
    "varlen": lambda: anyattn.varlen_attention(*learned(3, 9, 2, 8), [0, 4, 9], [0, 2, 9]),
}


def test_q_lengths_stay_in_one_graph():
    def padded(q, k, v, lengths):
        return anyattn.attention(q, k, v, causal=True, q_lengths=lengths, kv_lengths=lengths)

    arguments = (*qkv(9, 9, batch=2), torch.tensor([9, 4]))
    assert_like_eager(whole_graph(padded), padded, *arguments)
    assert not whole_graph(padded)(*arguments)[1, :, 4:].any()


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name):
    with Recorder() as recorder:
        CALLS[name]().sum().backward()
    (forward, inputs), (backward, saved) = recorder.calls
    learning = [
        x.detach().requires_grad_(x.is_floating_point()) if isinstance(x, torch.Tensor) else x
        for x in inputs
    ]
    torch.library.opcheck(forward, learning)
    torch.library.opcheck(backward, [x.detach() if torch.is_tensor(x) else x for x in saved])


@torch.no_grad()
def test_plain_inference_goes_past_the_operator_unless_a_mode_watches(monkeypatch):
    with Recorder() as recorder:
        watched = CALLS["plain"]()
    assert len(recorder.calls) == 1
    monkeypatch.delattr("anyattn._frameworks.torch.operators.attention")
    torch.manual_seed(0)
    torch.testing.assert_close(CALLS["plain"](), watched)


@compiles_once
def test_one_graph_trains_at_every_length(compiler):
    def layer(q, k, v, bias, sinks):
        keys = k.shape[2]
        out, lse = anyattn.attention(
            q * 2,
            k,
            v,
            scale=q.shape[3] ** -0.25,
            bias=bias,
            sinks=sinks,
            window=(keys // 2, None),
            q_offset=keys - 3,
            kv_lengths=[keys, keys - 1],
            return_lse=True,
        )
        return out + 1, lse

    compiled = whole_graph(layer, compiler)
    for queries, keys in [(5, 9), (30, 70), (101, 17)]:
        tensors = qkv(queries, keys, batch=2, heads=6, kv_heads=3)
        assert_like_eager(compiled, layer, *tensors, learned(queries, keys), learned(6))


@compiles_once
def test_one_graph_decodes_at_every_length(compiler):
    def layer(q, k, v):
        return anyattn.attention(q, k, v, causal=True, layout="bshd") * 2

    compiled = whole_graph(layer, compiler)
    with torch.no_grad():
        for keys in (5, 6, 300):
            tensors = [torch.randn(3, length, 2, 8) for length in (1, keys, keys)]
            assert torch.equal(compiled(*tensors), layer(*tensors))


def test_varlen():
    def layer(x, offsets):
        return anyattn.varlen_attention(*x, offsets, offsets, causal=True, return_lse=True)

    compiled = whole_graph(layer)
    for offsets in ([0, 4, 4, 9], [0, 1, 20, 21, 30, 70]):
        assert_like_eager(compiled, layer, learned(3, offsets[-1], 2, 8), torch.tensor(offsets))


def test_quantised_pages():
    def layer(q, pages, table, lengths):
        return anyattn.paged_attention(q, pages, pages, table, lengths, k_scale=0.1, v_scale=0.2)

    pages = torch.randint(-20, 20, (4, 3, 2, 8), dtype=torch.int8)
    call = torch.randn(2, 2, 1, 8), pages, torch.tensor([[0, 3], [2, 1]]), torch.tensor([5, 6])
    assert torch.equal(whole_graph(layer)(*call), layer(*call))


def test_merge():
    def layer(q, k, v):
        parts = [anyattn.attention(q, *part, return_lse=True) for part in [(k, v), (v, k)]]
        return anyattn.merge([out for out, _ in parts], [lse for _, lse in parts])

    assert_like_eager(whole_graph(layer), layer, *qkv(5, 12, heads=2))


def test_autocast():
    def layer(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return anyattn.attention(q, k, v)

    assert_like_eager(whole_graph(layer), layer, *qkv(5, 9))


def test_given_seeds():
    def layer(q, k, v, seed):
        return anyattn.attention(q, k, v, dropout_p=0.5, seed=seed)

    compiled = whole_graph(layer)
    for seed in (5, 6, -7, 2**64 - 1):
        assert_like_eager(compiled, layer, *qkv(5, 9), seed)


@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_dropout_is_fresh_on_every_call_and_replayed_for_the_gradient(compiler, use_reentrant):
    def attend(q, k, v):
        return torch.stack([anyattn.attention(q, k, v, dropout_p=0.5) for _ in range(2)])

    def layer(*tensors):
        if use_reentrant is None:
            return attend(*tensors)
        return checkpoint(attend, *tensors, use_reentrant=use_reentrant)

    def weights():
        """With the identity for values, the result is the weights, and they give v's gradient."""
        v = torch.eye(8, requires_grad=True)
        out = compiled(q, k, v)
        upstream = torch.randn_like(out)
        out.backward(upstream)
        torch.testing.assert_close(v.grad, (out.mT @ upstream).sum(0))
        return out

    q, k, compiled = learned(30, 8), learned(8, 8), whole_graph(layer, compiler)
    torch.manual_seed(1)
    first, second = weights(), weights()
    assert not torch.equal(*first)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(weights(), first)


@pytest.mark.filterwarnings("error:Dynamo detected a call")
def test_ready_made_masks_may_be_made_while_compiling():
    ids = torch.arange(9) // 4

    def layer(q, k, v):
        mask = anyattn.masks.sliding_window(2) & anyattn.masks.documents(ids)
        return anyattn.attention(q * 2, k, v, mask_mod=mask) + 1

    compiled = torch.compile(layer, backend="eager")
    for first in (0, 1):
        ids[3] = first
        assert_like_eager(compiled, layer, *qkv(5, 9))


def test_functions_run_with_their_current_values():
    table, captured = torch.ones(9), {"gain": 1.0}

    def layer(q, k, v):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score * table[kv_idx] * captured["gain"]

        return anyattn.attention(q * 2, k, v, score_mod=score_mod) + 1

    compiled = torch.compile(layer, backend="aot_eager")
    for gain in (1.0, 0.5):
        captured["gain"] = gain
        table.uniform_()
        assert_like_eager(compiled, layer, *qkv(5, 9))


def test_errors_keep_their_types():
    compiled, (q, k, v) = torch.compile(anyattn.attention, backend="aot_eager"), qkv(5, 9)
    with pytest.raises(anyattn.InputError, match="same length"):
        compiled(q, k, learned(1, 1, 7, 8))
    with pytest.raises(anyattn.UnsupportedError, match=r"^q_scale requires gradients"):
        compiled(q, k, v, q_scale=learned(1))


def compile_before_any_other_call():
    def layer(q, k, v):
        return anyattn.merge(*zip(anyattn.attention(q, k, v, return_lse=True), strict=True))

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_like_eager(compiled, layer, *qkv(5, 9))


def test_compiling_as_the_first_use_in_a_process():
    run_isolated(compile_before_any_other_call)


class Layer(torch.nn.Module):
    def forward(self, x):
        return anyattn.attention(x, x, x, causal=True, window=(x.shape[1] - 2, None))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    dynamic = [{1: torch.export.Dim.DYNAMIC}]
    example = (torch.randn(2, 5, 8),)
    exported = torch.export.export(Layer(), example, dynamic_shapes=dynamic, strict=strict).module()
    x = torch.randn(2, 30, 8)
    assert torch.equal(exported(x), Layer()(x))
    with pytest.raises(anyattn.UnsupportedError, match="trace it again"):
        exported(x.requires_grad_()).sum().backward()


def test_a_program_exported_with_gradients_trains():
    exported = torch.export.export(Layer(), (learned(2, 5, 8),)).module()
    assert_like_eager(exported, Layer(), learned(2, 5, 8))


def test_fake_tensors():
    with torch._subclasses.FakeTensorMode():
        q, k, v = qkv(5, 9, batch=2, heads=4, kv_heads=2, value_size=3, dtype=torch.bfloat16)
        out, lse = anyattn.attention(q, k, v, return_lse=True)
        out.sum().backward()
    assert (out.shape, out.dtype) == ((2, 4, 5, 3), torch.bfloat16)
    assert (lse.shape, lse.dtype) == ((2, 4, 5), torch.float32)
    assert k.grad.shape == k.shape


@pytest.mark.parametrize("name", ["plain", "options", "function"])
def test_eager_training_needs_no_operator(name, monkeypatch):
    from anyattn._frameworks.torch import operators

    monkeypatch.setattr(operators, "attention", None)
    monkeypatch.setattr(operators, "attention_backward", None)
    CALLS[name]().sum().backward()


@pytest.mark.parametrize("options", [{"dropout_p": 0.5}, {"scale": 0.3, "causal": True}], ids=str)
def test_a_mode_may_watch_only_the_backward_pass_of_a_checkpoint(options):
    tensors = qkv(5, 9)
    out = checkpoint(anyattn.attention, *tensors, **options, use_reentrant=False)
    with Recorder() as recorder:
        actual = torch.autograd.grad(out.sum(), tensors, retain_graph=True)
    names = [operator.name() for operator, _ in recorder.calls]
    assert names == ["anyattn::attention", "anyattn::attention_backward"]
    assert all(map(torch.equal, actual, torch.autograd.grad(out.sum(), tensors)))


def test_the_profiler_sees_the_operators():
    with torch.autograd.profiler.profile() as profile:
        CALLS["plain"]().sum().backward()
    names = {event.name for event in profile.function_events}
    assert {"anyattn::attention", "anyattn::attention_backward"} <= names


@pytest.mark.parametrize("has_options", [False, True])
def test_compiled_autograd_records_the_operator(has_options):
    graphs, tensors, table = [], qkv(5, 9), torch.rand(9)
    options = {"window": (3, None), "score_mod": lambda s, b, h, i, j: s * table[j]}

    def loss():
        return anyattn.attention(*tensors, **options if has_options else {}).sum()

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=record, fullgraph=True)):
        loss().backward()
    assert "anyattn.attention_backward" in "".join(graphs)
    assert all(map(torch.equal, [x.grad for x in tensors], torch.autograd.grad(loss(), tensors)))


def test_the_backward_operator_checks_its_residuals_when_warm():
    with Recorder() as recorder:
        CALLS["plain"]().sum().backward()
    backward, saved = recorder.calls[1]
    for place, name in enumerate(("out", "stats", "grad_out")):
        short = [x[:, :, :2] if at == place else x for at, x in enumerate(saved)]
        with torch.no_grad(), pytest.raises(anyattn.InputError, match=f"^{name} must be"):
            backward(*short)
