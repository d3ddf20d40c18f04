"""`score_mod` and `mask_mod` in one graph, under `torch.compile` and `torch.export`."""

from functools import partial

import numpy as np
import pytest
from training.oracle import learned, qkv, torch

import anyattn
from anyattn import masks

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def counted(function, **options):
    """The function as one graph, and a list that gets each graph."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    return torch.compile(function, fullgraph=True, backend=backend, **options), graphs


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.relative = torch.nn.Parameter(torch.randn(2, 99))
        self.gain = torch.nn.Parameter(torch.tensor(0.1))

    def forward(self, q, k, v, points):
        gain, length = self.gain.exp(), k.shape[2]

        def score_mod(score, b, h, i, j):
            apart = points[i] - points[j, :]
            score = torch.where(~(j == 3), score * gain, 1 - score).to(score.dtype)
            score += self.relative[h, i - j] + apart.square().sum() / length
            return score.where(i > 1, apart[h]) + torch.nn.functional.gelu(2 / (1 + j))

        def mask_mod(b, h, i, j, *, q_pos):
            return (q_pos >= j) & (points[j][0] < 1) | (length - j < 2)

        return anyattn.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod)


def inputs(queries, keys):
    return *qkv(queries, keys, heads=2), learned(keys, 3)


def assert_alike(found, expected, leaves):
    torch.testing.assert_close(found, expected)
    ours, theirs = (torch.autograd.grad(out.square().sum(), leaves) for out in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_training_through_one_graph():
    layer, given = Layer(), inputs(9, 20)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_alike(compiled(*given), layer(*given), [*given, *layer.parameters()])


def test_one_graph_serves_all_lengths_and_values():
    layer = Layer()
    compiled, graphs = counted(layer, dynamic=True)
    for lengths in ((9, 20), (11, 37)):
        given = inputs(*lengths)
        torch.testing.assert_close(compiled(*given), layer(*given))
        torch.nn.init.normal_(layer.gain)
    assert len(graphs) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    layer, given = Layer(), inputs(11, 37)
    queries, keys = (torch.export.Dim(name, min=4, max=90) for name in ("queries", "keys"))
    shapes = {2: queries}, {2: keys}, {2: keys}, {0: keys}
    program = torch.export.export(layer, inputs(9, 20), dynamic_shapes=shapes, strict=strict)
    assert_alike(program.module()(*given), layer(*given), given)


def test_python_numbers_are_never_stale():
    def attend(q, k, v):
        functions = {"score_mod": lambda s, *_: s * state["gain"]}
        functions["mask_mod"] = lambda b, h, i, j: j < state["limit"]
        return anyattn.attention(q, k, v, **functions)

    (compiled, graphs), tensors = counted(attend), qkv(9, 20)
    for step in range(5):
        state = {"gain": 0.3 * step + 0.1, "limit": 5 + step}
        torch.testing.assert_close(compiled(*tensors), attend(*tensors))
    assert len(graphs) == 2  # Dynamo takes a number for a constant until it has seen it change.


def test_ready_made_masks():
    ids, tensors = torch.arange(20) // 7, qkv(9, 20)
    outside = masks.documents(ids) & ~masks.chunked(3) | masks.neighbourhood((4, 5), 2)

    def attend(q, k, v):
        return anyattn.attention(q, k, v, mask_mod=outside & masks.prefix_lm(ids[-1:] * 9))

    compiled, graphs = counted(attend)
    for _ in range(2):
        torch.testing.assert_close(compiled(*tensors), attend(*tensors))
        ids //= 2
    assert len(graphs) == 1


def test_an_exported_ready_made_mask_follows_its_input():
    class Packed(torch.nn.Module):
        def forward(self, q, ids):
            mask = masks.documents(ids) & masks.prefix_lm(ids[-1])
            return anyattn.attention(q, q, q, mask_mod=mask)

    q, ids = qkv(20, 20)[0].detach(), torch.arange(20) // 3
    program = torch.export.export(Packed(), (q, ids)).module()
    torch.testing.assert_close(program(q, ids // 2), Packed()(q, ids // 2))


def scaled(gain, score, b, h, i, j):
    return score * gain


class Scaled(torch.nn.Module):
    def forward(self, score, b, h, i, j):
        return score * 2


def scaled_on_its_device(score, b, h, i, j):
    return score * torch.tensor(2.0, device=score.device) + j.to(score.device)


@pytest.mark.parametrize(
    "function", [partial(scaled, 2), Scaled(), Scaled().forward, scaled_on_its_device]
)
def test_other_callables(function):
    compiled, tensors = counted(anyattn.attention)[0], qkv(9, 20)
    found = compiled(*tensors, score_mod=function)
    torch.testing.assert_close(found, anyattn.attention(*tensors, score_mod=function))


def test_a_learned_scale():
    def attend(q, k, v, scale):
        return anyattn.attention(q, k, v, scale=scale)

    given = *qkv(9, 20), torch.tensor(0.3, requires_grad=True)
    assert_alike(counted(attend)[0](*given), attend(*given), given)


ROW = torch.arange(20.0) / 9


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: np.tanh(s),
        lambda s, b, h, i, j: s + ROW[np.minimum(j, 5)],
        lambda s, b, h, i, j: s + anyattn.table(np.arange(20.0))[j],
        lambda s, b, h, i, j: s + j.astype("float32"),
    ],
    ids=["function", "index", "table", "method"],
)
def test_numpys_spellings_run_outside_the_graph(score_mod):
    def attend(q, k, v):
        return anyattn.attention(q, k, v, score_mod=score_mod) * 2

    tensors = qkv(9, 20)
    torch.testing.assert_close(torch.compile(attend, backend="eager")(*tensors), attend(*tensors))


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [(lambda s, *_: s if s > 0 else -s, "branches"), (lambda s, *_: s.erfinv(), "erfinv")],
)
def test_errors_are_the_eager_ones(score_mod, message):
    with pytest.raises(anyattn.InputError, match=message):
        torch.compile(anyattn.attention, backend="eager")(*qkv(9, 20), score_mod=score_mod)
