"""A planned call on the CPU: its jobs, ready to take the addresses of some data."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyattn.arrays import Array, Form
from anyattn.backends.cpu import arguments, mask_scan, planner
from anyattn.backends.cpu.division import Division, divide
from anyattn.backends.cpu.expressions import captures
from anyattn.backends.cpu.planner import Choice
from anyattn.backends.cpu.rows import MAX_LENGTH
from anyattn.backends.protocol import Explanation, Tiles
from anyattn.codegen.target import Target
from anyattn.errors import UnsupportedError
from anyattn.expr.bounds import Bounded
from anyattn.problem.model import NO_EXTRAS, Inputs, Problem
from anyattn.problem.scores import adjustment
from anyattn.problem.visibility import hidden_share, reach
from anyattn.runtime.job import Job

_ABSENT = (0,) * len(arguments.OPTIONAL)
_POSITIONS = {name: position for position, name in enumerate(arguments.OPTIONAL)}


class _Plan:
    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self._is_empty = 0 in problem.out.shape
        self._shape = _pack_shape(problem)
        self._scans = {
            name: mask_scan.scan_job(form, planner.access_of(form), target)
            for name, form in problem.masks.items()
        }

    def run(self, inputs: Inputs, out: Array, lse: Array | None) -> None:
        if self._is_empty:
            return
        q, k, v, mask, kv_lengths, q_offsets, extras, _ = inputs
        tensors = (q.address, k.address, v.address, out.address, lse.address if lse else 0)
        if mask is None and kv_lengths is None and q_offsets is None and extras is NO_EXTRAS:
            self._launch(inputs, (inputs, out, lse), tensors, _ABSENT)
            return
        optional = _OptionalArrays()
        optional.add("kv_lengths", kv_lengths)
        optional.add("q_offsets", q_offsets)
        for name, scan in self._scans.items():
            array = inputs.dense_mask(name)
            spans = np.empty((scan.work.units, len(mask_scan.SPAN.fields)), np.int64)
            optional.add(name, array)
            scan.run((array, spans), array.address, optional.add(f"{name}_spans", spans))
        if inputs.sequences:
            optional.add("block_table", inputs.sequences.block_table)
        functions = self._add_extras(inputs, optional) if extras is not NO_EXTRAS else ()
        self._launch(inputs, (inputs, out, lse, optional), tensors, optional.addresses)
        for function, block in functions:
            captures.raise_any_fault(function, block)

    def _add_extras(self, inputs: Inputs, optional: _OptionalArrays) -> list[tuple[Bounded, Any]]:
        extras = inputs.extras
        for name in (*arguments.SCALES, "sinks"):
            optional.add(name, getattr(extras, name))
        adjusts = extras.softcap is not None or extras.alibi_slopes
        functions = (
            adjustment(self.problem, inputs) if adjusts else None,
            extras.score_mod,
            extras.mask_mod,
        )
        packed = []
        for name, function in zip(arguments.FUNCTIONS, functions, strict=True):
            if function:
                packed.append((function, captures.pack(function)))
                optional.add(name, packed[-1][1])
        return packed

    def _job(self, choice: Choice, division: Division) -> Job:
        fixed = self._shape + division.fields
        return Job(choice.program, self.target, division.work, arguments.PER_CALL, fixed)

    def _launch(self, inputs: Inputs, owners: object, tensors: Any, optional: Any) -> None:
        raise NotImplementedError


class DensePlan(_Plan):
    def __init__(self, problem: Problem, tiles: Tiles, target: Target) -> None:
        super().__init__(problem, target)
        self.choice = planner.choose(problem, problem.queries, tiles, target)
        sizes = [(problem.queries, problem.keys)]
        self.job = self._job(self.choice, divide(problem, self.choice, sizes, problem.batch))

    def _launch(self, inputs: Inputs, owners: object, tensors: Any, optional: Any) -> None:
        self.job.run(owners, *tensors, *optional)

    def explain(self, inputs: Inputs) -> Explanation:
        problem, choice = self.problem, self.choice
        spec = choice.program.spec
        tensors = {
            "q": problem.q,
            "k": problem.k,
            "v": problem.v,
            **problem.masks,
            "out": problem.out,
        }
        skip_queries = max(1, choice.skip_rows // max(problem.group, 1))
        return Explanation(
            backend="cpu",
            kernel=choice.kernel,
            target=str(self.target),
            threads=self.job.workers(),
            tiles=choice.tiles,
            vector_widths={name: form.vector_width(spec.lanes) for name, form in tensors.items()},
            skipped=hidden_share(problem, inputs, skip_queries, spec.block_kv),
            details=choice.details,
        )


class RaggedPlan(_Plan):
    """Each sequence goes to the kernel that a dense call on it alone would use."""

    def __init__(self, problem: Problem, tiles: Tiles, target: Target) -> None:
        super().__init__(problem, target)
        self._tiles = tiles
        self._most_decode_queries = planner.most_decode_queries(problem)
        self._choices: dict[int, Choice] = {}

    def explain(self, inputs: Inputs) -> Explanation:
        raise UnsupportedError("explain takes the arguments of attention, not a ragged batch")

    def _launch(self, inputs: Inputs, owners: object, tensors: Any, optional: Any) -> None:
        assert inputs.sequences and inputs.kv_lengths is not None
        q_starts, queries, k_starts, _ = inputs.sequences
        offsets = inputs.kv_lengths - queries if inputs.q_offsets is None else inputs.q_offsets
        columns = (q_starts, queries, k_starts, inputs.kv_lengths, offsets)
        sequences = list(zip(range(len(queries)), *(c.tolist() for c in columns), strict=True))
        sequences.sort(key=lambda sequence: -sequence[2] * sequence[4])  # Heaviest first.
        limit = self._most_decode_queries
        for lowest, highest in ((limit + 1, MAX_LENGTH), (1, limit)):
            if part := [sequence for sequence in sequences if lowest <= sequence[2] <= highest]:
                job, table = self._job_for(part)
                optional[_POSITIONS["sequences"]] = table.ctypes.data
                job.run((owners, table), *tensors, *optional)

    def _job_for(self, sequences: list[tuple[int, ...]]) -> tuple[Job, Any]:
        """Each sequence is the first six fields of its `SEQUENCE` record."""
        sizes = [(queries, keys) for _, _, queries, _, keys, _ in sequences]
        # All prefill shares one choice.
        most = min(max(sizes)[0], self._most_decode_queries + 1)
        if most not in self._choices:
            self._choices[most] = planner.choose(self.problem, most, self._tiles, self.target)
        division = divide(self.problem, self._choices[most], sizes)
        records, first_unit = [], 0
        for sequence, units in zip(sequences, division.segment_units, strict=True):
            records.append((*sequence, first_unit, units))
            first_unit += units * division.segments
        return self._job(self._choices[most], division), np.array(records, np.int64)


class _OptionalArrays:
    """The addresses of `arguments.OPTIONAL`, and what keeps them valid."""

    def __init__(self) -> None:
        self.addresses = list(_ABSENT)
        self._owners: list[object] = []

    def add(self, name: str, array: Any) -> int:
        if array is not None:
            self._owners.append(array)
            address = array.address if isinstance(array, Array) else array.ctypes.data
            self.addresses[_POSITIONS[name]] = address
        return self.addresses[_POSITIONS[name]]


def _pack_shape(problem: Problem) -> bytes:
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
    lse = Form.contiguous(problem.sum_dtype, (*problem.q.shape[:3], 1))
    if lse.shape[0] == 1:  # The sequences of a packed batch share one entry.
        lse = lse._replace(strides=(0, *lse.strides[1:]))
    forms = {**problem.variant._asdict(), **vars(problem), "lse": lse}
    forms |= {f"{name}_spans": mask_scan.spans_form(form) for name, form in problem.masks.items()}
    return arguments.SHAPE.pack(fields) + arguments.pack_strides(map(forms.get, arguments.STRIDED))
