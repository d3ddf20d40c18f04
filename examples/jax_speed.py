"""Times `dot_product_attention` beside JAX's own, both jitted, on causal prefill.

python examples/jax_speed.py [--rounds N] [--gradients]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import anyattn
from anyattn.integrations.jax import dot_product_attention

CONTENDERS = {"JAX": jax.nn.dot_product_attention, "anyattn": dot_product_attention}
TOLERANCE = 1e-5
TOKENS = 1024
# Query heads, key/value heads and head size.
CASES = {"smollm-prefill": (9, 3, 64), "llama-prefill": (32, 8, 128)}


def inputs(heads: int, kv_heads: int, head_size: int) -> list[Any]:
    generator = np.random.default_rng(0)
    shapes = [(1, TOKENS, count, head_size) for count in (heads, kv_heads, kv_heads)]
    return [jax.device_put(generator.standard_normal(shape, np.float32)) for shape in shapes]


def compiled(function: Callable[..., Any], gradients: bool) -> Callable[..., Any]:
    """A call that gives the result, then any gradients, and waits for them."""

    def step(*arrays: Any) -> list[Any]:
        causal = partial(function, is_causal=True)
        if not gradients:
            return [causal(*arrays)]
        out, backward = jax.vjp(causal, *arrays)
        return [out, *backward(out)]

    jitted = jax.jit(step)
    return lambda *arrays: jax.block_until_ready(jitted(*arrays))


def check(what: str, actual: Any, expected: Any) -> None:
    expected = np.asarray(expected, np.float64)
    error = np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)
    if not error <= TOLERANCE:
        sys.exit(f"{what} is wrong: its relative error is {error:.2g}")


def turn(call: Callable[[], object]) -> float:
    """The seconds of one call, after the other library's threads have gone to sleep."""
    time.sleep(0.1)
    call()
    calls, seconds = timeit.Timer(call).autorange()
    return seconds / calls


def race(case: str, rounds: int, gradients: bool) -> dict[str, list[float]]:
    arrays = inputs(*CASES[case])
    calls = {name: partial(compiled(each, gradients), *arrays) for name, each in CONTENDERS.items()}
    wide = [np.asarray(array, np.float64) for array in arrays]
    exact = anyattn.attention(*wide, causal=True, q_offset=0, layout="bshd", backend="reference")
    results = {name: call() for name, call in calls.items()}
    for name, (out, *computed) in results.items():
        check(f"{name}'s result for {case}", out, exact)
        for gradient, jaxs in zip(computed, results["JAX"][1:], strict=True):
            check(f"a gradient from {name} for {case}", gradient, jaxs)
    turns = [{name: turn(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: [each[name] for each in turns] for name in calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    parser.add_argument("--gradients", action="store_true", help="time the backward pass too")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}, float32, {anyattn.get_num_threads()} threads")
    ratios = []
    for case in CASES:
        times = race(case, arguments.rounds, arguments.gradients)
        ratios.append(statistics.median(np.divide(times["JAX"], times["anyattn"])))
        columns = (f"{name} {1e3 * statistics.median(it):8.2f} ms" for name, it in times.items())
        print(f"{case:<16}{'  '.join(columns)}  {ratios[-1]:.2f}x")
    print(f"geometric mean  {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
