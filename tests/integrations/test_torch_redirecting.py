import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from optional import require

import anyattn

torch = require("torch")
nn = torch.nn
use_anyattn = anyattn.integrations.torch.use_anyattn
bound_early = nn.functional.scaled_dot_product_attention
X = torch.randn(2, 2, 30, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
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
    layer = nn.MultiheadAttention(16, 2, batch_first=True, **extras).eval()
    x, padding = torch.randn(2, 30, 16), torch.arange(30) >= torch.tensor([[30], [11]])

    def run():
        with torch.set_grad_enabled(grad):
            out = layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]
        return torch.autograd.grad(out.square().sum(), layer.in_proj_weight) if grad else out

    assert_arrives(run, 1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_the_transformer_leaves_its_fast_paths():
    model = nn.Transformer(16, 2, 2, 1, 32, batch_first=True).eval()
    source, target = torch.randn(2, 2, 30, 16)
    padding = torch.arange(30) >= torch.tensor([[30], [11]])
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(30),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    assert_arrives(lambda: model(source, target, **masks), 4)


@torch.no_grad()
def test_a_request_for_weights_is_reported_or_dropped():
    layer, x = nn.MultiheadAttention(16, 2).eval(), torch.randn(30, 16)
    with pytest.warns(UserWarning, match="need_weights=False"), use_anyattn() as block:
        result = layer(x, x, x)
    torch.testing.assert_close(result, layer(x, x, x))
    assert (block.calls, block.missed) == (0, 1)
    assert_arrives(lambda: layer(x, x, x)[0], 1, drop_weights=True)
    with use_anyattn(drop_weights=True):
        assert layer(x, x, x)[1] is None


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
    with pytest.raises(anyattn.UnsupportedError, match="first ran outside"):
        gradient(checkpointed(dropping), inside)


def test_checkpoints_outside_the_block_stay_with_pytorch():
    block, layer = use_anyattn(), checkpointed(dropping)
    expected = gradient(lambda x: dropping(block(dropping)(dropping(x))))
    assert torch.equal(gradient(lambda x: layer(block(layer)(layer(x)))), expected)


def test_a_checkpoint_that_fails_leaves_no_block_open():
    def fails_when_repeated(x):
        if torch.is_grad_enabled():
            raise KeyError
        return dropping(x)

    with pytest.raises(KeyError):
        gradient(use_anyattn()(checkpointed(fails_when_repeated)))
    assert not torch.overrides.has_torch_function((X,))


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
    assert not torch.overrides.has_torch_function((X,))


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
@pytest.mark.parametrize("opens_block", [False, True])
def test_a_compiled_model_holds_our_operator(opens_block):
    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    def model(x):
        with use_anyattn() if opens_block else contextlib.nullcontext():
            return layer(x, src_key_padding_mask=padding)

    graphs, x = [], torch.randn(2, 30, 16)
    padding = torch.arange(30) >= torch.tensor([[30], [11]])
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with contextlib.nullcontext() if opens_block else use_anyattn():
        results = [compiled(x), compiled(x)]
    assert torch.backends.mha.get_fastpath_enabled()
    torch.testing.assert_close(results, [layer(x, src_key_padding_mask=padding)] * 2)
    assert ["anyattn.attention" in code for code in graphs] == [True]


def test_attributes_stay_right_in_code_that_the_compiler_gives_up_on():
    @torch.compiler.disable(recursive=False)
    def attributes(x):
        return x.ndim, x.is_nested, x.is_cpu, x.requires_grad

    with use_anyattn():
        result = torch.compile(lambda x: attributes(x), backend="eager")(X)
    assert result == (4, False, True, False)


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
