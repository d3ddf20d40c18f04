"""NumPy's functions, PyTorch's functions and methods mean what they mean on arrays."""

import numpy as np
import pytest
from optional import require

import anyattn

X = np.array([-2.5, -1.5, -0.5, -0.25, 0.25, 0.5, 1.5, 2.5, 3.0, 30.0])
N = np.array([-7, 5, -3, 2, -1, 1, 3, -4, 3, 9])

SHARED = [
    "abs", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "sqrt", "sin", "cos",
    "floor", "ceil", "round", "trunc", "sign", "square", "reciprocal", "logical_not",
]  # fmt: skip
SHARED_BINARY = ["minimum", "maximum", "logical_and", "logical_or", "logical_xor"]

NUMPY = [
    *(f"np.{name}(x)" for name in [*SHARED, "negative", "rint", "absolute"]),
    *(f"np.{name}(x, n)" for name in [*SHARED_BINARY, "add", "subtract", "multiply", "divide"]),
    *(f"np.{name}(n, 3)" for name in ["floor_divide", "mod", "power", "less", "equal"]),
    "np.where(n > 0, x, 1)",
    "n ** abs(n)",
    "np.where(n, 1, 0.5)",
    "np.clip(x, -1, 2)",
    "np.clip(x, None, 2)",
    "np.clip(n, 0, None)",
    "x.clip(min=0)",
    "x.astype(np.int64)",
    "n.astype('float32') / 2",
    "np.float32(0.5) * x - np.int8(3) + np.array(2.0)",
    "np.True_ & (n > 0)",
    "divmod(n, 3)[0] + divmod(n, 3)[1] / 4",
]
TORCH = [
    *(f"torch.{name}(x)" for name in [*SHARED, "sigmoid", "rsqrt", "relu", "neg"]),
    *(f"x.{name}()" for name in [*SHARED, "sigmoid", "rsqrt", "relu", "neg", "long", "bool"]),
    *(f"torch.{name}(x, n)" for name in [*SHARED_BINARY, "add", "sub", "mul", "div", "lt", "ge"]),
    *(f"x.{name}(n)" for name in SHARED_BINARY),
    *(f"torch.nn.functional.{name}(x)" for name in ["relu", "softplus", "sigmoid", "tanh"]),
    "torch.where(n > 0, x, -float('inf'))",
    "x.where(n > 0, 2.0)",
    "torch.clamp(x, -1, 2)",
    "torch.clamp(x, min=0)",
    "torch.clip(n, max=2)",
    "x.clamp(max=1)",
    "x.clamp(-1, 1)",
    "torch.pow(x, 2)",
    "torch.exp2(-((n + 1) * 8.0 / 16))",
    "torch.remainder(n, 3)",
    "torch.div(n, 3, rounding_mode='floor')",
    "n.float() / 2",
    "x.to(n.device) + n.to(device=x.device, dtype=torch.float32) / 2",
    "x.to(torch.device('cpu'), torch.int64)",
    "n.new_ones((), dtype=torch.bool) & (n > 0) | n.new_zeros(size=(), dtype=torch.bool)",
    "x.new_ones(()) / 2 + x",
    "x.to(torch.int32)",
    "n.to(torch.float32) / 2",
    "n.to(x.dtype) / 2",
    "torch.tensor(0.5) * x - torch.tensor(3)",
    "torch.tensor(1.0) < x",
    "torch.tensor(True) & (n > 0)",
]


def assert_traced_equals_eager(source, modules, as_array):
    function = eval(f"lambda x, n: {source}", modules)
    with np.errstate(all="ignore"):
        exact = np.asarray(function(as_array(X), as_array(N))).astype(np.float64)

    def score_mod(score, b, h, i, j):
        return function(anyattn.table(X)[i], anyattn.table(N)[i])

    q, k = np.zeros((len(X), 1)), np.zeros((1, 1))
    _, lse = anyattn.attention(q, k, k, score_mod=score_mod, return_lse=True, backend="reference")
    np.testing.assert_allclose(lse, exact, rtol=1e-6)


@pytest.mark.parametrize("source", NUMPY)
def test_numpy(source):
    assert_traced_equals_eager(source, {"np": np}, np.asarray)


@pytest.mark.parametrize("source", TORCH)
def test_torch(source):
    torch = require("torch")
    assert_traced_equals_eager(source, {"torch": torch}, torch.tensor)
