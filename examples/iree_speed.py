"""Times `backend="iree"` and the tuned export against IREE's default lowering, on this processor.

    python examples/iree_speed.py [--length N] [--head-size N] [--rounds N]

All three get the same arrays and every core, and each result is checked before it is timed.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from iree import runtime

import anyattn
from anyattn.workbench import TuningSpec, export_mlir


def exported(problem: str, tuning: TuningSpec | None) -> Callable[..., Any]:
    with tempfile.TemporaryDirectory() as folder:
        vmfb = export_mlir(problem, folder, target="cpu", tuning=tuning).vmfb
        assert vmfb
        config = runtime.Config("local-task")
        module = runtime.VmModule.copy_buffer(config.vm_instance, vmfb.read_bytes())
    main = runtime.load_vm_module(module, config).main
    return lambda *arrays: main(*arrays).to_host()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--head-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    length, size = options.length, options.head_size
    problem = f"attention_1x{length}x{size}x{size}x{length}xf32"
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, length, size), np.float32)
    calls = {
        "IREE's default lowering": exported(problem, None),
        "export mlir --target cpu": exported(problem, TuningSpec()),
        'backend="iree"': lambda *arrays: anyattn.attention(*arrays, backend="iree"),
    }
    exact = anyattn.attention(q, k, v, backend="reference", out_dtype="float64")
    errors = {
        name: np.linalg.norm(call(q, k, v) - exact) / np.linalg.norm(exact)
        for name, call in calls.items()
    }
    if not all(error < 1e-4 for error in errors.values()):
        raise SystemExit(f"a result is wrong: {errors}")
    rounds = [
        [timeit.timeit(partial(call, q, k, v), number=1) for call in calls.values()]
        for _ in range(options.rounds)
    ]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print(f"{problem}, {anyattn.get_num_threads()} threads, median of {options.rounds}")
    for name, seconds in zip(calls, medians, strict=True):
        gain = medians[0] / seconds
        print(f"{name:<26}{1e3 * seconds:9.1f} ms{gain:7.1f}x   error {errors[name]:.1e}")


if __name__ == "__main__":
    main()
