"""Random functions give the dtype and the very value that their tables' framework gives."""

import random
from functools import cache

import numpy as np
import pytest
from optional import require

import anyattn
from anyattn._call.preparing import traced
from anyattn._expr.bounds import bound
from anyattn._expr.evaluate import evaluate
from anyattn._expr.intervals import Interval

SIZE = 24
INTS = ["int8", "uint8", "int16", "int32", "int64"]
FLOATS = ["float16", "float32", "float64"]
DTYPES = {
    "numpy": ["bool", *INTS, "uint16", "uint32", "uint64", *FLOATS],
    "torch": ["bool", *INTS, *FLOATS, "bfloat16"],
    "jax": ["bool", *INTS[:-1], "uint16", "uint32", *FLOATS[:-1], "bfloat16"],
}
NUMBERS = ["3", "-7", "100", "1_000_000_007", "0.1", "-2.5", "1e-3", "1234.567", "True"]
# Each step is one whose result is defined to the last bit. X and Y are any operands.
STEPS = [
    *(f"(X {sign} Y)" for sign in ["+", "-", "*", "*", "/", "<", "<=", "==", "&", "|", "^"]),
    "(Y - X)", "(Y / X)", "(Y * X)", "(Y > X)", "(-X)", "(~X)", "abs(X)", "(X // 7)", "(X % 7)",
    "((X | 0) // (Y | 1))", "(X % (Y | 1))", "(X << (Y & 7))", "(X >> (Y & 7))",
    "(X >> 3)", "((X * 1) ** 2)",
    "m.where(X > 2, X, Y)", "m.minimum(X, X - Y)", "m.maximum(X, X * Y)", "m.clip(X, 1, 50)",
    "m.floor(X * 0.5)", "m.round(X / 4)", "m.sign(X)", "m.fmod(X, 9)",
    "cast(X, D)", "cast(X, D)", "cast(X, D)",
]  # fmt: skip


class Framework:
    def __init__(self, name):
        self.name = name
        self.module = {"numpy": lambda: np, "torch": lambda: require("torch")}.get(
            name, lambda: require("jax").numpy
        )()
        rng = np.random.default_rng(0)
        self.tables = {dtype: self.array(self._values(rng, dtype), dtype) for dtype in DTYPES[name]}
        self.q = self.array(np.zeros((SIZE, 8)), "float32")
        index = "int32" if name == "jax" else "int64"
        self.grids = [self.array(grid, index) for grid in np.indices((SIZE, SIZE))]

    @staticmethod
    def _values(rng, dtype):
        if "int" not in dtype:
            return (
                rng.standard_normal(SIZE) * 10 ** rng.uniform(-1, 3, SIZE) * (np.arange(SIZE) % 5)
            )
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, SIZE, dtype, endpoint=True)
        return values >> rng.integers(0, limits.bits, SIZE).astype(dtype) * (
            np.arange(SIZE) % 2 > 0
        )

    def array(self, values, dtype):
        if self.name == "torch":
            return self.module.tensor(values).to(getattr(self.module, dtype))
        return self.module.asarray(values.astype(dtype))

    def cast(self, value, dtype):
        if "int" in dtype and "float" in str(value.dtype):  # Out of range it has no meaning.
            value = self.module.where(abs(value) < 100, abs(value), 1)
        if self.name == "torch":
            return value.to(getattr(self.module, dtype))
        return value.astype(dtype)

    def function(self, source, wrap=anyattn.table):
        tables = {dtype: wrap(values) for dtype, values in self.tables.items()}
        return eval(f"lambda i, j: {source}", {"m": self.module, "cast": self.cast, "t": tables})

    def exact(self, source):
        """The values at every position, or None if the framework refuses the function."""
        try:
            with np.errstate(all="ignore"):
                return self.function(source, lambda values: values)(*self.grids)
        except (TypeError, RuntimeError, OverflowError, NotImplementedError, ValueError):
            return None

    def functions(self, seed, count, dtypes=None):
        rng = random.Random(seed)
        dtypes = dtypes or DTYPES[self.name]

        def operand(depth):
            if not depth:
                return f"t['{rng.choice(dtypes)}'][{rng.choice('ij')}]"
            other = rng.choice([operand(depth - 1), operand(0), rng.choice(NUMBERS), "(i - j)"])
            step = rng.choice(STEPS).replace("D", repr(rng.choice(dtypes)))
            return step.replace("X", operand(depth - 1)).replace("Y", other)

        while count:
            source = operand(rng.randint(1, 3))
            if len(source) < 300 and (exact := self.exact(source)) is not None:
                count -= 1
                yield source, exact

    def agrees(self, source, exact, i, j):
        """A traced flag. It decides what is seen, so the function must be computed exactly."""
        value = self.function(source)(i, j)
        assert str(value.dtype).split(".")[-1] == str(exact.dtype).split(".")[-1], source
        answer = anyattn.table(exact)[i, j]
        return (value == answer) | ((value != value) & (answer != answer))


framework = cache(Framework)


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
