"""A program with the C interface: every kernel that some lengths need, and the code to start one.

A workspace holds, in order: a note of the chosen kernel, its job, copies of the lengths and
offsets, the memory that the threads share, and each thread's scratch.
"""

from __future__ import annotations

import hashlib
import sys
from dataclasses import dataclass
from functools import reduce

from anyattn.backends.cpu import arguments
from anyattn.backends.cpu.planner import PAIRED_SCALES
from anyattn.backends.cpu.spec import AttentionSpec
from anyattn.codegen.flow import call, loop, when
from anyattn.codegen.ir import (
    F64,
    I64,
    POINTER,
    Index,
    Operand,
    Value,
    as_value,
    emit,
    maximum,
    minimum,
    select,
)
from anyattn.codegen.memory import Buffer, Fields, Record, round_up
from anyattn.dtypes import FLOAT64, sum_dtype
from anyattn.export.c import checks
from anyattn.export.c.dividing import ALIGNMENT, Division, aligned
from anyattn.export.c.interface import ARGUMENTS, AXES, TENSORS, Error
from anyattn.export.c.kernels import Kernels
from anyattn.export.c.linking import embed, export
from anyattn.problem.options import UNBOUNDED
from anyattn.problem.validate import LARGEST_FLOAT32_SCALE
from anyattn.runtime.worker import COUNTERS, ENTRY, HEADER

_NOTE = Record(fingerprint=I64, kernel=I64)
# Every field of these gets a value by name. The job's other fields are zero unless named.
_FILLED = (HEADER, arguments.SHAPE, arguments.DIVISION)
_JOB = (COUNTERS, arguments.PER_CALL, arguments.STRIDES, *_FILLED)
_JOB_AT = ALIGNMENT
_COPIES_AT = _JOB_AT + round_up(sum(record.size for record in _JOB), ALIGNMENT)
_PER_BATCH = ("kv_lengths", "q_offsets")


@dataclass(frozen=True)
class Library:
    prefix: str
    kernels: Kernels

    @property
    def spec(self) -> AttentionSpec:
        """For the dtypes and head sizes, which all the kernels share."""
        return self.kernels.programs[0].spec

    @property
    def fingerprint(self) -> int:
        """A positive number that tells this library from others."""
        return int.from_bytes(hashlib.sha256(repr(self).encode()).digest()[:7], "big") + 1

    def emit(self) -> None:
        for number, program in enumerate(self.kernels.programs):
            embed(program, f"kernel{number}_")
        export(f"{self.prefix}_workspace_size", [POINTER, I64], self._workspace_size)
        export(f"{self.prefix}_prepare", [POINTER, I64, POINTER, I64], self._prepare)
        export(f"{self.prefix}_work", [POINTER], self._work)

    def _workspace_size(self, address: Value, threads: Value) -> Value:
        """Enough for any scale."""
        given = ARGUMENTS.at(address)
        checks.check_sizes(given, threads)
        starts = sorted({0, self.kernels.unpaired_at})
        return reduce(
            maximum, (_needed_size(given, self._divide(given, threads, at)) for at in starts)
        )

    def _prepare(self, address: Value, threads: Value, workspace: Value, size: Value) -> Value:
        given, spec = ARGUMENTS.at(address), self.spec
        checks.require(workspace.differs(0), Error.NULL)
        checks.require(size >= ALIGNMENT + _NOTE.size, Error.WORKSPACE)
        base = _start_of(workspace)
        note = _NOTE.at(base)
        note.put("fingerprint", 0)
        checks.check_sizes(given, threads)
        may_pair = checks.is_scale_within(given, *PAIRED_SCALES)
        division = self._divide(
            given, threads, select(may_pair, as_value(0, I64), self.kernels.unpaired_at)
        )
        wide = spec.q.dtype == FLOAT64
        checks.check_options(given, sys.float_info.max if wide else LARGEST_FLOAT32_SCALE)
        checks.check_tensors(given, spec.value_size)
        checks.require(size >= _needed_size(given, division), Error.WORKSPACE)

        shared = base + _shared_at(given)
        _zero(base + _JOB_AT, _COPIES_AT - _JOB_AT)
        _zero(shared, division.partials_start)
        job = arguments.attention_job(base + _JOB_AT)
        values = _job_values(given, division, shared)
        for name in (name for record in _FILLED for name in record.fields):
            job.put(name, values[name])
        for number, name in enumerate(_PER_BATCH):
            copy = Buffer(base + _COPIES_AT, I64).shifted(number * given.batch)
            job.put(name, checks.copy_per_batch(given, name, copy))
        self._put_tensors(job, given)
        note.put("kernel", division.recipe.kernel)
        note.put("fingerprint", self.fingerprint)
        return division.workers

    def _work(self, workspace: Value) -> int:
        checks.require(workspace.differs(0), Error.NULL)
        base = _start_of(workspace)
        note = _NOTE.at(base)
        checks.require(note.fingerprint.equals(self.fingerprint), Error.WORKSPACE)
        for number in range(len(self.kernels.programs)):
            with when(note.kernel.equals(number)):
                call(Value(POINTER, f"@kernel{number}_{ENTRY}"), base + _JOB_AT)
        return 0

    def _divide(self, given: Fields, threads: Value, first_recipe: Index) -> Division:
        columns = self.spec.head_size + self.spec.value_size
        return Division(self.kernels, given, threads, columns, first_recipe)

    def _put_tensors(self, job: Fields, given: Fields) -> None:
        for tensor in TENSORS:
            element = getattr(self.spec, tensor).dtype.size
            job.put(tensor, given[tensor])
            job.put(f"{tensor}_column", element)
            for axis in AXES:
                job.put(f"{tensor}_{axis}", given[f"{tensor}_{axis}"] * element)
        element = sum_dtype(self.spec.q.dtype).size
        job.put("lse", given.lse)
        job.put("lse_row", element)
        job.put("lse_head", given.queries * element)
        job.put("lse_batch", given.heads * given.queries * element)


def _job_values(given: Fields, division: Division, shared: Value) -> dict[str, Operand]:
    left, right = (
        select(side < 0, UNBOUNDED, minimum(side, UNBOUNDED))
        for side in (given.window_left, given.window_right)
    )
    return {
        "workers": division.workers,
        "units": division.units,
        "most_units": division.recipe.most_units,
        "shared": shared,
        "scratch": shared + division.shared_size,
        "scratch_size": division.scratch_size,
        "kv_heads": given.kv_heads,
        "group": division.group,
        "queries": given.queries,
        "keys": given.keys,
        "left": left,
        "right": select(given.causal.equals(1), 0, right),
        "scale": given.scale.reinterpreted(F64),
        **dict.fromkeys(("page_size", "page_factor", "page_shift", "table_width"), 0),
        "sequence_count": given.batch,
        "task_heads": division.task_heads,
        "segment_units": division.segment_units,
        "unit_size": division.recipe.unit_size,
        "partials_start": division.partials_start,
        "partials_size": division.partials_size,
    }


def _shared_at(given: Fields) -> Value:
    return aligned(_COPIES_AT + len(_PER_BATCH) * I64.size * given.batch)


def _needed_size(given: Fields, division: Division) -> Value:
    """With room to align the start."""
    scratch = division.workers * division.scratch_size
    return ALIGNMENT + _shared_at(given) + division.shared_size + scratch


def _start_of(workspace: Value) -> Value:
    return workspace + (-emit(I64, f"ptrtoint {workspace} to i64") & (ALIGNMENT - 1))


def _zero(address: Value, size: Index) -> None:
    with loop(0, size // I64.size) as word:
        Buffer(address, I64).put(word, 0)
