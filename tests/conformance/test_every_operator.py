"""Every operator that a back end lowers, against NumPy, in a few kernels.

A row runs one operator with one second operand, and the keys supply the first. The function is a
`mask_mod`, which every back end has, and keeps a key where the result is right.
"""

import itertools
from contextlib import suppress

import numpy as np
import pytest
from gpu_runs import all_rules

import anyattn
from anyattn import table
from anyattn._core import dtypes
from anyattn._expr.functions import FUNCTIONS
from anyattn._expr.trace import trace

pytestmark = pytest.mark.every_case

SMALL = np.array([0, 1, -1, 2, -2, 3, -3, 7, -7, 12, 41, 63, -64, 82, 1000, -999])
PAST_32_BITS = [2**31, -(2**31) - 1, 2**32 + 5, 1 - 2**40, 2**53 + 1, 2**62 + 3, 2**63 - 1]
LARGE = np.array([0, 1, -1, 3, -7, 64, 2**24 + 1, *PAST_32_BITS, -(2**63)])
SIZES = [1e-6, 0.25, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7.25, 41, 82, 1000.5, 1e9]
FLOATS = np.array([0, *SIZES, *np.negative(SIZES), np.nan, np.inf, -np.inf], np.float32)


def numpys(names, arity=1):
    return {name: lambda *xy, it=name: getattr(np, it)(*xy[:arity]) for name in names.split()}


def within(limit, x):
    return np.clip(x, -limit, limit)


ON_NUMBERS = {
    **numpys("add subtract multiply minimum maximum less less_equal equal", 2),
    **numpys("negative abs"),
    "where": lambda x, y: np.where(x > 2, x, y),
    "to bool": lambda x, y: x.astype(bool),
}
ON_INTEGERS = {
    **ON_NUMBERS,
    **numpys("floor_divide mod bitwise_and bitwise_or bitwise_xor", 2),
    **numpys("invert"),
    "cube": lambda x, y: x**3,
    **{f"to {to}": lambda x, y, to=to: x.astype(to) for to in ("int8", "uint16", "int32")},
    "bool &": lambda x, y: (x < 3) & (y < 3),
    "bool |": lambda x, y: (x < 3) | (y < 3),
    "bool ^": lambda x, y: (x < 3) ^ (y < 3),
    "bool ~": lambda x, y: ~(x < y),
    "bool where": lambda x, y: np.where(x < y, x < 3, y < 0),
    "bool to int": lambda x, y: (x < y).astype(np.int64),
}
ON_FLOATS = {
    **ON_NUMBERS,
    **numpys("floor rint sqrt"),
    **numpys("divide floor_divide mod", 2),
    "to int": lambda x, y: within(1e10, np.where(x == x, x, 0)).astype(np.int64),
    "from int": lambda x, y: (within(99, np.where(x == x, x, 0)).astype(np.int64)).astype(x.dtype),
    **{f"to {to}": lambda x, y, to=to: x.astype(to) for to in ("float16", "bfloat16")},
    "from bool": lambda x, y: (x < y).astype(x.dtype),
}
ELEMENTARY = {
    **numpys("exp exp2 expm1 log log2 log10 tanh sin cos"),
    "float exponent": lambda x, y: x ** within(3, y),
    "whole exponent": lambda x, y: x**3,
    "negative exponent": lambda x, y: x**-2,
}
GROUPS = {
    "32-bit integers": (ON_INTEGERS, SMALL),
    "64-bit integers": (ON_INTEGERS, LARGE),
    "floats": (ON_FLOATS, FLOATS),
    "elementary functions": (ELEMENTARY, FLOATS),
}
# The rounding of an exponent costs more the larger it is.
ULPS = dict.fromkeys(ELEMENTARY, 16) | {"exp": 128, "expm1": 128, "float exponent": 128}
ULPS |= {"sqrt": 2, "floor_divide": 2}
NEAR_ZERO = {"sin": 2e-7, "cos": 2e-7}


@pytest.fixture(params=["reference", *all_rules()])
def backend(request):
    return request.param


def float_bounds(name, exact):
    """The nearest float32 on each side, which are one for an exact result. Tiny ones may vanish."""
    limits = np.finfo(np.float32)
    margin = ULPS.get(name, 0) * limits.eps * abs(exact) + NEAR_ZERO.get(name, limits.tiny)
    margin = np.where(np.isfinite(exact), margin, 0)
    low, high = (exact - margin), (exact + margin)
    below, above = low.astype(np.float32), high.astype(np.float32)
    below = np.where(below > low, np.nextafter(below, -np.inf), below)
    return np.stack([below, np.where(above < high, np.nextafter(above, np.inf), above)])


@np.errstate(all="ignore")
def mistakes(operators, values, backend):
    """The operands on which each operator goes wrong."""
    names, count = list(operators), len(values)
    is_float = values.dtype.kind == "f"
    wide = values.astype(np.float64 if is_float else np.int64)
    exact = [f(*np.meshgrid(wide, wide)).astype(wide.dtype) for f in operators.values()]
    if is_float:
        right = np.concatenate(list(map(float_bounds, names, exact)), axis=1)
        wrong = np.full_like(right, 12345)
    else:
        right = np.concatenate(exact)[None]
        wrong = right ^ 1
    # The keys come again with wrong answers, or a kernel that hid nothing would pass.
    answers = table(np.concatenate([right, wrong], axis=2))
    choice, second = np.repeat(np.arange(len(names)), count), np.tile(values, len(names))

    def mask_mod(b, h, i, j):
        x, y, chosen = table(np.tile(values, 2))[j], table(second)[i], table(choice)[i]
        result = x
        for number, f in enumerate(operators.values()):
            result = np.where(chosen == number, f(x, y).astype(x.dtype), result)
        if not is_float:
            return result == answers[0, i, j]
        low, high = answers[0, i, j], answers[1, i, j]
        return (low <= result) & (result <= high) | (low != low) & (result != result)

    failed = kept(mask_mod, 1, len(choice), 2 * count, backend)[0] != (np.arange(2 * count) < count)
    found = {}
    for i, j in np.argwhere(failed):
        found.setdefault(names[choice[i]], []).append((values[j % count].item(), second[i].item()))
    return {name: operands[:4] for name, operands in found.items()}


def kept(mask_mod, heads, rows, keys, backend):
    """v is the identity, so the result holds the weights."""
    q, k = np.zeros((heads, rows, 8), np.float32), np.zeros((heads, keys, 8), np.float32)
    v = np.tile(np.eye(keys, dtype=np.float32), (heads, 1, 1))
    return anyattn.attention(q, k, v, mask_mod=mask_mod, backend=backend) > 0


@pytest.mark.parametrize("group", GROUPS)
def test_operators(backend, group):
    found = mistakes(*GROUPS[group], backend)
    assert not found, f"wrong: {', '.join(found)}; at {found}"


@pytest.mark.parametrize("backend", ["triton", "webgpu"])
@np.errstate(all="ignore")
def test_elementary_functions_that_decide_nothing(backend):
    """They take quicker code. With one visible key, the log-sum-exp is the score."""
    x = np.array([1e-6, 0.25, 0.3, 1, 2.5, 7.25, 41], np.float32)
    functions = {**ELEMENTARY, **numpys("sqrt")}

    def score_mod(score, b, h, i, j):
        operand = score + table(x)[j]
        for head, f in enumerate(functions.values()):
            score = np.where(h == head, f(operand, operand), score)
        return score

    zeros = np.zeros((len(functions), len(x), 8), np.float32)
    options = {"window": (0, 0), "return_lse": True, "backend": backend}
    _, found = anyattn.attention(zeros, zeros, zeros, score_mod=score_mod, **options)
    for (name, f), row in zip(functions.items(), found, strict=True):
        exact = f(*[x.astype(np.float64)] * 2)
        np.testing.assert_allclose(row, exact, rtol=1e-5, atol=2e-7, err_msg=name)


def test_tables_of_every_dtype(backend):
    rng, tables = np.random.default_rng(0), {}
    for dtype in dtypes._BY_NAME.values():
        if dtype.kind == "int":
            limits = np.iinfo(dtype.numpy)
            drawn = rng.integers(limits.min, min(limits.max, 2**63 - 1), 16)
        else:
            drawn = rng.integers(-40, 40, 16) / 8 if dtype.kind == "float" else rng.random(16) < 0.5
        if (backend, dtype) != ("webgpu", dtypes.FLOAT64):  # It cannot compare in float64.
            tables[dtype] = drawn.astype(dtype.numpy)
    is_right = np.arange(16) % 3 > 0
    answers = {
        "float": np.stack([x.astype(np.float32) for x in tables.values()]) + ~is_right,
        "int": np.stack([x.astype(np.int64) for x in tables.values()]) ^ ~is_right,
    }

    def mask_mod(b, h, i, j):
        floats, integers = (table(answers[kind])[h, j] for kind in ("float", "int"))
        keep = False
        for head, (dtype, values) in enumerate(tables.items()):
            keep |= (h == head) & (
                table(values)[j] == (floats if dtype.kind == "float" else integers)
            )
        return keep

    seen = kept(mask_mod, len(tables), 1, 16, backend)[:, 0]
    assert not [str(dtype) for dtype, row in zip(tables, seen, strict=True) if any(row != is_right)]


def steps(function, *leaves):
    """The operators that `function` records, in order, each with its kind and its operands'."""
    made = []

    def run(score, index):
        operands = {"float": score, "int": index, "bool": index < 1}
        made.append(function(*(operands[leaf] for leaf in leaves)))
        return made[0]

    trace("function", run, ("score", "q"), "float", None, dtypes.FLOAT32)
    recorded = made[0]._recorder.nodes[: made[0]._position + 1]
    nodes = [it._replace(kind=it.kind.replace("double", "float")) for it in recorded]
    return [(it.op, it.kind, nodes[it.arguments[0]].kind) for it in nodes if it.arguments]


def test_every_operator_of_the_package_is_the_last_step_of_a_case():
    kinds = {"bool": bool, "int": np.int64, "float": np.float32}
    casts = [lambda x, to=to: x.astype(to) for to in (*kinds.values(), np.int8, np.float16)]
    by_numbers = [lambda x, f=f: f(x, 3) for f in FUNCTIONS.values()]
    possible = set()
    for function, arity in itertools.product({*FUNCTIONS.values(), *casts, *by_numbers}, (1, 2, 3)):
        for leaves in itertools.product(kinds, repeat=arity):
            with suppress(anyattn.InputError, AttributeError):
                possible.update(steps(function, *leaves))
    checked = {
        steps(function, *["float" if values is FLOATS else "int"] * 2)[-1]
        for operators, values in GROUPS.values()
        for function in operators.values()
    }
    assert possible - {("cast", "float", "float")} == checked
