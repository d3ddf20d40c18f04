"""Times anyattn's op beside the same attention made of MAX's matmul and softmax.

python examples/max_speed.py [B H S D]
"""

import os

os.environ.setdefault("MODULAR_TELEMETRY_ENABLED", "false")
os.environ.setdefault("MODULAR_CRASH_REPORTING_ENABLED", "false")

import argparse
import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
from max.driver import CPU, Buffer
from max.dtype import DType
from max.engine import InferenceSession
from max.graph import DeviceRef, Graph, TensorType, TensorValue, ops

from anyattn.integrations.max import fused_attention

ROUNDS = 7


def unfused_attention(q: TensorValue, k: TensorValue, v: TensorValue) -> TensorValue:
    scores = (q * int(q.shape[-1]) ** -0.5) @ k.transpose(-1, -2)
    return ops.softmax(scores) @ v


def turn(call: Callable[[], object]) -> float:
    """The seconds of one call, after the other library's threads have gone to sleep."""
    time.sleep(0.1)
    call()
    calls, seconds = timeit.Timer(call).autorange()
    return seconds / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="*", type=int, default=[1, 8, 1024, 64], metavar="SIZE")
    shape = parser.parse_args().shape
    if len(shape) != 4 or min(shape) < 1:
        parser.error("give four sizes of 1 or more: B H S D")

    session = InferenceSession(devices=[CPU()])
    types = [TensorType(DType.float32, shape, DeviceRef.CPU())] * 3
    arrays = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    inputs = [Buffer.from_numpy(array) for array in arrays]
    models = [
        session.load(Graph(forward.__name__, forward, types))
        for forward in (fused_attention, unfused_attention)
    ]
    calls = [partial(model.execute, *inputs) for model in models]
    ours, theirs = (call()[0].to_numpy() for call in calls)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)

    fused, unfused = np.transpose([[turn(call) for call in calls] for _ in range(ROUNDS)])
    print(" x ".join(map(str, shape)), "float32")
    for name, times in (("anyattn", fused), ("matmul and softmax", unfused)):
        print(f"{name:<20}{1e3 * np.median(times):.3f} ms")
    print(f"{'ratio':<20}{np.median(unfused / fused):.2f}x")


if __name__ == "__main__":
    main()
