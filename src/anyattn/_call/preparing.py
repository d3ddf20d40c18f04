"""Validates a call in Python, and finds its plan.

A warm call on the CPU does without this, unless the native entry refuses it and it needs words.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from anyattn._backends import dispatch
from anyattn._backends.protocol import Plan
from anyattn._call.parsing import on_host, parsed
from anyattn._call.unchecked import Unchecked
from anyattn._core import checks
from anyattn._core.arrays import Array
from anyattn._core.errors import InputError
from anyattn._expr.bounds import bound
from anyattn._problem import sequences
from anyattn._problem.aliasing import check_separate
from anyattn._problem.dropout import Dropout
from anyattn._problem.model import (
    NO_EXTRAS,
    Extras,
    Inputs,
    Problem,
    Ragged,
    Request,
    Sequences,
    Variant,
)
from anyattn._problem.options import FLOAT_ARRAYS, FUNCTIONS, MAX_OFFSET, Arguments, names_of
from anyattn._problem.positions import check_alignment
from anyattn._problem.scores import box_of
from anyattn._problem.sequences import Integers

_EXTRA_ARRAYS = tuple(name for name in names_of(*FLOAT_ARRAYS) if name != "mask")


class Call(NamedTuple):
    """A checked call, ready to run."""

    problem: Problem
    plan: Plan
    inputs: Inputs
    out: Array | None


def prepare_call(arguments: Arguments, *, training: bool = False) -> Call:
    given = parsed(arguments)
    q, k, v, mask, out = given.q, given.k, given.v, given.mask, given.out
    kv_lengths, q_lengths, q_offset = given.kv_lengths, given.q_lengths, given.q_offset
    variant = _variant_of(given)
    unchecked = ragged = None
    if not given.validate and dispatch.backend_for(given.backend, q.form.device).keeps_unchecked:
        unchecked = Unchecked(given)
    elif given.block_table is not None or given.cu_seqlens_k is not None:
        ragged = _RaggedArguments(given)
    # Making a tuple directly takes half as long as its constructor does.
    request = tuple.__new__(Request, (
        q.form, k.form, v.form, mask and mask.form, out and out.form, given.out_dtype,
        given.scale, given.causal, given.window, given.layout, given.return_lse, variant,
        ragged.structure() if ragged else unchecked and unchecked.ragged,
        training, q_lengths is not None,
    ))  # fmt: skip
    problem, plan = dispatch.prepare(request, given.backend, given.tiles)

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
        q_offset = _per_batch("q_offset", q_offset, problem, -MAX_OFFSET, MAX_OFFSET)
    if out or ragged or not (kv_lengths is None and q_lengths is None and q_offset is None):
        given = given._replace(
            out=None,
            q_offset=q_offset,
            q_lengths=q_lengths,
            kv_lengths=None if given.kv_lengths is None else kv_lengths,
            **(ragged.arrays if ragged else {}),
        )
    inputs = tuple.__new__(Inputs, (
        q, k, v, mask, kv_lengths, q_offset, NO_EXTRAS, located, unchecked and unchecked.arrays,
        q_lengths, given,
    ))  # fmt: skip
    if may_be_ambiguous and not (unchecked and unchecked.holds_lengths):
        check_alignment(problem, inputs)
    if variant:
        inputs = inputs._replace(extras=_extras_of(given, problem, inputs))
    if out is not None:
        check_separate(out, inputs)
    return tuple.__new__(Call, (problem, plan, inputs, out))


def _per_batch(name: str, value: Any, problem: Problem, lowest: int, highest: int) -> Integers:
    values = value if type(value) is int else on_host(name, value)
    return checks.per_batch(name, values, problem.batch, lowest, highest)


def _variant_of(given: Arguments) -> Variant | None:
    parts: dict[str, Any] = {
        name: array.form for name in _EXTRA_ARRAYS if (array := getattr(given, name))
    }
    parts |= {name: it.expression for name in FUNCTIONS if (it := getattr(given, name))}
    if not (parts or given.softcap or given.dropout_p):
        return None
    return Variant(softcap=bool(given.softcap), dropout=bool(given.dropout_p), **parts)


def _extras_of(given: Arguments, problem: Problem, inputs: Inputs) -> Extras:
    parts = {name: getattr(given, name) for name in _EXTRA_ARRAYS}
    for name in FUNCTIONS:
        if function := getattr(given, name):
            for table in function.tables:
                if table.form.device not in ("cpu", problem.q.device):
                    raise InputError(
                        f"an array in {name} is on device {table.form.device} and q on "
                        f"{problem.q.device}; move them to one"
                    )
            parts[name] = bound(function, box_of(problem, inputs))
    dropout = Dropout(given.dropout_p, given.seed) if given.dropout_p else None
    return Extras(softcap=given.softcap, dropout=dropout, **parts)


class _RaggedArguments:
    def __init__(self, given: Arguments) -> None:
        self.arrays: dict[str, Any] = {
            name: sequences.offsets(name, on_host(name, value))
            for name in ("cu_seqlens_q", "cu_seqlens_k")
            if (value := getattr(given, name)) is not None
        }
        if given.block_table is not None:
            table = on_host("block_table", given.block_table)
            self.arrays["block_table"] = sequences.integer_array(
                "block_table", table, ("B", "max_pages")
            )

    def structure(self) -> Ragged:
        if (table := self.arrays.get("block_table")) is not None:
            return Ragged(len(table), "cu_seqlens_q" in self.arrays, table.shape[1])
        return Ragged(len(self.arrays["cu_seqlens_k"]) - 1, True, None)

    def locate(self, problem: Problem, kv_lengths: Any) -> tuple[Sequences, Integers]:
        arrays = self.arrays
        if "block_table" in arrays:
            q_offsets = arrays.get("cu_seqlens_q")
            return sequences.paged(problem, q_offsets, arrays["block_table"], kv_lengths)
        return sequences.packed(problem, arrays["cu_seqlens_q"], arrays["cu_seqlens_k"], kv_lengths)
