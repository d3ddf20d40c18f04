"""Fills the records of `arguments` from a problem and its data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn.arrays import Array, Form, address_of
from anyattn.backends.cpu import arguments, mask_scan
from anyattn.backends.cpu.division import Division
from anyattn.backends.cpu.expressions import captures
from anyattn.backends.cpu.rows import MAX_LENGTH
from anyattn.backends.protocol import Gradients, Results
from anyattn.expr.bounds import Bounded
from anyattn.problem.model import NO_EXTRAS, Inputs, Problem
from anyattn.problem.positions import keys_of, offsets_of, queries_of
from anyattn.problem.scores import adjustment
from anyattn.problem.shapes import as_bhsd
from anyattn.problem.visibility import reach
from anyattn.runtime.job import Job
from anyattn.runtime.pool import nap_fields

ABSENT = (0,) * len(arguments.OPTIONAL)
_POSITIONS = {name: position for position, name in enumerate(arguments.OPTIONAL)}


class OptionalArrays:
    """The addresses of `arguments.OPTIONAL` for one call, and what keeps them valid."""

    def __init__(self, problem: Problem, inputs: Inputs, scans: Mapping[str, Job]) -> None:
        self.addresses = list(ABSENT)
        self._owners: list[object] = []
        self._functions: list[tuple[Bounded, NDArray[np.int64]]] = []
        self.add("kv_lengths", inputs.kv_lengths)
        self.add("q_offsets", inputs.q_offsets)
        for name, scan in scans.items():
            array = inputs.dense_mask(name)
            spans = np.empty((scan.work.units, len(mask_scan.SPAN.fields)), np.int64)
            scan.run((array, spans), self.add(name, array), self.add(f"{name}_spans", spans))
        if inputs.sequences:
            self.add("block_table", inputs.sequences.block_table)
        if inputs.extras is not NO_EXTRAS:
            self._add_extras(problem, inputs)

    def add(self, name: str, array: Any) -> int:
        if array is not None:
            self._owners.append(array)
            address = array.address if isinstance(array, Array) else address_of(array)
            self.addresses[_POSITIONS[name]] = address
        return self.addresses[_POSITIONS[name]]

    def raise_any_fault(self) -> None:
        for function, block in self._functions:
            captures.raise_any_fault(function, block)

    def _add_extras(self, problem: Problem, inputs: Inputs) -> None:
        extras = inputs.extras
        for name in (*arguments.SCALES, "sinks"):
            self.add(name, getattr(extras, name))
        adjusts = extras.softcap is not None or extras.alibi_slopes
        functions = (
            adjustment(problem, inputs) if adjusts else None,
            extras.score_mod,
            extras.mask_mod,
        )
        for name, function in zip(arguments.FUNCTIONS, functions, strict=True):
            if function:
                block = captures.pack(function)
                self._functions.append((function, block))
                self.add(name, block)
        if dropout := extras.dropout:
            signed_seed = (dropout.seed + 2**63) % 2**64 - 2**63
            fields = {"seed": signed_seed, "threshold": dropout.threshold, "gain": dropout.gain}
            self.add("dropout", np.frombuffer(arguments.DROPOUT.pack(fields), np.int64).copy())


class Sequence(NamedTuple):
    """The first fields of `arguments.SEQUENCE`."""

    entry: int
    q_start: int
    queries: int
    k_start: int
    length: int
    offset: int


def sequences_of(problem: Problem, inputs: Inputs) -> list[Sequence]:
    """A ragged batch's sequences, heaviest first."""
    queries, places = queries_of(problem, inputs), inputs.sequences
    q_starts, k_starts = (places.q_starts, places.k_starts) if places else (0 * queries,) * 2
    keys, offsets = keys_of(problem, inputs), offsets_of(problem, inputs)
    columns = (column.tolist() for column in (q_starts, queries, k_starts, keys, offsets))
    sequences = map(Sequence._make, zip(range(len(queries)), *columns, strict=True))
    return sorted(sequences, key=lambda each: -each.queries * each.length)


def sequence_table(sequences: list[Sequence], division: Division) -> NDArray[np.int64]:
    records, first_unit = [], 0
    for sequence, units in zip(sequences, division.segment_units, strict=True):
        records.append((*sequence, first_unit, units))
        first_unit += units * division.segments
    return np.array(records, np.int64)


def pack_gradients(results: Results, gradients: Gradients) -> bytes:
    arrays = (results.grad_out, results.grad_lse, *gradients)
    fields = {
        name: array.address if array else 0
        for name, array in zip(arguments.GRADIENTS, arrays, strict=True)
    }
    forms = [array.form for array in (gradients.mask, gradients.bias) if array]
    fields["units_share_gradients"] = any(
        form.without_repeats().shape[:2] != form.shape[:2] for form in forms
    )
    strides = arguments.pack_strides(array.form if array else None for array in arrays)
    return arguments.BACKWARD.pack(fields | nap_fields()) + strides


def pack_shape(problem: Problem, other_forms: dict[str, Form]) -> bytes:
    left, right = reach(problem)
    page_size = max(problem.k.shape[2], 1)
    # With this many fractional bits, a product gives the exact quotient of every key.
    page_shift = MAX_LENGTH.bit_length() + page_size.bit_length()
    fields = {
        "kv_heads": problem.kv_heads,
        "group": problem.group,
        "queries": problem.queries,
        "keys": problem.keys,
        "left": left,
        "right": right,
        "scale": problem.scale,
        "page_size": page_size,
        "page_factor": -(-(1 << page_shift) // page_size),
        "page_shift": page_shift,
        "table_width": (problem.ragged and problem.ragged.pages_per_sequence) or 0,
    }
    forms = problem.variant._asdict() | vars(problem)
    for name, numbers in (("lse", 1), ("stats", 2)):
        # As in q, the sequences of a packed batch share one entry.
        rows = Form.contiguous(problem.sum_dtype, (*(problem.lse_shape or ()), numbers))
        forms[name] = as_bhsd(rows, "bhsd")
    forms |= other_forms
    forms |= {f"{name}_spans": mask_scan.spans_form(form) for name, form in problem.masks.items()}
    return arguments.SHAPE.pack(fields) + arguments.pack_strides(map(forms.get, arguments.STRIDED))
