"""OpenVINO's PagedAttention, the kernel that OpenVINO GenAI serves with."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from anyattn.workbench._bench.contenders import Contender
from anyattn.workbench._bench.peers import open_vino
from anyattn.workbench._bench.peers.arrangements import requests_of
from anyattn.workbench._bench.peers.open_vino import TYPE_NAMES, computes_in, openvino
from anyattn.workbench._bench.workload import Runnable, Workload, aligned

VERSION = open_vino.VERSION

_PAGE_SIZE = 32
"""The only one that it has on a CPU."""
_CACHE_PORTS, _CALL_PORTS = (3, 4), (0, 1, 2, 5, 6, 7, 8, 9)


def contenders(workload: Workload, threads: int) -> Iterator[Contender]:
    own, precisions = TYPE_NAMES[workload.q.dtype.name], [FLOAT32]
    if own != "f32":
        narrow = (BFLOAT16, FLOAT16) if own == "f16" else (BFLOAT16,)
        precisions += [it for it in narrow if computes_in(TYPE_NAMES[it.name])]
    for precision in precisions:
        name = TYPE_NAMES[precision.name]
        # Only its bfloat16 kernel reads a bfloat16 cache.
        cache = {1: "u8", 2: "bf16" if name == "bf16" else "f16", 4: "f32"}[workload.k.itemsize]
        form = f"PagedAttention, in {name}, {cache} cache"
        yield Contender(form, partial(_set_up, workload, precision.numpy, cache, threads))


def _set_up(workload: Workload, precision: np.dtype[Any], cache: str, threads: int) -> Runnable:
    q, k, v, lengths, is_paged = requests_of(workload)
    batch, heads, queries, head_size = q.shape
    sizes = (heads, k.shape[1], head_size, v.shape[3])
    compiled = _compiled(sizes, TYPE_NAMES[precision.name], cache, threads)
    request, counts = compiled.create_infer_request(), -(-lengths // _PAGE_SIZE)
    order = np.random.default_rng(0).permutation(counts.sum())
    tables = np.split(order if is_paged else np.sort(order), np.cumsum(counts)[:-1])
    for port in _CACHE_PORTS:
        page = [size.get_length() for size in list(compiled.input(port).partial_shape)[1:]]
        pool = openvino.Tensor(compiled.input(port).element_type, [len(order), *page])
        pool.data[...] = 0
        request.set_input_tensor(port, pool)

    def present(rows: NDArray[Any], spans: list[tuple[int, int, int, int]]) -> list[NDArray[Any]]:
        """Each span is a sequence to the kernel: `(entry, first page, first new key, stop)`."""
        new = [
            np.concatenate([x[b, :, i:j].swapaxes(0, 1) for b, _, i, j in spans]) for x in (k, v)
        ]
        pages = [tables[b][page : -(-stop // _PAGE_SIZE)] for b, page, _, stop in spans]
        _, first_pages, starts, stops = np.array(spans).T
        integers = (
            starts - first_pages * _PAGE_SIZE,
            np.cumsum([0, *(stops - starts)]),
            np.concatenate(pages),
            np.cumsum([0, *map(len, pages)]),
            np.array(max(stops - first_pages * _PAGE_SIZE)),
        )
        arrays = [aligned(x.reshape(len(x), -1), precision) for x in (rows, *new)]
        arrays += [aligned(x, np.dtype(np.int32)) for x in integers]
        for port, array in zip(_CALL_PORTS, arrays, strict=True):
            request.set_input_tensor(port, open_vino.shared_tensor(array))
        return arrays

    # Only the kernel can write its cache. As a sequence of its own, a page costs next to nothing.
    for entry, past in enumerate(lengths - queries):
        if past:
            starts = enumerate(range(0, past, _PAGE_SIZE))
            spans = [(entry, page, at, min(at + _PAGE_SIZE, past)) for page, at in starts]
            borrowed = present(np.zeros((past, heads * head_size), precision), spans)
            request.infer(share_outputs=True)
    spans = [(entry, 0, length - queries, length) for entry, length in enumerate(lengths)]
    borrowed = present(q.swapaxes(1, 2).reshape(batch * queries, -1), spans)

    def read(_: object) -> NDArray[Any]:
        out: NDArray[Any] = request.get_output_tensor(0).data.view(precision)
        return out.reshape(batch, queries, heads, -1).swapaxes(1, 2)

    return Runnable(partial(request.infer, share_outputs=True), read, borrowed)


@lru_cache(maxsize=1)
def _compiled(sizes: tuple[int, int, int, int], precision: str, cache: str, threads: int) -> Any:
    """A case's layers share it, and so its threads."""
    heads, kv_heads, head_size, value_size = sizes
    ops, types = openvino.opset13, openvino.Type
    widths = (heads * head_size, kv_heads * head_size, kv_heads * value_size)
    parameters = [
        *(ops.parameter([-1, width], getattr(types, precision)) for width in widths),
        *(ops.parameter([-1] * 4, types.dynamic, name=f"{it}_cache.0") for it in ("key", "value")),
        *(ops.parameter(shape, types.i32) for shape in ([-1], [-1], [-1], [-1], [])),
    ]
    zero, ints, floats = np.int32(0), np.zeros(0, np.int32), np.zeros(0, np.float32)
    scale_window_alibi = (np.float32(head_size**-0.5), zero, floats)
    # Every later feature is off: scores, rotation, sparsity, sinks, eviction, token types, biases.
    unused = [ints, ints, ints, floats, floats, zero, zero, floats.reshape(0, 0, 0, 0), zero]
    unused += [ints, ints, ints, ints, np.zeros(0, np.uint8), ints]
    inputs = [*parameters[:9], *map(ops.constant, scale_window_alibi), parameters[9]]
    inputs += map(ops.constant, unused)
    node = openvino.op._PagedAttentionExtension([it.output(0) for it in inputs])
    notes = {"num_k_heads": kv_heads, "k_head_size": head_size}
    for name, value in (notes | {"num_v_heads": kv_heads, "v_head_size": value_size}).items():
        node.get_rt_info()[name] = value
    model = openvino.Model([node.output(0)], parameters)
    return open_vino.compiled(model, precision, threads, KV_CACHE_PRECISION=cache)
