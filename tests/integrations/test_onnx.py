import sys
import tracemalloc
import warnings

import numpy as np
import pytest
from optional import require
from support import assert_accurate, bfloat16, exact_attention, normal, random_mask, random_qkv

import anyattn
from anyattn.integrations.onnx import attention

onnx = require("onnx")
ReferenceEvaluator = require("onnx.reference").ReferenceEvaluator
Attention = anyattn.integrations.onnx.Attention

INPUTS = ("Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen")
OUTPUTS = ("Y", "present_key", "present_value", "qk_matmul_output")


def test_the_conformance_cases():
    # `collect_testcases` would spend seconds on building the cases of every other operator.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        require("onnx.backend.test.case.node.attention")
    cases = [
        case
        for case in require("onnx.backend.test.case.node")._NodeTestCases
        if [node.op_type for node in case.model.graph.node] == ["Attention"]
    ]
    assert len(cases) >= 93
    compare = require("onnx.backend.test.runner").Runner.assert_similar_outputs
    failures = {}
    for case in cases:
        evaluator = ReferenceEvaluator(case.model, new_ops=[Attention])
        assert [type(node) for node in evaluator.rt_nodes_] == [Attention]
        for inputs, expected in case.data_sets:
            results = evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))
            try:
                compare(expected, results, rtol=case.rtol, atol=case.atol)
            except AssertionError as error:
                failures[case.name] = str(error)
    assert not failures


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    queries, keys = pick(1, 23, 49, 130), pick(63, 129, 600)
    q, k, v = random_qkv(queries, keys, batch=2, heads=4, kv_heads=pick(1, 2, 4), seed=seed)
    inputs = {"Q": q, "K": k, "V": v}
    attributes = {
        "is_causal": pick(0, 1),
        "scale": pick(0.2, None),
        "left_window_size": pick(-1, 0, 70),
        "right_window_size": pick(-1, 5),
        "qk_matmul_output_mode": seed % 4,
        # In mode 0 the reference gives the capped scores, against the specification.
        "softcap": 2.0 if seed % 8 in (1, 2, 7) else 0.0,
    }
    if seed % 3 == 1:
        past = pick(0, 5, 200)
        inputs["past_key"], inputs["past_value"] = normal((2, 2, k.shape[1], past, 8), seed=seed)
        keys += past
    elif seed % 3 == 2:
        inputs["nonpad_kv_seqlen"] = rng.integers(0, keys + 1, 2)
    if leading := pick(None, (queries,), (4, queries), (2, 1, queries)):
        inputs["attn_mask"] = random_mask((*leading, keys - pick(0, 9)), pick("bool", "float32"))
    if pick(True, False):
        attributes |= {"q_num_heads": 4, "kv_num_heads": k.shape[1]}
        for name in "QKV":
            inputs[name] = inputs[name].swapaxes(1, 2).reshape(2, inputs[name].shape[2], -1)
    return inputs, attributes


@pytest.mark.parametrize("seed", range(24))
def test_larger_cases_match_the_reference_evaluator(seed):
    inputs, attributes = random_case(seed)
    names = [name if name in inputs else "" for name in INPUTS]
    node = onnx.helper.make_node("Attention", names, OUTPUTS, **attributes)
    expected = ReferenceEvaluator(node, opsets={"": 25}).run(None, inputs)
    for result, wanted in zip(attention(**inputs, **attributes), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5, strict=True)


def test_the_operator_is_linear_unless_scores_are_an_output():
    x = normal((1, 1, 2048, 8))
    nodes = [
        onnx.helper.make_node("Attention", ["X", "X", "X"], ["H", "", "", ""], is_causal=1),
        onnx.helper.make_node("Attention", ["H", "X", "X", ""], ["Y"], qk_matmul_output_mode=3),
    ]
    given, wanted = ([onnx.helper.make_empty_tensor_value_info(name)] for name in "XY")
    model = onnx.helper.make_model(onnx.helper.make_graph(nodes, "two", given, wanted))
    evaluator = ReferenceEvaluator(model, new_ops=[Attention])
    evaluator.run(None, {"X": x})
    tracemalloc.start()
    (y,) = evaluator.run(None, {"X": x})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2048**2
    hidden = anyattn.attention(x, x, x, causal=True)
    np.testing.assert_array_equal(y, anyattn.attention(hidden, x, x))


def test_a_padding_mask_broadcasts_over_causal_rows():
    q, k, v = random_qkv(30, 30, batch=2)
    mask = random_mask((2, 1, 1, 30))
    y, _, _, scores = attention(q, k, v, mask, is_causal=1)
    assert_accurate(y, exact_attention(q, k, v, mask=mask, causal=True)[0])
    assert scores is None


def test_mode_0_comes_before_the_softcap():
    q, k, v = random_qkv(30, 30)
    scores = attention(q, k, v, softcap=0.5, scale=-2.0, qk_matmul_output_mode=0)[3]
    np.testing.assert_allclose(scores, -2 * q @ k.swapaxes(2, 3), atol=1e-5)


def test_an_integer_mask_is_added():
    q, k, v = random_qkv(30, 30)
    mask = np.arange(30, dtype=np.uint8) % 3
    assert_accurate(attention(q, k, v, mask)[0], exact_attention(q, k, v, bias=mask * 1.0)[0])


def test_v_may_be_wider_than_q():
    q, k, _ = random_qkv(30, 30, dtype=bfloat16)
    v = normal(k.shape)
    y, present_key, present_value, _ = attention(q, k, v)
    assert (y.dtype, present_key.dtype, present_value.dtype) == (bfloat16, bfloat16, np.float32)
    assert_accurate(y, exact_attention(q, k, v)[0])


def test_double_softmax_precision_rounds_only_once():
    q, k, v = random_qkv(30, 30)
    y = attention(q, k, v, softmax_precision=onnx.TensorProto.DOUBLE)[0]
    np.testing.assert_array_equal(y, exact_attention(q, k, v)[0].astype(np.float32), strict=True)


def test_results_are_of_qs_kind():
    torch = require("torch")
    arrays = random_qkv(30, 30)
    results = attention(*map(torch.from_numpy, arrays), qk_matmul_output_mode=0)
    for result, wanted in zip(results, attention(*arrays, qk_matmul_output_mode=0), strict=True):
        assert torch.equal(result, torch.from_numpy(wanted))


X = normal((2, 2, 3, 8))
FLAT = dict.fromkeys("QKV", X[0])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"Q": X[0]}, "3 axes or all 4"),
        ({"K": X.astype(np.float16)}, "K must have Q's dtype"),
        ({"V": X[:, :, :2], "attn_mask": np.ones(2, bool)}, "one length"),
        (FLAT, "q_num_heads is needed"),
        (FLAT | {"q_num_heads": 3, "kv_num_heads": 1}, "must divide"),
        ({"kv_num_heads": 1}, "has 2 heads"),
        ({"past_key": X}, "go together"),
        ({"past_key": X, "past_value": X, "nonpad_kv_seqlen": [1, 1]}, "without nonpad"),
        ({"past_key": X, "past_value": X[:1]}, "past_value must be"),
        ({"past_key": X, "past_value": X[:, :, :1]}, "past_value must have one length"),
        ({"nonpad_kv_seqlen": [1, 4]}, "nonpad_kv_seqlen must lie"),
        ({"attn_mask": np.ones(4, bool)}, "mask must broadcast"),
        ({"qk_matmul_output_mode": 4}, "qk_matmul_output_mode"),
        ({"softmax_precision": 7}, "softmax_precision"),
        ({"softcap": -1.0}, "softcap"),
        ({"left_window_size": -2}, "left_window_size"),
        ({"is_causal": 2}, "is_causal"),
    ],
)
def test_bad_input(changes, cause):
    with pytest.raises(anyattn.InputError, match=cause):
        attention(**dict.fromkeys("QKV", X) | changes)


def test_the_operator_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx.reference.op_run", None)
    monkeypatch.delitem(sys.modules, Attention.__module__)
    with pytest.raises(ImportError, match=r"anyattn\[onnx\]"):
        from anyattn.integrations.onnx import Attention as _  # noqa: F401
