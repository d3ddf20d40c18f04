"""OpenVINO's `ScaledDotProductAttention`, at float32 precision or that of its inputs."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn.workbench._bench.contenders import Contender
from anyattn.workbench._bench.peers.arrangements import Arrangement, arrangements
from anyattn.workbench._bench.workload import Runnable, Workload, aligned

_CONVERTER = "openvino.tools.ovc"
TYPE_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "bool": "boolean"}


def _import_without_telemetry() -> Any:
    """`import openvino` loads the model converter if it can, and loading that sends an event.

    The documented opt-out is a file in the user's home, so the converter is hidden instead.
    """
    if _CONVERTER in sys.modules:
        return importlib.import_module("openvino")
    modules: dict[str, Any] = sys.modules
    modules[_CONVERTER] = None
    try:
        return importlib.import_module("openvino")
    finally:
        del modules[_CONVERTER]


openvino = _import_without_telemetry()

VERSION = openvino.__version__.partition("-")[0]


def contenders(workload: Workload, threads: int) -> Iterator[Contender]:
    if workload.q.dtype.name not in TYPE_NAMES:
        return
    for given in arrangements(workload, takes_groups=False):
        additive = given.additive_mask(np.dtype(np.float32))
        yield Contender(given.form("SDPA"), partial(_set_up, given, additive, threads))
        if given.q.itemsize == 2 and computes_in(own := TYPE_NAMES[given.q.dtype.name]):
            mask = given.additive_mask(given.q.dtype)
            yield Contender(
                given.form("SDPA", f"in {own}"), partial(_set_up, given, mask, threads, own)
            )
        if given.mask is not None:
            yield Contender(
                given.form("SDPA", "boolean mask"), partial(_set_up, given, given.mask, threads)
            )


@cache
def computes_in(precision: str) -> bool:
    capabilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return {"f16": "FP16", "bf16": "BF16"}[precision] in capabilities


def _set_up(
    given: Arrangement, mask: NDArray[Any] | None, threads: int, precision: str = "f32"
) -> Runnable:
    arrays = [given.q, given.k, given.v] + ([] if mask is None else [mask])
    model = _model(arrays, given.causal, widen=precision == "f32")
    request = compiled(model, precision, threads).create_infer_request()
    for index, array in enumerate(arrays):
        request.set_input_tensor(index, shared_tensor(array))
    out = aligned(np.zeros((*given.q.shape[:3], given.v.shape[3]), given.q.dtype))
    request.set_output_tensor(shared_tensor(out))
    return Runnable(
        partial(request.infer, share_outputs=True),
        lambda _: out.reshape(given.out_shape),
        borrowed=(arrays, out),
    )


def compiled(model: Any, precision: str, threads: int, **more: str) -> Any:
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Without this it takes at most one thread a core, whatever the number above.
        "ENABLE_HYPER_THREADING": True,
    }
    return openvino.Core().compile_model(model, "CPU", settings | more)


def _model(arrays: list[NDArray[Any]], causal: bool, *, widen: bool) -> Any:
    ops = openvino.opset13
    parameters = [ops.parameter(list(array.shape), _type(array)) for array in arrays]
    inputs = [
        ops.convert(parameter, openvino.Type.f32) if widen and array.itemsize == 2 else parameter
        for parameter, array in zip(parameters, arrays, strict=True)
    ]
    result = ops.scaled_dot_product_attention(*inputs, causal=causal)
    if widen and arrays[0].itemsize == 2:
        result = ops.convert(result, _type(arrays[0]))
    return openvino.Model([result], parameters)


def _type(array: NDArray[Any]) -> Any:
    return getattr(openvino.Type, (TYPE_NAMES | {"int32": "i32"})[array.dtype.name])


def shared_tensor(array: NDArray[Any]) -> Any:
    return openvino.Tensor(
        array.reshape(-1).view(np.uint8), openvino.Shape(array.shape), _type(array)
    )
