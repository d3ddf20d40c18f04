"""Random functions of tables, with the values that the tables' own framework gives them."""

import random
from functools import cache

import numpy as np
from optional import require

import anyattn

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
