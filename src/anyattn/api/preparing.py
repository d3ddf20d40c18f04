"""Checks a call's arguments and finds its plan."""

from __future__ import annotations

from typing import Any, NamedTuple

from anyattn import dispatch
from anyattn.api.arguments import borrow, floats, number, on_host, probability
from anyattn.api.options import Options, Placement
from anyattn.api.unchecked import Unchecked
from anyattn.arrays import Array
from anyattn.backends.protocol import Plan, Tiles
from anyattn.dtypes import FLOAT32, FLOAT64, DType
from anyattn.errors import InputError
from anyattn.expr.bounds import bound
from anyattn.expr.nodes import Function
from anyattn.expr.promotion import rules_of
from anyattn.expr.recorder import Borrow
from anyattn.expr.trace import MASK_LEAVES, SCORE_LEAVES, trace
from anyattn.frameworks import framework_of, parse_dtype
from anyattn.problem import options as checks
from anyattn.problem import sequences
from anyattn.problem.aliasing import check_separate
from anyattn.problem.dropout import Dropout
from anyattn.problem.model import (
    NO_EXTRAS,
    Extras,
    Inputs,
    Problem,
    Ragged,
    Request,
    Sequences,
    Variant,
)
from anyattn.problem.positions import check_alignment
from anyattn.problem.scores import box_of
from anyattn.problem.sequences import Integers

_FIRST_EXTRA = Options._fields.index("bias")
_SMALLEST_CAP, _LARGEST_CAP = 1e-30, 1e30


class Call(NamedTuple):
    """A checked call, ready to run."""

    problem: Problem
    plan: Plan
    inputs: Inputs
    out: Array | None


def prepare_call(
    q: Any, k: Any, v: Any, options: Options, placement: Placement | None, *, training: bool = False
) -> Call:
    (
        scale, causal, window, q_offset, mask, kv_lengths, q_lengths, dropout_p, seed,
        layout, out, out_dtype, return_lse, backend, tiles, validate,
    ) = options[:_FIRST_EXTRA]  # fmt: skip
    if backend is not None:
        backend = dispatch.backend_name(backend)
    dropout = None
    if type(dropout_p) is not float or dropout_p:
        dropout = _dropout(dropout_p, seed, q)
    if tiles is not None and not isinstance(tiles, Tiles):
        raise InputError(f"tiles must be an anyattn.Tiles, got {checks.shown(tiles)}")

    given_q = q
    q, k, v = borrow("q", q), borrow("k", k), borrow("v", v)
    if mask is not None:
        mask = borrow("mask", mask)
    if out is not None:
        borrow("out", out)
        out = framework_of("out", out).borrow_for_writing("out", out)
    variant = None
    for extra in options[_FIRST_EXTRA:]:
        if extra is not None or dropout:
            variant = _VariantArguments(options, dropout, given_q)
            break
    unchecked = None
    trusts = validate is not True and not checks.flag("validate", validate)
    if trusts and dispatch.backend_name(backend, q.form.device) == "triton":
        unchecked = Unchecked(q.form.device, placement)
    ragged = placement and not unchecked and _RaggedArguments(placement)
    # A warm call makes its tuples directly, which takes half as long as their constructors do.
    request = tuple.__new__(Request, (
        q.form,
        k.form,
        v.form,
        mask and mask.form,
        out and out.form,
        None if out_dtype is None else parse_dtype("out_dtype", out_dtype),
        None if scale is None else number("scale", scale),
        causal is not False and checks.flag("causal", causal),
        None if window is None else checks.window(window),
        str(layout),
        return_lse is not False and checks.flag("return_lse", return_lse),
        variant and variant.structure(),
        ragged.structure() if ragged else unchecked and unchecked.ragged,
        training,
        q_lengths is not None,
    ))  # fmt: skip
    problem, plan = dispatch.prepare(request, backend, tiles)

    located = None
    may_be_ambiguous = kv_lengths is not None and q_offset is None and q_lengths is None
    if unchecked and unchecked.keeps("q_offset", "q_offsets", q_offset, problem.batch):
        q_offset = None
    if ragged:
        located, kv_lengths = ragged.locate(problem, on_host("kv_lengths", kv_lengths))
    elif unchecked and unchecked.keeps("kv_lengths", "kv_lengths", kv_lengths, problem.batch):
        kv_lengths = None
    elif kv_lengths is not None or (unchecked and problem.is_paged):
        kv_lengths = _per_batch("kv_lengths", kv_lengths, problem, 0, problem.keys)
    if unchecked and unchecked.keeps("q_lengths", "q_lengths", q_lengths, problem.batch):
        q_lengths = None
    elif q_lengths is not None:
        q_lengths = _per_batch("q_lengths", q_lengths, problem, 0, problem.q.shape[2])
        if located:
            sequences.check_within("q_lengths", q_lengths, located.q_rows, "queries")
    if q_offset is not None:
        q_offset = _per_batch("q_offset", q_offset, problem, -checks.MAX_OFFSET, checks.MAX_OFFSET)
    inputs = tuple.__new__(Inputs, (
        q, k, v, mask, kv_lengths, q_offset, NO_EXTRAS, located, unchecked and unchecked.arrays,
        q_lengths,
    ))  # fmt: skip
    if may_be_ambiguous and not (unchecked and unchecked.holds_lengths):
        check_alignment(problem, inputs)
    if variant:
        inputs = inputs._replace(extras=variant.data(problem, inputs))
    if out is not None:
        check_separate(out, inputs)
    return tuple.__new__(Call, (problem, plan, inputs, out))


def _per_batch(name: str, value: Any, problem: Problem, lowest: int, highest: int) -> Integers:
    values = value if type(value) is int else on_host(name, value)
    return checks.per_batch(name, values, problem.batch, lowest, highest)


def _dropout(dropout_p: Any, seed: Any, q: Any) -> Dropout | None:
    share = probability("dropout_p", dropout_p)
    if not share:
        return None
    seed = framework_of("q", q).draw_seed() if seed is None else on_host("seed", seed)
    return Dropout(share, checks.whole_number("seed", seed, -(2**63), 2**64 - 1) % 2**64)


def traced(name: str, function: Any, q: Any, borrow: Borrow = borrow) -> Function | None:
    """`score_mod` or `mask_mod` as an expression, unless it is one already."""
    if function is None or isinstance(function, Function):
        return function

    def dtype_of(dtype: DType) -> Any:
        return framework_of("q", q).own_dtype(dtype)

    scores = FLOAT64 if getattr(getattr(q, "dtype", None), "itemsize", 0) == 8 else FLOAT32
    if name == "score_mod":
        return trace(name, function, SCORE_LEAVES, "float", borrow, scores, rules_of(q), dtype_of)
    return trace(name, function, MASK_LEAVES, "bool", borrow, scores, rules_of(q), dtype_of)


class _VariantArguments:
    def __init__(self, options: Options, dropout: Dropout | None, q: Any) -> None:
        self._dropout = dropout
        self._arrays: dict[str, Any] = {
            name: floats(name, value)
            for name in ("bias", "q_scale", "k_scale", "v_scale", "alibi_slopes", "sinks")
            if (value := getattr(options, name)) is not None
        }
        self._softcap = None if options.softcap is None else number("softcap", options.softcap)
        if self._softcap is not None and not _SMALLEST_CAP <= self._softcap <= _LARGEST_CAP:
            raise InputError(
                f"softcap must be positive, from {_SMALLEST_CAP:g} to {_LARGEST_CAP:g}, "
                f"or None for no cap; got {self._softcap:g}"
            )
        functions = (traced(name, getattr(options, name), q) for name in ("score_mod", "mask_mod"))
        self._functions = [function for function in functions if function]

    def structure(self) -> Variant:
        parts: dict[str, Any] = {name: array.form for name, array in self._arrays.items()}
        parts |= {function.name: function.expression for function in self._functions}
        return Variant(softcap=self._softcap is not None, dropout=bool(self._dropout), **parts)

    def data(self, problem: Problem, inputs: Inputs) -> Extras:
        for function in self._functions:
            for table in function.tables:
                if table.form.device not in ("cpu", problem.q.device):
                    raise InputError(
                        f"an array in {function.name} is on device {table.form.device} and q on "
                        f"{problem.q.device}; move them to one"
                    )
        bounded: dict[str, Any] = {
            each.name: bound(each, box_of(problem, inputs)) for each in self._functions
        }
        return Extras(softcap=self._softcap, dropout=self._dropout, **self._arrays | bounded)


class _RaggedArguments:
    def __init__(self, placement: Placement) -> None:
        cu_seqlens_q, cu_seqlens_k, block_table, self._is_paged = placement
        self._q_offsets = None
        if cu_seqlens_q is not None or not self._is_paged:
            self._q_offsets = sequences.offsets(
                "cu_seqlens_q", on_host("cu_seqlens_q", cu_seqlens_q)
            )
        if self._is_paged:
            block_table = on_host("block_table", block_table)
            self._keys = sequences.integer_array("block_table", block_table, ("B", "max_pages"))
        else:
            self._keys = sequences.offsets("cu_seqlens_k", on_host("cu_seqlens_k", cu_seqlens_k))

    def structure(self) -> Ragged:
        if self._is_paged:
            return Ragged(len(self._keys), self._q_offsets is not None, self._keys.shape[1])
        return Ragged(len(self._keys) - 1, True, None)

    def locate(self, problem: Problem, kv_lengths: Any) -> tuple[Sequences, Integers]:
        if self._is_paged:
            return sequences.paged(problem, self._q_offsets, self._keys, kv_lengths)
        assert self._q_offsets is not None
        return sequences.packed(problem, self._q_offsets, self._keys, kv_lengths)
