"""Every operator that a back end lowers, against NumPy's float64 and int64, in a few kernels.

Each row of a call runs one operator. Floats are lowered in one way where they decide something and
in another where they only move a score, so they run in a `mask_mod` and in a `score_mod`.
"""

import itertools
from contextlib import suppress

import numpy as np
import pytest
from gpu_runs import all_rules

import anyattn
from anyattn import table
from anyattn._api import prepare
from anyattn._core import dtypes
from anyattn._expr.functions import FUNCTIONS
from anyattn._expr.nodes import NARROW
from anyattn._expr.trace import trace
from anyattn._problem.scores import functions_of

pytestmark = pytest.mark.every_case

SMALL = np.array([0, 1, -1, 2, -2, 3, -3, 7, -7, 12, 41, 63, -64, 82, 1000, -999])
PAST_32_BITS = [2**31, -(2**31) - 1, 2**32 + 5, 1 - 2**40, 2**53 + 1, 2**62 + 3, 2**63 - 1]
LARGE = np.array([0, 1, -1, 3, -7, 64, 2**24 + 1, *PAST_32_BITS, -(2**63)])
SIZES = [1e-6, 0.25, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7.25, 41, 82, 1000.5, 1e9]
DOUBLES = np.array([0, *SIZES, *np.negative(SIZES), np.nan, np.inf, -np.inf])
FLOATS = DOUBLES.astype(np.float32)


def numpys(names, arity=1):
    return {name: lambda *xy, it=name: getattr(np, it)(*xy[:arity]) for name in names.split()}


def casts(names, gain=1):
    return {
        f"to {name}": lambda x, y, it=name: (x * gain).astype(dtypes.by_name(it).numpy)
        for name in names.split()
    }


def whole(x):
    return np.where(abs(x) < 1e7, x, 0).astype(np.int64)


ON_NUMBERS = {
    **numpys("add subtract multiply floor_divide mod minimum maximum less less_equal equal", 2),
    **numpys("negative abs"),
    **casts("bool"),
    "where": lambda x, y: np.where(x > 2, x, y),
    "cube": lambda x, y: x**3,
    "from bool": lambda x, y: (x < y).astype(x.dtype),
}
ON_INTEGERS = {
    **ON_NUMBERS,
    **numpys("bitwise_and bitwise_or bitwise_xor", 2),
    **numpys("invert"),
    **casts("int8 int16 uint8 uint16", gain=77),
    "bool &": lambda x, y: (x < 3) & (y < 3),
    "bool |": lambda x, y: (x < 3) | (y < 3),
    "bool ^": lambda x, y: (x < 3) ^ (y < 3),
    "bool ~": lambda x, y: ~(x < y),
    "bool where": lambda x, y: np.where(x < y, x < 3, y < 0),
}
ELEMENTARY = {
    **numpys("exp exp2 expm1 log log2 log10 tanh sin cos"),
    "float exponent": lambda x, y: np.maximum(x, -1e9) ** np.clip(y, -3, 3),
    "negative exponent": lambda x, y: x**-2,
}
ON_FLOATS = {
    **ON_NUMBERS,
    **ELEMENTARY,
    **numpys("floor rint sqrt"),
    **numpys("divide", 2),
    **casts("float16 bfloat16"),
    "detach": lambda x, y: x if isinstance(x, np.ndarray) else x.detach(),
    "to int": lambda x, y: whole(x),
    "from int": lambda x, y: whole(x).astype(x.dtype),
}
GROUPS = {
    "32-bit integers": (ON_INTEGERS, SMALL),
    "64-bit integers": (ON_INTEGERS | casts("int32 uint32"), LARGE),
    "float32": (ON_FLOATS, FLOATS),
    "float64": (
        ON_FLOATS | casts("float32") | {"from float32": lambda x, y: x.astype("f4").astype("f8")},
        DOUBLES,
    ),
}
# The rounding of an exponent costs more the larger it is. The rest are correctly rounded.
ULPS = dict.fromkeys(ELEMENTARY, 16) | dict.fromkeys(["exp", "expm1", "float exponent"], 128)
ULPS |= {"sqrt": 2, "floor_divide": 2, "cube": 2}

BACKENDS = ["reference", *all_rules()]
CANNOT = {("webgpu", "float64")}


def bounds(name, exact, dtype, extra_ulps=0):
    """The nearest number of `dtype` on each side of what is allowed. Tiny results may vanish."""
    limits = np.finfo(dtype)
    margin = (ULPS.get(name, 0) + extra_ulps) * limits.eps * abs(exact)
    margin += 2 * limits.eps if name in ("sin", "cos") else limits.tiny
    margin = np.where(np.isfinite(exact), margin, 0)
    low, high = exact - margin, exact + margin
    below, above = low.astype(dtype), high.astype(dtype)
    below = np.where(below > low, np.nextafter(below, -np.inf), below)
    return np.stack([below, np.where(above < high, np.nextafter(above, np.inf), above)])


def exact_results(operators, x, y):
    wide = np.float64 if x.dtype.kind == "f" else np.int64
    return [f(x.astype(wide), y.astype(wide)).astype(wide) for f in operators.values()]


def by_row(operators, rows_of_each, i, x, y):
    result, chosen = x, i // rows_of_each
    for number, f in enumerate(operators.values()):
        result = np.where(chosen == number, f(x, y).astype(x.dtype), result)
    return result


def assert_none(failed, operators, x, y):
    """`failed` has an operator for each index of its first axis."""
    found = {
        name: [*zip(x[at].tolist(), y[at].tolist(), strict=True)][:4]
        for name, at in zip(operators, failed, strict=True)
        if at.any()
    }
    assert not found, f"wrong: {', '.join(found)}; at {found}"


def revealing(heads, rows, keys):
    """v is the identity, so the result holds the weights."""
    q, k = np.zeros((heads, rows, 8), np.float32), np.zeros((heads, keys, 8), np.float32)
    return q, k, np.tile(np.eye(keys, dtype=np.float32), (heads, 1, 1))


@pytest.mark.parametrize(
    ("backend", "group"), [it for it in itertools.product(BACKENDS, GROUPS) if it not in CANNOT]
)
@np.errstate(all="ignore")
def test_in_a_mask_mod(backend, group):
    """A key supplies x and a row y. The key is kept if the result is right."""
    operators, values = GROUPS[group]
    count, is_float = len(values), values.dtype.kind == "f"
    exact = exact_results(operators, *np.meshgrid(values, values))
    if is_float:
        right = np.hstack([bounds(*it, values.dtype) for it in zip(operators, exact, strict=True)])
    else:
        right = np.vstack(exact)[None]
    # The keys come again with wrong answers, or a kernel that hid nothing would pass.
    answers = table(np.dstack([right, np.full_like(right, 12345) if is_float else right ^ 1]))
    xs, ys = np.tile(values, 2), np.tile(values, len(operators))

    def mask_mod(b, h, i, j):
        result = by_row(operators, count, i, table(xs)[j], table(ys)[i])
        if not is_float:
            return result == answers[0, i, j]
        low, high = answers[0, i, j], answers[1, i, j]
        return (low <= result) & (result <= high) | (low != low) & (result != result)

    arrays = revealing(1, len(ys), len(xs))
    if values is SMALL:
        call = prepare(*arrays, mask_mod=mask_mod)
        assert functions_of(call.problem, call.inputs)["mask_mod"].magnitude < 2**31
    kept = anyattn.attention(*arrays, mask_mod=mask_mod, backend=backend) > 0
    failed = kept.reshape(len(operators), count, -1) != (np.arange(len(xs)) < count)
    assert_none(failed, operators, *np.meshgrid(xs, values))


@pytest.mark.parametrize(
    "backend", [name for name, rules in all_rules().items() if not rules.refuses("score_mod")]
)
@np.errstate(all="ignore")
def test_in_a_score_mod(backend):
    """With one key, a row's log-sum-exp is its score."""
    x, y = FLOATS, np.random.default_rng(0).permutation(FLOATS)
    xs, ys = np.tile(x, len(ON_FLOATS)), np.tile(y, len(ON_FLOATS))

    def score_mod(score, b, h, i, j):
        return by_row(ON_FLOATS, len(x), i, score + table(xs)[i], score + table(ys)[i])

    options = {"score_mod": score_mod, "return_lse": True, "backend": backend}
    scores = anyattn.attention(*revealing(1, len(xs), 1), **options)[1].reshape(-1, len(x))
    exact = zip(ON_FLOATS, exact_results(ON_FLOATS, x, y), strict=True)
    low, high = np.stack([bounds(*it, np.float32, extra_ulps=4) for it in exact], axis=1)
    # An infinite score gives NaN, as a NaN does.
    is_right = np.where(high < np.inf, (low <= scores) & (scores <= high), ~(scores < np.inf))
    assert_none(~is_right, ON_FLOATS, x, y)


@pytest.mark.parametrize("backend", BACKENDS)
def test_tables_of_every_dtype(backend):
    rng, tables = np.random.default_rng(0), {}
    for dtype in dtypes._BY_NAME.values():
        if dtype.kind == "int":
            limits = np.iinfo(dtype.numpy)
            drawn = rng.integers(limits.min, min(limits.max, 2**63 - 1), 16)
        else:
            drawn = rng.integers(-40, 40, 16) / 8 if dtype.kind == "float" else rng.random(16) < 0.5
        if (backend, dtype.name) not in CANNOT:
            tables[dtype] = drawn.astype(dtype.numpy)
    is_right = np.arange(16) % 3 > 0
    floats = table(np.stack([x.astype(np.float32) for x in tables.values()]) + ~is_right)
    integers = table(np.stack([x.astype(np.int64) for x in tables.values()]) ^ ~is_right)

    def mask_mod(b, h, i, j):
        keep, answers = False, (integers[h, j], floats[h, j])
        for head, (dtype, values) in enumerate(tables.items()):
            answer = answers[dtype.kind == "float"]
            keep |= (h == head) & (table(values)[j].astype(answer.dtype) == answer)
        return keep

    arrays = revealing(len(tables), 1, 16)
    kept = anyattn.attention(*arrays, mask_mod=mask_mod, backend=backend)[:, 0] > 0
    assert not [it.name for it, row in zip(tables, kept, strict=True) if any(row != is_right)]


def steps(function, *operand_types):
    """What `function` records, in order: the operator, its kind, its operand's, and any dtype."""
    found = []

    def run(index):
        operands = [index.astype(dtype) for dtype in operand_types]
        first = len(index._recorder.nodes)
        last = function(*operands)._position
        nodes = index._recorder.nodes
        for it in nodes[first : last + 1]:
            narrowed = NARROW[it.slot].name if it.op in ("wrap", "narrow") else ""
            if it.arguments:
                found.append((it.op, it.kind, nodes[it.arguments[0]].kind, narrowed))
        return True

    trace("function", run, ("q",), "bool", None, dtypes.FLOAT32)
    return found


def test_every_operator_of_the_package_is_the_last_step_of_a_case():
    functions = {*FUNCTIONS.values(), *casts(" ".join(dtypes._BY_NAME)).values()}
    functions |= {lambda x, f=f: f(x, 3) for f in functions}
    possible = set()
    for function, arity in itertools.product(functions, (1, 2, 3)):
        for types in itertools.product([bool, np.int64, np.float32, np.float64], repeat=arity):
            with suppress(anyattn.InputError, anyattn.UnsupportedError):
                possible.update(steps(function, *types))
    checked = {
        steps(function, values.dtype, values.dtype)[-1]
        for operators, values in GROUPS.values()
        for function in operators.values()
    }
    assert not possible - checked
    assert not checked - possible
