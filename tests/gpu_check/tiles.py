"""Times the shapes that the planner could choose, and writes a row for each as it goes.

Several processes first compile them all into Triton's cache. One process then times them alone.
"""

import csv
import itertools
import multiprocessing
import os
import sys
from typing import NamedTuple
from unittest import mock

import torch
import triton
from backend_rules.triton import EMULATED

import anyattn
from anyattn._backends import dispatch
from anyattn._backends.triton import planner
from anyattn._backends.triton.planner import Shape
from gpu_check import MOST_PROCESSES

TOKENS, CHANNELS, LENGTH = (64, 64, 64) if EMULATED else (16384, 2048, 4096)


class Trial(NamedTuple):
    kernel: str
    head_size: int
    shape: Shape


def trials():
    def shapes(*choices):
        return [Shape(*it, True) for it in itertools.product(*choices) if it[0] >= 16 * it[2]]

    candidates = {
        "plain": shapes((64, 128), (64, 128), (4, 8), (2, 3)),
        "variant": shapes((64, 128), (32, 64), (4, 8), (2, 3)),
        "by queries": shapes((64, 128), (32, 64, 128), (4, 8), (3,)),
        "by keys": [
            it._replace(block_q=it[1], block_kv=it[0])
            for it in shapes((64, 128), (32, 64), (4, 8), (2, 3))
        ],
        "decode": [Shape(16, keys, 4, stages) for keys in (32, 64, 128) for stages in (2, 3, 4)],
    }
    if EMULATED:  # One for each way to prepare a trial.
        return [Trial(kernel, 64, candidates[kernel][0]) for kernel in ("by keys", "decode")]
    return [
        Trial(kernel, size, shape)
        for kernel, found in candidates.items()
        for size in (64, 128)
        for shape in found
    ]


def prepared(trial):
    """Its call, and the planner's patches under which that takes the trial's shape."""
    kernel, size, shape = trial
    q, k, v = torch.randn(3, TOKENS // LENGTH, CHANNELS // size, LENGTH, size, device="cuda").half()
    if kernel.startswith("by"):
        inputs = [it.requires_grad_() for it in (q, k, v)]
        planned = planner.backward_shapes

        def pair(*arguments):
            by_queries, by_keys = planned(*arguments)
            return (shape, by_keys) if kernel == "by queries" else (by_queries, shape)

        def call():
            torch.autograd.grad(anyattn.attention(*inputs, causal=True), inputs, q)

        return call, {"backward_shapes": pair}
    if kernel == "decode":
        q = q[:, :, -4:].reshape(len(q), -1, 1, size)
    options = {"causal": True, "softcap": 30.0 if kernel == "variant" else None}
    patches = {"forward_shape": lambda *_: shape}
    return lambda: anyattn.attention(q, k, v, **options), patches


def measure(trial, timer=lambda call: call()):
    call, patches = prepared(trial)
    dispatch.forget_plans()
    with mock.patch.multiple(planner, **patches):
        try:
            return timer(call)
        except anyattn.UnsupportedError:
            return "does not fit"


def warm(trial):
    measure(trial)


def milliseconds(call):
    return round(triton.testing.do_bench(call, warmup=10, rep=40, return_mode="median"), 4)


def main(path):
    workers = min(len(os.sched_getaffinity(0)), 1 if EMULATED else MOST_PROCESSES)
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        pool.map(warm, trials(), chunksize=1)
    with open(path, "w", newline="", buffering=1) as file:
        rows = csv.writer(file)
        rows.writerow(["kernel", "head_size", *Shape._fields[:4], "milliseconds"])
        for trial in trials():
            rows.writerow([*trial[:2], *trial.shape[:4], measure(trial, milliseconds)])


if __name__ == "__main__":
    main(*sys.argv[1:])
