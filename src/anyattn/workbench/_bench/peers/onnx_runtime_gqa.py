"""ONNX Runtime's GroupQueryAttention, the kernel that ONNX Runtime GenAI serves with."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from anyattn._api.quantising import quantise
from anyattn.workbench._bench.contenders import Contender
from anyattn.workbench._bench.peers import onnx_runtime
from anyattn.workbench._bench.peers.arrangements import requests_of
from anyattn.workbench._bench.peers.onnx_runtime import bound_run, serialised
from anyattn.workbench._bench.workload import Runnable, Workload, aligned

VERSION = onnx_runtime.VERSION

# A case's layers share a session, or each one's threads would spin against the next one's.
_session = lru_cache(maxsize=1)(onnx_runtime.new_session)


def contenders(workload: Workload, threads: int) -> Iterator[Contender]:
    """It has no pages, no bfloat16 on a CPU, and one head size for K and V."""
    if workload.k.shape != workload.v.shape:
        return
    for precision in ["float32", "float16"][: 1 + (workload.q.itemsize == 2)]:
        cache = "int8" if workload.k.itemsize == 1 else precision
        form = f"GroupQueryAttention, in {precision}, {cache} cache"
        yield Contender(form, partial(_set_up, workload, np.dtype(precision), cache, threads))


def _set_up(workload: Workload, precision: np.dtype[Any], cache: str, threads: int) -> Runnable:
    """The past and the present are one buffer, so a call writes only its new tokens."""
    q, k, v, lengths, _ = requests_of(workload)
    batch, heads, queries, _ = q.shape

    def newest(rows: NDArray[Any], stops: NDArray[Any]) -> NDArray[Any]:
        tokens = [it[:, stop - queries : stop] for it, stop in zip(rows, stops, strict=True)]
        return aligned(np.swapaxes(tokens, 1, 2), precision).reshape(batch, queries, -1)

    feeds = {"q": newest(q, np.full(batch, queries))}
    feeds |= {"k": newest(k, lengths), "v": newest(v, lengths)}
    scales: dict[str, NDArray[Any]] = {}
    attributes: dict[str, Any] = {"num_heads": heads, "kv_num_heads": k.shape[1]}
    for name, stored in (("k", k), ("v", v)):
        if cache == "int8":
            stored, scale = quantise(stored, cache, per="tensor")
            scales[f"{name}_scale"] = np.reshape(scale, 1)
            attributes |= {f"{name}_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
        feeds[f"past_{name}"] = aligned(stored, np.dtype(cache))
    feeds |= {"last": (lengths - 1).astype(np.int32), "total": np.array(lengths.max(), np.int32)}
    # Between those and the scales lie rotary tables, positions, a bias and sinks.
    inputs = [*feeds, *[""] * 5, *scales] if scales else [*feeds]
    feeds |= scales
    out = aligned(np.zeros_like(feeds["q"]))
    results = {"out": out, "present_k": feeds["past_k"], "present_v": feeds["past_v"]}
    node = helper.make_node(
        "GroupQueryAttention", inputs, [*results], domain="com.microsoft", **attributes
    )
    session = _session(serialised([node], feeds, results), threads)
    return Runnable(
        bound_run(session, feeds, results),
        lambda _: out.reshape(batch, queries, heads, -1).swapaxes(1, 2),
        borrowed=feeds,
    )
