"""Models as one graph, under `torch.compile` and `torch.export`."""

from functools import wraps

import pytest
from integrations.tiny_models import (
    CACHE,
    KEYWORDS,
    LENGTH,
    TOKENS,
    forward,
    generation,
    positions_of,
    real_tokens,
    tiny,
    torch,
    transformers,
)
from torch._dynamo.backends.common import aot_autograd

from anyattn.integrations.transformers import register

PACKED = positions_of([2, 10, 1], [LENGTH], [6, 7])
OFFSETS = torch.tensor([0, 2, 12, 13, 26, 32, 39])
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
ONE_LAYER = {"num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def fresh():
    register()
    torch.compiler.reset()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


class Graphs(list):
    """A back end that keeps each graph. With `functional`, its dead code has been removed."""

    def __init__(self, functional=False):
        def keep(module, inputs):
            self.append(module.graph)
            return module.forward

        self.backend = aot_autograd(fw_compiler=keep) if functional else keep

    def compile(self, model, fullgraph=True):
        return torch.compile(model, backend=self.backend, fullgraph=fullgraph)


def attention_calls(graph):
    return sum("anyattn.attention" in str(node.target) for node in graph.nodes)


def square_tensors(graph):
    shapes = (getattr(node.meta.get("val"), "shape", ()) for node in graph.nodes)
    return sum(tuple(shape).count(LENGTH) > 1 for shape in shapes)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_one_linear_graph_serves_any_padding_and_packing():
    model, graphs = tiny("mistral", **ONE_LAYER), Graphs(functional=True)
    compiled = graphs.compile(model)
    plain = positions_of(*[[LENGTH]] * 3)
    for padding, positions in (("left", plain), ("none", PACKED), ("right", PACKED)):
        run = forward(padding, position_ids=positions)
        assert_close(run(compiled), run(model))
    assert [(attention_calls(graph), square_tensors(graph)) for graph in graphs] == [(1, 0)]


@pytest.mark.filterwarnings("ignore:.*boxed arguments")
def test_a_checkpointed_training_step_on_packed_documents():
    def gradients(model, run):
        with torch.enable_grad():
            logits = run(TOKENS, position_ids=PACKED, use_cache=False).logits
            return torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    ours, eager = (
        tiny("gpt2", using=x, **ONE_LAYER, **NO_DROPOUT).train() for x in ("anyattn", "eager")
    )
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    ours.disable_input_require_grads()
    graphs = Graphs(functional=True)
    assert_close(gradients(ours, graphs.compile(ours)), gradients(eager, eager))
    assert [square_tensors(graph) for graph in graphs] == [0, 0]


@pytest.mark.parametrize("through_generate", [False, True])
def test_no_token_recompiles_a_static_cache(through_generate):
    """`generate` makes the mask outside the graph, and a loop of one's own inside it."""
    ours, eager = (tiny("llama", using=using, **ONE_LAYER) for using in ("anyattn", "eager"))
    graphs = Graphs()
    if through_generate:
        whole, step = ours.forward, graphs.compile(ours.forward)

        @wraps(whole)
        def compiled_after_prefill(**inputs):
            return (whole if inputs["input_ids"].shape[1] > 1 else step)(**inputs)

        ours.forward = compiled_after_prefill
        run = generation("left", cache_implementation="static")
        assert_close(run(ours), run(eager))
    else:
        given = {CACHE: transformers.StaticCache(config=ours.config, max_cache_len=LENGTH)}
        ours(TOKENS[:, :8], **given)
        step = graphs.compile(ours)
        logits = []
        for at in range(8, LENGTH):
            if "cache_position" in KEYWORDS:
                given["cache_position"] = torch.tensor([at])
            logits.append(step(TOKENS[:, [at]], **given).logits)
        assert_close(torch.cat(logits, 1), eager(TOKENS).logits[:, 8:])
    assert [attention_calls(graph) for graph in graphs] == [1]


@pytest.mark.parametrize("breaks_the_graph", [False, True])
def test_a_mask_that_is_edited_in_place_keeps_its_edit(breaks_the_graph):
    create = transformers.masking_utils.create_causal_mask
    config, attend = tiny("llama").config, transformers.AttentionInterface()["anyattn"]

    def run(x):
        mask = create(config, x[:, 0], None, None)
        mask[:, :, :, -1] = 0
        if breaks_the_graph:
            torch._dynamo.graph_break()
        return attend(None, x, x, x, mask)[0]

    x = torch.randn(2, 2, LENGTH, 8)
    assert_close(Graphs().compile(run, fullgraph=not breaks_the_graph)(x), run(x))


def exported(model, **inputs):
    program = torch.export.export(model, (TOKENS,), inputs)
    assert attention_calls(program.graph) == model.config.num_hidden_layers
    return program


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_an_exported_encoder_takes_other_padding_and_packing(kind):
    model = tiny(kind, transformers.AutoModel)
    plain = positions_of(*[[LENGTH]] * 3)
    program = exported(model, attention_mask=real_tokens("none"), position_ids=plain)
    program.graph.eliminate_dead_code()
    assert square_tensors(program.graph) == 0
    for padding, positions in (("holes", plain), ("right", PACKED)):
        run = forward(padding, position_ids=positions)
        assert_close(run(program.module()), run(model))


def test_an_exported_decoder_takes_other_lengths():
    model, length = tiny("llama", **ONE_LAYER), {1: torch.export.Dim.DYNAMIC}
    inputs = {"input_ids": TOKENS, "attention_mask": real_tokens("none"), "use_cache": False}
    shapes = {"input_ids": length, "attention_mask": length, "use_cache": None}
    program = torch.export.export(model, (), inputs, dynamic_shapes=shapes)
    inputs |= {"input_ids": TOKENS[:, :9], "attention_mask": real_tokens("left")[:, :9]}
    assert_close(program.module()(**inputs).logits, model(**inputs).logits)


def test_exported_offsets_are_followed_and_checked():
    def inputs(offsets):
        return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone(), "use_cache": False}

    model = tiny("llama", **ONE_LAYER)
    program = exported(model, **inputs(torch.tensor([0, 1, 2, 3, 13, 26, 39]))).module()
    assert_close(program(TOKENS, **inputs(OFFSETS)).logits, model(TOKENS, **inputs(OFFSETS)).logits)
    with pytest.raises(RuntimeError, match="must start a sequence at each row"):
        program(TOKENS, **inputs(torch.tensor([0, 1, 2, 3, 14, 26, 39])))


@pytest.mark.parametrize(
    ("kind", "changes"), [("llama4_text", {"no_rope_layers": [1], "moe_layers": []}), ("doge", {})]
)
def test_chunks_and_reworked_masks_are_right_in_a_graph(kind, changes):
    model = tiny(kind, transformers.AutoModel, **ONE_LAYER, **changes)
    inputs = {"position_ids": PACKED, "use_cache": False}
    assert_close(
        exported(model, **inputs).module()(TOKENS, **inputs)[0], model(TOKENS, **inputs)[0]
    )


def test_packed_documents_reach_onnx_as_a_mask():
    class Layer(torch.nn.Module):
        def forward(self, x, positions):
            attend = transformers.AttentionInterface()["anyattn"]
            return attend(self, x, x, x, None, is_causal=True, position_ids=positions)[0]

    x = torch.randn(3, 2, LENGTH, 8)
    program = torch.onnx.export(Layer().eval(), (x, PACKED * 0), dynamo=True, verbose=False)
    assert_close(program(x, PACKED)[0], Layer()(x, PACKED))
