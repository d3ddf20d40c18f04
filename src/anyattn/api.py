"""The public calls."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn import dispatch
from anyattn.arrays import Array
from anyattn.backends.protocol import Explanation, Plan, Tiles
from anyattn.errors import InputError, UnsupportedError
from anyattn.frameworks import framework_of, parse_dtype
from anyattn.problem import options as checks
from anyattn.problem.aliasing import check_separate
from anyattn.problem.model import Inputs, Problem, Request


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: Any = None,
    mask: Any = None,
    kv_lengths: Any = None,
    mask_mod: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    bias: Any = None,
    score_mod: Any = None,
    sinks: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
    layout: str = "bhsd",
    out: Any = None,
    out_dtype: Any = None,
    return_lse: bool = False,
    backend: str | None = None,
    tiles: Tiles | None = None,
) -> Any:
    """Exact attention, `softmax(scale * q k^T + mask) v`, in memory linear in the lengths.

    Query row i stands at position `p = i + q_offset`. A row that sees no key gives zeros.

    Args:
        q, k, v: `(B, H, S, D)`, `(H, S, D)` or `(S, D)` NumPy, PyTorch or DLPack arrays with any
            strides. q's heads are a multiple of k's and v's, and v may have its own head size.
        scale: Multiplies the scores. The default is `1 / sqrt(D)`.
        causal: Hides keys `j > p`.
        window: `(left, right)` keeps keys `p - left <= j <= p + right`; None is no bound.
        q_offset: An int, or one for each batch entry. The default, keys minus queries, aligns
            the last query with the last key; 0 aligns the first with the first.
        mask: Broadcasts to `(B, H, Sq, Sk)`. True keeps a key; floats are added to the scores.
        kv_lengths: The number of keys in use in each batch entry.
        layout: "bhsd", or "bshd" for `(B, S, H, D)`.
        out: An array to write the result into.
        out_dtype: The result's type, if not q's.
        return_lse: Also return the log of the softmax denominator, `(B, H, Sq)`.
        backend: "cpu", or "reference" for plain float64.
        tiles: Overrides the planner's block sizes.

    The other keywords are reserved, and raise `UnsupportedError` when given; `seed` alone, with
    no dropout to decide, is ignored.

    Returns:
        An array of q's kind, or `(out, lse)`.
    """
    arguments = (
        q, k, v, scale, causal, window, q_offset, mask, kv_lengths, mask_mod, softcap,
        alibi_slopes, bias, score_mod, sinks, q_scale, k_scale, v_scale, dropout_p, seed,
        layout, out, out_dtype, return_lse, backend, tiles,
    )  # fmt: skip
    # torch.compile would rewrite the code below without seeing what the addresses point to.
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        from anyattn.frameworks.torch_compile import call_eagerly

        return call_eagerly(_attend, q, out, arguments)
    return _attend(q, out, arguments)


def _attend(q: Any, out: Any, arguments: tuple[Any, ...]) -> Any:
    problem, plan, inputs, given_out = prepare(*arguments)
    framework = framework_of("q", q)
    result = given_out or framework.allocate(problem.out.dtype, problem.out_shape)
    lse = problem.lse_shape and framework.allocate(problem.sum_dtype, problem.lse_shape)
    plan.run(inputs, result, lse or None)
    if given_out is None:
        out = framework.finish(result, q)
    return (out, framework.finish(lse, q)) if lse else out


def explain(q: Any, k: Any, v: Any, **options: Any) -> Explanation:
    """How `attention` would run with these arguments. Nothing is computed or compiled."""
    call = prepare(q, k, v, **options)
    return call.plan.explain(call.inputs)


class Call(NamedTuple):
    """A checked call, ready to run."""

    problem: Problem
    plan: Plan
    inputs: Inputs
    out: Array | None


def prepare(
    q: Any,
    k: Any,
    v: Any,
    scale: Any = None,
    causal: Any = False,
    window: Any = None,
    q_offset: Any = None,
    mask: Any = None,
    kv_lengths: Any = None,
    mask_mod: Any = None,
    softcap: Any = None,
    alibi_slopes: Any = None,
    bias: Any = None,
    score_mod: Any = None,
    sinks: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    dropout_p: Any = 0.0,
    seed: Any = None,
    layout: Any = "bhsd",
    out: Any = None,
    out_dtype: Any = None,
    return_lse: Any = False,
    backend: Any = None,
    tiles: Any = None,
) -> Call:
    """Checks `attention`'s arguments and finds their plan."""
    if backend is not None:
        backend = dispatch.backend_name(backend)
    reserved = (mask_mod, softcap, alibi_slopes, bias, score_mod, sinks, q_scale, k_scale, v_scale)
    for index, value in enumerate(reserved):
        if value is not None:
            raise dispatch.unsupported(_RESERVED[index], dispatch.backend_name(backend))
    if (type(dropout_p) is not float or dropout_p) and _probability("dropout_p", dropout_p):
        raise dispatch.unsupported("dropout_p", dispatch.backend_name(backend))
    if tiles is not None and not isinstance(tiles, Tiles):
        raise InputError(f"tiles must be an anyattn.Tiles, got {checks.shown(tiles)}")

    q, k, v = _borrow("q", q), _borrow("k", k), _borrow("v", v)
    if mask is not None:
        mask = _borrow("mask", mask)
    if out is not None:
        _borrow("out", out)
        out = framework_of("out", out).borrow_for_writing("out", out)
    request = Request(
        q.form,
        k.form,
        v.form,
        mask and mask.form,
        out and out.form,
        None if out_dtype is None else parse_dtype("out_dtype", out_dtype),
        None if scale is None else _number("scale", scale),
        causal is not False and checks.flag("causal", causal),
        None if window is None else checks.window(window),
        str(layout),
        return_lse is not False and checks.flag("return_lse", return_lse),
    )
    problem, plan = dispatch.prepare(request, backend, tiles)

    if kv_lengths is not None:
        kv_lengths = _per_batch("kv_lengths", kv_lengths, problem, 0, problem.keys)
    if q_offset is not None:
        q_offset = _per_batch("q_offset", q_offset, problem, -checks.MAX_OFFSET, checks.MAX_OFFSET)
    inputs = Inputs(q, k, v, mask, kv_lengths, q_offset)
    if out is not None:
        check_separate(out, inputs)
    return Call(problem, plan, inputs, out)


_RESERVED = (
    "mask_mod", "softcap", "alibi_slopes", "bias", "score_mod", "sinks",
    "q_scale", "k_scale", "v_scale",
)  # fmt: skip


def _borrow(name: str, array: Any) -> Array:
    framework = framework_of(name, array)
    if framework.needs_gradient(array):
        raise UnsupportedError(
            f"{name} requires gradients, and no back end has a backward pass yet; "
            "call under torch.no_grad() or detach it"
        )
    return framework.borrow(name, array)


def _on_host(name: str, value: Any) -> Any:
    """A small array of any framework as a NumPy array; anything else as it is."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return value
    array = _borrow(name, value)
    if array.form.device != "cpu" or array.form.dtype.kind == "other":
        raise InputError(
            f"{name} must hold real numbers in host memory, "
            f"got {array.form.dtype} on device {array.form.device}"
        )
    return array.to_numpy()


def _number(name: str, value: Any) -> float:
    return checks.finite_number(name, value if type(value) is float else _on_host(name, value))


def _probability(name: str, value: Any) -> float:
    number = _number(name, value)
    if not 0 <= number <= 1:
        raise InputError(f"{name} must lie from 0 to 1, got {checks.shown(value)}")
    return number


def _per_batch(
    name: str, value: Any, problem: Problem, lowest: int, highest: int
) -> NDArray[np.int64]:
    return checks.per_batch(name, _on_host(name, value), problem.batch, lowest, highest)
