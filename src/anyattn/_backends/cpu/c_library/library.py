"""A program with the C interface: the scheduler, and every kernel that some lengths need.

A workspace holds a note that it is prepared, then the job, and then the scheduler's own memory.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace

from anyattn._backends import cpu
from anyattn._backends.cpu import abi, shapes
from anyattn._backends.cpu.abi import JOB, KERNELS, PLACE, RECIPE, SEGMENT, SEQUENCE, Status
from anyattn._backends.cpu.c_library import checks
from anyattn._backends.cpu.c_library.interface import ARGUMENTS, AXES, TENSORS, Error
from anyattn._backends.cpu.kernels import Structure
from anyattn._backends.cpu.mma import PAIRED_SCALES
from anyattn._backends.cpu.planner import spec_of
from anyattn._backends.cpu.schedule import ALIGNMENT, schedule
from anyattn._backends.cpu.worker import define_attention_worker
from anyattn._backends.protocol import Tiles
from anyattn._core.checks import UNBOUNDED, shown
from anyattn._core.dtypes import INT64, DType, sum_dtype
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._jit.compiler import Program
from anyattn._jit.flow import Variable, call, define, function, require, stack_slot, when
from anyattn._jit.ir import F64, I64, POINTER, Index, Value, maximum, minimum, select
from anyattn._jit.linking import embed, table
from anyattn._jit.memory import Fields, Record, clear, round_up
from anyattn._jit.runtime.worker import ENTRY
from anyattn._jit.target import Target
from anyattn._problem.model import Problem

_NOTE = Record(fingerprint=I64)
_JOB_AT = ALIGNMENT
_SCHEDULE_AT = _JOB_AT + round_up(JOB.size, ALIGNMENT)


@dataclass(frozen=True)
class Library:
    prefix: str
    structures: tuple[Structure, ...]
    """The first is for ordinary scales, and the last for all others."""

    @property
    def fingerprint(self) -> int:
        """A positive number that tells this library from others."""
        return int.from_bytes(hashlib.sha256(repr(self).encode()).digest()[:7], "big") + 1

    def emit(self) -> None:
        prefixes: dict[Program, str] = {}
        for number, structure in enumerate(self.structures):
            table(f"kernels{number}", list(_words_of(structure, prefixes)))
        for program, prefix in prefixes.items():
            embed(program, prefix)
        define_attention_worker(exported=False)
        for name, parameters, body in (
            ("workspace_size", [POINTER, I64], self._workspace_size),
            ("prepare", [POINTER, I64, POINTER, I64], self._prepare),
            ("work", [POINTER], self._work),
        ):
            define(f"{self.prefix}_{name}", parameters, body, exported=True, result=I64)

    def _workspace_size(self, address: Value, threads: Value) -> Value:
        checks.check_sizes(ARGUMENTS.at(address), threads)
        return function("needed_size", self._needed_size, address, threads)

    def _needed_size(self, address: Value, threads: Value) -> Value:
        """No lengths or window need more than one sequence does that has all the heads and keys."""
        given, most = ARGUMENTS.at(address), Variable(0)
        memory = stack_slot(I64, (JOB.size + 2 * ALIGNMENT) // I64.size)
        job = self._described(given, threads, memory, 2 * ALIGNMENT)
        groups = job.batch * job.kv_heads
        job.update(batch=1, kv_heads=groups, left=UNBOUNDED, right=UNBOUNDED, scale=0)
        job.update(workspace=memory + JOB.size, kv_lengths_dtype=0, q_offset_dtype=0)
        for number in range(len(self.structures)):
            job.put("kernels", Value(POINTER, f"@kernels{number}"))
            schedule(memory)
            most.set(maximum(most.value, job.workspace_used))
        # Only the bookkeeping may be larger, when the heads are in many sequences.
        records = given.batch * (SEQUENCE.size + PLACE.size) + groups * SEGMENT.size
        return most.value + records + (threads + 4) * 2 * ALIGNMENT + _SCHEDULE_AT

    def _prepare(self, address: Value, threads: Value, workspace: Value, size: Value) -> Value:
        given = ARGUMENTS.at(address)
        require(workspace.differs(0), Error.NULL)
        require(size >= ALIGNMENT + _NOTE.size, Error.WORKSPACE)
        base = _start_of(workspace)
        _NOTE.at(base).put("fingerprint", 0)
        checks.check_sizes(given, threads)
        checks.check_options(given, self.structures[0].header()["largest_scale"])
        checks.check_pointers(given)
        require(
            size >= function("needed_size", self._needed_size, address, threads), Error.WORKSPACE
        )

        job = self._described(given, threads, base + _JOB_AT, size - (ALIGNMENT + _SCHEDULE_AT))
        require(~shapes.overlaps_itself(abi.view_of(job, "out")), Error.OVERLAP)
        ends = (Value(POINTER, f"@kernels{number}") for number in (0, len(self.structures) - 1))
        job.put("kernels", select(checks.is_scale_within(given, *PAIRED_SCALES), *ends))
        job.put("workspace", base + _SCHEDULE_AT)
        workers = schedule(job.address)
        require(workers.differs(Status.REFUSED), Error.LENGTHS)
        require(workers >= 0, Error.WORKSPACE)
        _NOTE.at(base).put("fingerprint", self.fingerprint)
        return workers

    def _work(self, workspace: Value) -> int:
        require(workspace.differs(0), Error.NULL)
        base = _start_of(workspace)
        require(_NOTE.at(base).fingerprint.equals(self.fingerprint), Error.WORKSPACE)
        call(Value(POINTER, f"@{ENTRY}"), base + _JOB_AT)
        return 0

    def _described(self, given: Fields, threads: Value, address: Value, size: Index) -> Fields:
        """A job with the C arguments as its `CALL`, but for its kernels and its workspace."""
        spec, job = self.structures[0].spec, abi.open_job(address)
        clear(address, JOB.size)
        left, right = (
            select(side < 0, UNBOUNDED, minimum(side, UNBOUNDED))
            for side in (given.window_left, given.window_right)
        )
        job.update(
            batch=given.batch,
            kv_heads=select(given.heads > 0, given.kv_heads, 0),
            group=maximum(given.heads // given.kv_heads, 1),
            queries=given.queries,
            keys=given.keys,
            left=left,
            right=select(given.causal.equals(1), 0, right),
            scale=given.scale.reinterpreted(F64),
            threads=threads,
            workspace_size=size,
        )
        for name in TENSORS:
            strides = [given[f"{name}_{axis}"] for axis in AXES]
            _put_view(job, name, given[name], getattr(spec, name).dtype, [*strides, 1])
        job.update(out_shape0=given.batch, out_shape1=given.heads, out_shape2=given.queries)
        job.put("out_shape3", spec.value_size)
        dense: list[Index] = [given.heads * given.queries, given.queries, 1, 0]
        _put_view(job, "lse", given.lse, sum_dtype(spec.q.dtype), dense)
        for name, numbers in (("kv_lengths", given.kv_lengths), ("q_offset", given.q_offsets)):
            _put_view(job, name, numbers, INT64, [0, 0, 0, 1])
        return job


def library_for(problem: Problem, tiles: Tiles | None, target: Target, prefix: str) -> Library:
    """The C interface for the problem's dtypes and head sizes."""
    if tiles is not None and not isinstance(tiles, Tiles):
        raise InputError(f"tiles must be an anyattn.Tiles, got {shown(tiles)}")
    if missing := cpu.BACKEND.why_unsupported(problem):
        raise UnsupportedError(f"the CPU kernels do not support {missing}")
    # The scale comes at run time, and only an ordinary one lets bfloat16 be multiplied in pairs.
    specs = dict.fromkeys(spec_of(replace(problem, scale=scale), target) for scale in (1.0, 0.0))
    return Library(prefix, tuple(Structure(spec, 1, target, tiles or Tiles()) for spec in specs))


def _put_view(job: Fields, name: str, data: Value, dtype: DType, strides: list[Index]) -> None:
    view = abi.view_of(job, name)
    view.put("data", data)
    view.update(**{axis: step * dtype.size for axis, step in zip(abi.AXES, strides, strict=True)})
    with when(data.differs(0)):
        view.put("dtype", abi.DTYPE_CODES[dtype])


def _words_of(structure: Structure, prefixes: dict[Program, str]) -> Iterator[int | str]:
    """An `abi.KERNELS` with every slot filled. Each program gets a prefix for its functions."""
    header = KERNELS.pack(dict.fromkeys(KERNELS.fields, 0) | structure.header())
    yield from struct.unpack(f"={len(KERNELS.fields)}q", header)
    for slot in range(abi.SLOTS):
        choice = structure.choose(min(max(slot, 1), abi.DECODE_ROWS))
        prefix = prefixes.setdefault(choice.program, f"kernel{len(prefixes)}_")
        fields: dict[str, int | str] = {name: int(n) for name, n in choice.recipe._asdict().items()}
        fields |= {"task": f"{prefix}task", "merge": f"{prefix}merge", "fewest_heads": 0}
        yield from (fields[name] for name in RECIPE.fields)


def _start_of(workspace: Value) -> Value:
    return workspace + (-workspace.as_integer() & (ALIGNMENT - 1))
