"""ONNX Runtime's `Attention` and `com.microsoft.MultiHeadAttention`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn.workbench._bench.contenders import Contender
from anyattn.workbench._bench.peers.arrangements import Arrangement, arrangements
from anyattn.workbench._bench.workload import Runnable, Workload, aligned

# Read once, when the library loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnx import helper

onnxruntime.disable_telemetry_events()

VERSION = onnxruntime.__version__

_FLOAT32 = np.dtype(np.float32)
_IR_VERSION = 11
_LOG_FATAL_ONLY = 4

_Arrays = dict[str, NDArray[Any]]


class _Operator(NamedTuple):
    name: str
    domain: str
    inputs: tuple[str, ...]
    attributes: dict[str, Any]
    opset: int = 23


def contenders(workload: Workload, threads: int) -> Iterator[Contender]:
    if workload.is_quantised:
        return
    for given in arrangements(workload, takes_groups=True):
        if given.q.dtype.name != "bfloat16":
            yield Contender(
                given.form("Attention"), partial(_attention, given, given.q.dtype, threads)
            )
        if given.q.itemsize == 2:
            yield Contender(
                given.form("Attention", "via float32"),
                partial(_attention, given, _FLOAT32, threads),
            )
    q, k, v, options = workload.q, workload.k, workload.v, workload.options
    if "window" in options and "mask" not in options and q.shape[2] == k.shape[2]:
        yield Contender("Attention, own window", partial(_windowed, workload, threads))
    if q.itemsize <= 4 and k.shape == v.shape:
        notes = ["via float32"] if q.itemsize == 2 else []
        for given in arrangements(workload, takes_groups=False):
            yield Contender(
                given.form("MultiHeadAttention", *notes), partial(_multi_head, given, threads)
            )


def _attention(given: Arrangement, precision: np.dtype[Any], threads: int) -> Runnable:
    feeds = _feeds(given, precision)
    operator = _Operator("Attention", "", tuple(feeds), {"is_causal": int(given.causal)})
    out = aligned(np.zeros((*given.q.shape[:3], given.v.shape[3]), given.q.dtype))
    call = _bound_call(operator, feeds, out, precision, threads)
    return Runnable(call, lambda _: out.reshape(given.out_shape), borrowed=(feeds, out))


def _windowed(workload: Workload, threads: int) -> Runnable:
    q, k, v, options = workload.q, workload.k, workload.v, workload.options
    left, right = (-1 if side is None else side for side in options["window"])
    attributes = {
        "is_causal": int(options.get("causal", False)),
        "left_window_size": left,
        "right_window_size": right,
    }
    operator = _Operator("Attention", "", ("q", "k", "v"), attributes, opset=25)
    out = aligned(np.zeros((*q.shape[:3], v.shape[3]), q.dtype))
    call = _bound_call(operator, {"q": q, "k": k, "v": v}, out, _FLOAT32, threads)
    return Runnable(call, lambda _: out, borrowed=(workload, out))


def _multi_head(given: Arrangement, threads: int) -> Runnable:
    """Takes K and V as they are, and Q and the result as `(B, S, H * D)`."""
    batch, heads, queries, _ = given.q.shape
    feeds = _feeds(given, _FLOAT32)
    feeds["q"] = aligned(given.q.swapaxes(1, 2)).reshape(batch, queries, -1)
    inputs = ("q", "k", "v", "", "", "mask") if "mask" in feeds else ("q", "k", "v")
    attributes = {"num_heads": heads, "unidirectional": int(given.causal)}
    operator = _Operator("MultiHeadAttention", "com.microsoft", inputs, attributes)
    out = aligned(np.zeros((batch, queries, heads * given.v.shape[3]), given.q.dtype))
    return Runnable(
        _bound_call(operator, feeds, out, _FLOAT32, threads),
        lambda _: out.reshape(batch, queries, heads, -1).swapaxes(1, 2).reshape(given.out_shape),
        borrowed=(feeds, out),
    )


def _feeds(given: Arrangement, precision: np.dtype[Any]) -> dict[str, NDArray[Any]]:
    mask = given.additive_mask(precision)
    return {"q": given.q, "k": given.k, "v": given.v, **({} if mask is None else {"mask": mask})}


def _bound_call(
    operator: _Operator,
    feeds: dict[str, NDArray[Any]],
    out: NDArray[Any],
    precision: np.dtype[Any],
    threads: int,
) -> partial[None]:
    session = new_session(_model(operator, feeds, out, precision), threads)
    return bound_run(session, feeds, {"out": out})


def new_session(model: bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _LOG_FATAL_ONLY
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def bound_run(session: Any, feeds: _Arrays, results: _Arrays) -> partial[None]:
    """A run that reads `feeds` and writes `results` in place."""
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, feeds), (binding.bind_output, results)):
        for name, array in arrays.items():
            bind(name, "cpu", 0, _element(array.dtype), array.shape, array.ctypes.data)
    return partial(session.run_with_iobinding, binding)


def _model(
    operator: _Operator, feeds: dict[str, NDArray[Any]], out: NDArray[Any], precision: np.dtype[Any]
) -> bytes:
    """A graph of the one operator, between casts where the arrays are not of its precision."""

    def inner(name: str, array: NDArray[Any]) -> str:
        return name if array.dtype == precision else f"wide_{name}"

    nodes = [
        helper.make_node("Cast", [name], [inner(name, array)], to=_element(precision))
        for name, array in feeds.items()
        if array.dtype != precision
    ]
    inputs = [name and inner(name, feeds[name]) for name in operator.inputs]
    result = inner("out", out)
    nodes.append(
        helper.make_node(
            operator.name, inputs, [result], domain=operator.domain, **operator.attributes
        )
    )
    if out.dtype != precision:
        nodes.append(helper.make_node("Cast", [result], ["out"], to=_element(out.dtype)))
    return serialised(nodes, feeds, {"out": out}, operator.opset)


def serialised(nodes: list[Any], feeds: _Arrays, results: _Arrays, opset: int = 23) -> bytes:
    inputs, outputs = (
        [helper.make_tensor_value_info(name, _element(it.dtype), it.shape) for name, it in arrays]
        for arrays in (feeds.items(), results.items())
    )
    graph = helper.make_graph(nodes, "attention", inputs, outputs)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())


def _element(dtype: np.dtype[Any]) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))
