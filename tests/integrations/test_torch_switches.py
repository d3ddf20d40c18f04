import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from optional import require

import anyattn

torch = require("torch")
nn = torch.nn
ours = anyattn.integrations.torch
install, uninstall, use_anyattn = ours.install, ours.uninstall, ours.use_anyattn
bound_early = nn.functional.scaled_dot_product_attention
X = torch.randn(2, 2, 30, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    uninstall()
    torch.set_num_threads(threads)


class OperatorNames(require("torch.utils._python_dispatch").TorchDispatchMode):
    """Sees what PyTorch really runs, whatever the counter says."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(str(func))
        return func(*args, **kwargs or {})


def assert_arrives(run, calls, **options):
    expected = run()
    with OperatorNames() as seen, use_anyattn(**options) as block:
        result = run()
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    assert (block.calls, block.missed) == (calls, 0)
    assert seen.names
    words = ("attention", "softmax", "transformer")
    assert not [name for name in seen.names if "aten" in name and any(w in name for w in words)]


@pytest.mark.parametrize(
    "function",
    [bound_early, torch.ops.aten.scaled_dot_product_attention.default],
    ids=["bound early", "operator"],
)
def test_the_function_arrives_under_any_name(function):
    assert_arrives(lambda: function(X, X, X, is_causal=True), 1)


@pytest.mark.parametrize(
    ("grad", "extras"), [(False, {}), (True, {"add_bias_kv": True, "add_zero_attn": True})]
)
def test_multihead_attention(grad, extras):
    layer = nn.MultiheadAttention(16, 2, **extras).eval()
    x, padding = torch.randn(30, 2, 16), torch.arange(30) >= torch.tensor([[30], [11]])

    def run():
        with torch.set_grad_enabled(grad):
            out = layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]
        return torch.autograd.grad(out.square().sum(), layer.in_proj_weight) if grad else out

    assert_arrives(run, 1)


@torch.no_grad()
@pytest.mark.parametrize("shape", [(30, 16), (2, 30, 16)], ids=["in Python", "fast path"])
def test_a_request_for_weights_is_reported_or_dropped(shape):
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(shape)
    with pytest.warns(UserWarning, match="need_weights=False"), use_anyattn() as block:
        result = layer(x, x, x)
    torch.testing.assert_close(result, layer(x, x, x))
    assert (block.calls, block.missed) == (0, 1)
    with use_anyattn(drop_weights=True) as block:
        torch.testing.assert_close(layer(x, x, x), (result[0], None))
    assert (block.calls, block.missed) == (1, 0)


def dropping(x):
    return bound_early(x, x, x, dropout_p=0.5)


def checkpointed(layer, reentrant=True):
    checkpoint = require("torch.utils.checkpoint").checkpoint
    return lambda x: checkpoint(layer, x, use_reentrant=reentrant)


def gradient(layer, backward=torch.Tensor.backward):
    torch.manual_seed(0)
    x = X.clone().requires_grad_()
    backward(layer(x).sum())
    return x.grad


def test_checkpointing_replays_our_dropout():
    block = use_anyattn()
    inside, expected = block(lambda loss: loss.backward()), gradient(block(dropping))
    for layer in (
        block(checkpointed(dropping)),
        block(checkpointed(checkpointed(dropping))),
        checkpointed(block(dropping)),
    ):
        assert torch.equal(gradient(layer), expected)
        assert torch.equal(gradient(layer, inside), expected)
    assert torch.equal(gradient(block(checkpointed(dropping, reentrant=False)), inside), expected)
    with pytest.warns(UserWarning, match="first ran with PyTorch"):
        assert torch.equal(gradient(checkpointed(dropping), inside), gradient(dropping))


def test_checkpoints_that_were_seeded_alike_keep_their_own_attention():
    layers = [use_anyattn()(checkpointed(dropping)), checkpointed(dropping)]
    inputs, losses = [X.clone().requires_grad_() for _ in layers], []
    for layer, x in zip(layers, inputs, strict=True):
        torch.manual_seed(0)
        losses.append(layer(x).sum())
    sum(losses).backward()
    assert torch.equal(inputs[0].grad, gradient(use_anyattn()(dropping)))
    assert torch.equal(inputs[1].grad, gradient(dropping))


def test_checkpoints_outside_the_block_stay_with_pytorch():
    block, layer = use_anyattn(), checkpointed(dropping)
    expected = gradient(lambda x: dropping(block(dropping)(dropping(x))))
    assert torch.equal(gradient(lambda x: layer(block(layer)(layer(x)))), expected)


def test_blocks_nest_and_end_on_an_exception():
    layer, x = nn.MultiheadAttention(16, 2), torch.randn(30, 16)
    with use_anyattn() as outer:
        with contextlib.suppress(KeyError), torch.device("cpu"), use_anyattn() as inner:
            layer(x, x, x, need_weights=False)
            raise KeyError
        bound_early(X, X, X)
        with pytest.raises(AssertionError, match="embedding"):
            layer(x[:, :3], x, x, need_weights=False)
    bound_early(X, X, X)
    assert (outer.calls, inner.calls) == (1, 1)


def test_only_threads_that_enter_are_redirected():
    def run():
        return bound_early(X, X, X)

    with ThreadPoolExecutor(2) as pool, use_anyattn() as block:
        pool.submit(run).result()
        assert block.calls == 0
        for future in [pool.submit(block(run)) for _ in range(6)]:
            future.result()
    assert block.calls == 6


@torch.no_grad()
def test_a_diffusers_unet():
    model = require("diffusers").UNet2DConditionModel(
        block_out_channels=(16,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=16,
    )
    image, text = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 16)
    mask = torch.arange(7) < torch.tensor([[7], [3]])
    assert_arrives(lambda: model(image, 5, text, encoder_attention_mask=mask).sample, 8)


def test_install_reaches_every_thread_until_uninstall():
    """With dropout and gradients, in a thread that was already running."""
    with ThreadPoolExecutor(1) as pool:
        stock = pool.submit(gradient, dropping).result()
        switch = install()
        result = pool.submit(gradient, dropping).result()
        with torch.inference_mode():
            bound_early(X.clone(), X.clone(), X.clone())
        with use_anyattn() as block:
            dropping(X)
        uninstall()
        assert torch.equal(pool.submit(gradient, dropping).result(), stock)
    direct = gradient(lambda x: ours.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    assert torch.equal(result, direct)
    assert not torch.equal(result, stock)
    assert (switch.calls, switch.missed, block.calls) == (2, 0, 1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("masks", ["none", "right padding", "left padding", "causal"])
@torch.no_grad()
def test_an_encoder_keeps_its_fast_path_with_our_attention_inside(masks):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    x, padding = torch.randn(3, 30, 16), torch.arange(30) >= torch.tensor([[30], [11], [1]])
    options = {
        "none": {},
        "right padding": {"src_key_padding_mask": padding},
        "left padding": {"src_key_padding_mask": padding.flip(1)},
        "causal": {"src_key_padding_mask": padding, "mask": torch.ones(30, 30).triu(1).bool()},
    }[masks]
    expected, switch = model(x, **options), install()
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(model(x, **options), expected)
    names = [event.name for event in profile.events()]
    assert names.count("aten::_transformer_encoder_layer_fwd") == 2
    assert names.count("anyattn::attention") == switch.calls == 2
    assert not [name for name in names if "softmax" in name]


@pytest.mark.parametrize("batch_first", [True, False], ids=["fast path", "in Python"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@torch.no_grad()
def test_warm_calls_that_nothing_watches(batch_first, dtype):
    layer = nn.MultiheadAttention(16, 2, batch_first=batch_first, dtype=dtype).eval()
    inputs = [torch.randn(*it, 16, dtype=dtype) for it in ((1, 1), (3, 30), (3, 30), (2, 700))]
    inputs.append(inputs[1].transpose(0, 1))
    expected, switch = [layer(x, x, x)[0] for x in inputs], install()
    torch.testing.assert_close([layer(x, x, x, need_weights=False)[0] for x in inputs], expected)
    assert (switch.calls, switch.missed) == (len(inputs), 0)


@torch.no_grad()
def test_the_fast_path_under_autocast():
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 30, 16)
    expected, switch = layer(x, x, x)[0], install()
    with torch.autocast("cpu"):
        result = layer(x, x, x, need_weights=False)[0]
    torch.testing.assert_close(result, expected.bfloat16(), rtol=0, atol=0.01)
    assert switch.calls == 1


def with_wide_heads():
    x = torch.linspace(-1, 1, 3 * 1025).view(1, 1, 3, 1025)
    return bound_early(x, x, x)


def test_what_we_cannot_take_goes_to_pytorch_and_warns_once():
    expected, switch = with_wide_heads(), install()
    with pytest.warns(UserWarning, match="1024") as caught:
        assert torch.equal(with_wide_heads(), expected)
        assert torch.equal(with_wide_heads(), expected)
    assert sum("anyattn" in str(each.message) for each in caught) == 1
    assert (switch.calls, switch.missed) == (0, 2)


def on_itself(x):
    return bound_early(x, x, x)


def with_duals():
    with torch.autograd.forward_ad.dual_level():
        out = on_itself(torch.autograd.forward_ad.make_dual(X, X))
        return torch.autograd.forward_ad.unpack_dual(out).tangent


@pytest.mark.parametrize(
    "run",
    [
        lambda: torch.vmap(on_itself)(X[None]),
        lambda: torch.vmap(torch.func.grad(lambda x: on_itself(x).sum()))(X[None]),
        lambda: torch.func.jvp(on_itself, (X,), (X,)),
        with_duals,
        lambda: torch.autograd.functional.jacobian(on_itself, X[:1, :, :3], vectorize=True),
    ],
    ids=["vmap", "gradients for each example", "jvp", "duals", "batched gradients"],
)
def test_transforms_arrive(run):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = run()
    switch = install()
    torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)
    assert (switch.calls, switch.missed) == (1, 0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_transforms_are_pytorchs_again_without_a_switch():
    switch = install()
    uninstall()
    found = torch.vmap(torch.func.grad(lambda x: on_itself(x).sum()))(X[None])
    x = X.clone().requires_grad_()
    torch.testing.assert_close(found[0], torch.autograd.grad(on_itself(x).sum(), x)[0])
    assert switch.calls == 0


def test_bad_arguments_get_pytorchs_error():
    switch = install()
    with pytest.raises(RuntimeError, match="same dtype") as caught:
        bound_early(X, X.double(), X)
    assert not isinstance(caught.value, anyattn.UnsupportedError)
    assert (switch.calls, switch.missed) == (0, 0)


def test_a_gradient_penalty_sees_the_dropout_of_the_forward_pass():
    mask = torch.randn(2, 1, 30, 30).index_fill(2, torch.tensor(3), -torch.inf)

    def penalty(x, create_graph):
        torch.manual_seed(0)
        by_token = x.transpose(1, 2).contiguous().transpose(1, 2)
        out = bound_early(by_token, x[:, :1], x[:, :1], mask, 0.3, True, enable_gqa=True)
        return (
            torch.autograd.grad(out.square().sum(), x, create_graph=create_graph)[0].square().sum()
        )

    x, step, switch = X.clone().requires_grad_(), torch.randn(X.shape), install()
    value = penalty(x, True)
    slope = (torch.autograd.grad(value, x)[0] * step).sum()
    torch.testing.assert_close(value, penalty(x, False), rtol=1e-4, atol=0)
    rise = penalty(x + 1e-3 * step, False) - penalty(x - 1e-3 * step, False)
    torch.testing.assert_close(slope, rise / 2e-3, rtol=2e-2, atol=0)
    assert switch.missed == 0


def test_jagged_tensors_and_causal_biases_arrive():
    rows = torch.nested.nested_tensor_from_jagged(torch.randn(9, 2, 8), torch.tensor([0, 2, 9]))
    jagged, bias = (
        rows.transpose(1, 2),
        require("torch.nn.attention.bias").causal_lower_right(5, 30),
    )

    def run():
        return bound_early(*[jagged] * 3).values(), bound_early(X[:, :, :5], X, X, bias)

    expected, switch = run(), install()
    torch.testing.assert_close(run(), expected)
    assert (switch.calls, switch.missed) == (2, 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_torchscript_and_export_still_work():
    layer, x = nn.MultiheadAttention(16, 2).eval(), torch.randn(30, 2, 16)
    inputs, options = (x, x, x), {"need_weights": False}
    expected, switch = layer(*inputs, **options)[0], install()
    torch.testing.assert_close(torch.jit.script(layer)(*inputs, **options)[0], expected)
    assert switch.calls == 1
    traced = torch.jit.trace(lambda y: bound_early(y, y, y), X, check_trace=False)
    program = torch.export.export(layer, inputs, options)
    uninstall()
    assert "aten.scaled_dot_product_attention" in program.graph_module.code
    assert torch.equal(traced(-X), bound_early(-X, -X, -X))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_compiled_model_follows_the_switch(mode):
    def record(graph, inputs):
        graphs.append(("anyattn.attention" in graph.code, torch.compiler.config.cache_key_tag))
        return require("functorch.compile").make_boxed_func(graph)

    graphs, x, layer = [], torch.randn(30, 2, 16), nn.MultiheadAttention(16, 2).eval()
    aot = require("torch._dynamo.backends.common").aot_autograd(fw_compiler=record)
    compiled = torch.compile(lambda y: layer(y, y, y)[0], backend=aot, fullgraph=True)
    block = use_anyattn(drop_weights=True)
    with mode():
        results = [run(x) for run in (compiled, block(compiled), compiled, block(compiled))]
    torch.testing.assert_close(results, [layer(x, x, x)[0]] * 4)
    assert [is_ours for is_ours, _ in graphs] == [False, True]
    assert graphs[0][1] != graphs[1][1]
    assert block.calls == 0


def test_a_block_may_open_inside_compiled_code():
    def model(x):
        with block:
            x = bound_early(x, x, x)
        return bound_early(x, x, x)

    block, expected = use_anyattn(), bound_early(*[bound_early(X, X, X)] * 3)
    torch.testing.assert_close(torch.compile(model, backend="eager")(X), expected)
    assert block.calls == 1
