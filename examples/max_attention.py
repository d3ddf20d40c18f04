"""Builds a MAX graph with anyattn's op, runs it at three sizes, and checks the results.

python examples/max_attention.py
"""

import os

os.environ.setdefault("MODULAR_TELEMETRY_ENABLED", "false")
os.environ.setdefault("MODULAR_CRASH_REPORTING_ENABLED", "false")

import numpy as np
from max.driver import CPU, Buffer
from max.dtype import DType
from max.engine import InferenceSession, Model
from max.graph import DeviceRef, Graph, TensorType

import anyattn
from anyattn.integrations.max import fused_attention

# Each (N, D), and its blocks. The default tiles are the fast ones.
SIZES = {
    (8, 8): anyattn.Tiles(block_q=4, block_kv=4),
    (32, 32): anyattn.Tiles(block_q=16, block_kv=8),
    (4096, 64): None,
}
TOLERANCE = 3e-6


def build_graph() -> Graph:
    types = [TensorType(DType.float32, shape, DeviceRef.CPU()) for shape in SIZES for _ in "qkv"]
    with Graph("fused_attention", input_types=types) as graph:
        inputs = (value.tensor for value in graph.inputs)
        results = []
        for tiles in SIZES.values():
            q, k, v = next(inputs), next(inputs), next(inputs)
            results.append(fused_attention(q, k, v, tiles=tiles))
        graph.output(*results)
    return graph


def run(model: Model) -> bool:
    """Whether every result is as accurate as promised."""
    random = np.random.default_rng(0)
    triples = [random.standard_normal((3, *shape), np.float32) for shape in SIZES]
    results = model.execute(*(Buffer.from_numpy(array) for qkv in triples for array in qkv))
    errors = []
    for (q, k, v), result in zip(triples, results, strict=True):
        exact = anyattn.attention(q, k, v, backend="reference", out_dtype="float64")
        errors.append(np.linalg.norm(result.to_numpy() - exact) / np.linalg.norm(exact))
        print(f"{q.shape[0]} x {q.shape[1]}: relative error {errors[-1]:.1e}")
    return all(error <= TOLERANCE for error in errors)


if __name__ == "__main__":
    session = InferenceSession(devices=[CPU()])
    raise SystemExit(0 if run(session.load(build_graph())) else 1)
