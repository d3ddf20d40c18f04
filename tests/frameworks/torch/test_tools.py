"""PyTorch's profiler, FLOP counter and ONNX exporter see anyattn's calls."""

import runpy

import pytest
from optional import require
from support import assert_accurate, exact_attention, normal, random_mask, random_qkv

import anyattn

torch = require("torch")
FlopCounterMode = require("torch.utils.flop_counter").FlopCounterMode
ARRAYS = random_qkv(5, 9, batch=2, heads=4, kv_heads=2)
Q, K, V = map(torch.tensor, ARRAYS)


def test_the_profiler_names_every_call():
    with torch.profiler.profile() as profile:
        anyattn.attention(Q, K, V)
        anyattn.attention(Q, K, V, out=torch.empty_like(Q))
        anyattn.attention(Q.clone().requires_grad_(), K, V).sum().backward()
    names = [event.name for event in profile.events()]
    assert (names.count("anyattn::attention"), names.count("anyattn::attention_backward")) == (3, 1)


def flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def test_flops_are_those_of_the_matrix_products():
    k, v = K.repeat_interleave(2, 1), V.repeat_interleave(2, 1)
    forward, leaf = flops(lambda: Q @ k.mT @ v), Q.clone().requires_grad_()
    assert flops(lambda: anyattn.attention(Q, K, V)) == forward
    assert flops(lambda: anyattn.attention(leaf, K, V).sum().backward()) == forward * 7 // 2
    by_token = [each.transpose(1, 2) for each in (Q, K, V)]
    assert flops(lambda: anyattn.attention(*by_token, layout="bshd")) == forward
    packed = [each.flatten(0, 1) for each in by_token]
    assert flops(lambda: anyattn.varlen_attention(*packed, [0, 5, 10], [0, 9, 18])) == forward
    pages = (*by_token[1:], [[0, 1], [1, 0]], [5, 13])
    assert flops(lambda: anyattn.paged_attention(Q, *pages)) == forward


class Attends(torch.nn.Module):
    def __init__(self, *calls):
        super().__init__()
        self.calls = calls

    def forward(self, q, k, v):
        return [anyattn.attention(q, k, v, **options) for options in self.calls]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_onnx_export_gives_onnxs_attention():
    require("onnxscript")
    calls = [
        {"causal": True, "q_offset": 0, "scale": -0.5},
        {"causal": True, "softcap": 1.5, "mask": random_mask((2, 1, 5, 9))},
        {"window": (2, 1), "kv_lengths": [9, 4], "q_lengths": [5, 2], "bias": normal((4, 5, 9))},
        {"alibi_slopes": [0.5, 0.25, 0.1, 0.0]},
    ]
    model = Attends(*calls).eval()
    with anyattn.integrations.torch.use_anyattn():  # It must not send the export back to us.
        program = torch.onnx.export(model, (Q, K, V), dynamo=True, opset_version=23, verbose=False)
    assert [node.op_type for node in program.model_proto.graph.node].count("Attention") == 4
    for out, options in zip(program(Q, K, V), calls, strict=True):
        assert_accurate(out.numpy(), exact_attention(*ARRAYS, **options)[0])
    with pytest.raises(torch.onnx.OnnxExporterError, match="sinks cannot be exported"):
        torch.onnx.export(Attends({"sinks": [0.0] * 4}).eval(), (Q, K, V), dynamo=True)


def test_a_renamed_private_name_costs_one_feature(monkeypatch):
    path = require("anyattn._frameworks.torch.private").__file__
    monkeypatch.delattr(torch._C._autograd, "_profiler_enabled")
    with pytest.warns(UserWarning, match=r"has no torch\S*_profiler_enabled, so torch.profiler"):
        is_watching = runpy.run_path(path)["is_watching"]
    with torch.autocast("cpu"):
        assert is_watching()
    assert not is_watching()
