"""Random functions give the dtype and the very value that their tables' framework gives."""

import numpy as np
import pytest
from random_functions import INTS, SIZE, framework

import anyattn
from anyattn._call.parsing import traced
from anyattn._expr.bounds import bound
from anyattn._expr.evaluate import evaluate
from anyattn._expr.intervals import Interval


def disagreements(library, source, exact):
    def mask_mod(b, h, i, j):
        return library.agrees(source, exact, i, j)

    if library.name == "jax":
        zeros, keys = library.q, library.array(np.eye(SIZE), "float32")
        seen = anyattn.attention(zeros, zeros, keys, mask_mod=mask_mod, backend="reference")
        return np.argwhere(np.asarray(seen) == 0).tolist()
    function = traced("mask_mod", mask_mod, library.q)
    leaves = dict(zip(("q", "kv"), np.indices((SIZE, SIZE)), strict=True)) | {"b": 0, "h": 0}
    return np.argwhere(~evaluate(function, leaves, True)).tolist()


@pytest.mark.parametrize(("name", "count"), [("numpy", 600), ("torch", 600), ("jax", 10)])
def test_the_evaluator_agrees_with_the_framework(name, count):
    library = framework(name)
    cases = library.functions(0, count)
    assert not [(case[0], found[0]) for case in cases if (found := disagreements(library, *case))]


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_bounds_hold_for_integers_that_wrap(name):
    library = framework(name)
    box = dict.fromkeys(("b", "h", "q", "kv"), Interval(0, SIZE - 1))
    for source, exact in library.functions(1, 300, INTS):
        if "int" in str(exact.dtype):
            value = library.function(source)
            function = traced("mask_mod", lambda b, h, i, j, f=value: f(i, j) > 0, library.q)
            magnitude = bound(function, box).magnitude
            assert magnitude >= max(-int(exact.min()), int(exact.max())), source


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_kernels_agree_with_the_framework(backend, queries, name):
    """Head h runs function h, so that one kernel serves them all."""
    library = framework(name)
    cases = list(library.functions(queries, 60))
    if backend == "webgpu":
        cases = [case for case in cases if not needs_float64(library, *case)]
        cases = sorted(cases[:14], key=lambda case: len(case[0]))[:8]  # A table takes a buffer.
    assert_kernel_agrees(library, cases[:20], queries, backend)


def needs_float64(library, source, exact):
    function = traced("mask_mod", lambda b, h, i, j: library.agrees(source, exact, i, j), library.q)
    return any(node.kind == "double" for node in function.expression.nodes)


def assert_kernel_agrees(library, cases, queries, backend):
    def mask_mod(b, h, i, j):
        seen = j < 0
        for head, case in enumerate(cases):
            seen = seen | ((h == head) & library.agrees(*case, i % SIZE, j))
        return seen & (j != h)  # A kernel that hid nothing would pass otherwise.

    q, k, v = (
        library.array(np.tile(values, (len(cases), 1, 1)), "float32")
        for values in (np.zeros((queries, 8)), np.zeros((SIZE, 8)), np.eye(SIZE))
    )
    seen = np.asarray(anyattn.attention(q, k, v, mask_mod=mask_mod, backend=backend)) > 0
    wrong = seen != (np.arange(SIZE) != np.arange(len(cases))[:, None, None])
    assert not {cases[head][0]: (i, j) for head, i, j in np.argwhere(wrong)}
