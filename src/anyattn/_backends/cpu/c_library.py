"""The native entry with a C interface, for the C export and the MAX op. The header says it in C.

A library holds the scheduler, and every kernel that some lengths need. A workspace holds a note
that it is prepared, then the job, and then the scheduler's own memory.
"""

from __future__ import annotations

import hashlib
import operator
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import reduce

from anyattn._backends import cpu
from anyattn._backends.cpu import abi, shapes
from anyattn._backends.cpu.abi import (
    ALIGNMENT,
    JOB,
    KERNELS,
    MAX_LENGTH,
    PLACE,
    RECIPE,
    SEGMENT,
    SEQUENCE,
    Status,
)
from anyattn._backends.cpu.kernels import Structure
from anyattn._backends.cpu.masking import MaskScan
from anyattn._backends.cpu.mma import PAIRED_SCALES, suitable_mmas
from anyattn._backends.cpu.planner import spec_of
from anyattn._backends.cpu.schedule import schedule
from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._backends.cpu.worker import work
from anyattn._backends.protocol import Tiles, checked_tiles
from anyattn._core.checks import UNBOUNDED
from anyattn._core.dtypes import INT32, INT64, DType, sum_dtype
from anyattn._core.errors import UnsupportedError
from anyattn._jit.compiler import Program, embed, table
from anyattn._jit.flow import Variable, call, define, function, require, stack_slot, when
from anyattn._jit.ir import (
    F64,
    I64,
    POINTER,
    Index,
    Value,
    absolute,
    as_value,
    ceil_divide,
    maximum,
    minimum,
    select,
)
from anyattn._jit.loader import load
from anyattn._jit.memory import Fields, Record, clear, round_up
from anyattn._jit.runtime.worker import ENTRY, define_worker
from anyattn._jit.target import Target
from anyattn._problem.model import Problem

VERSION = 2
"""Changes with any change to `ARGUMENTS`, the functions or the errors' numbers."""

FUNCTIONS = ("workspace_size", "prepare", "work")
TENSORS = ("q", "k", "v", "out")
AXES = ("batch", "head", "row")

_WITHOUT_SIGN = (1 << 63) - 1

MAX_THREADS = 4096
MAX_ROWS = 1 << 40
"""Of queries or keys, over all heads of the batch. It keeps every size within 64 bits."""

ARGUMENTS = Record(
    **dict.fromkeys(("version", "batch", "heads", "kv_heads", "queries", "keys"), I64),
    **{
        name: POINTER if name == tensor else I64
        for tensor in TENSORS
        for name in (tensor, *(f"{tensor}_{axis}" for axis in AXES))
    },
    lse=POINTER,
    # A double, which is only compared and copied: arithmetic could raise the caller's flags.
    scale=I64,
    causal=I64,
    window_left=I64,
    window_right=I64,
    kv_lengths=POINTER,
    q_offsets=POINTER,
    mask=POINTER,
    **{f"mask_{axis}": I64 for axis in AXES},
    block_table=POINTER,
    block_table_stride=I64,
    pages=I64,
    page_size=I64,
)


class Error(IntEnum):
    VERSION = -1
    NULL = -2
    SIZE = -3
    HEADS = -4
    SCALE = -5
    VISIBILITY = -6
    LENGTHS = -7
    OVERLAP = -8
    THREADS = -9
    WORKSPACE = -10
    OPTION = -11


_WORDS_TO_HASH_A_SEQUENCE = 8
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

    @property
    def _spec(self) -> AttentionSpec:
        return self.structures[0].spec

    def entries(self) -> list[int]:
        """Loads it into this process, and gives the addresses of its `FUNCTIONS`."""
        symbols = [f"{self.prefix}_{name}" for name in FUNCTIONS]
        return list(load(self, self.structures[0].target, *symbols).values())

    def emit(self) -> None:
        prefixes: dict[Program, str] = {}
        for number, structure in enumerate(self.structures):
            table(f"kernels{number}", list(_words_of(structure, prefixes)))
        for program, prefix in prefixes.items():
            embed(program, prefix)
        define_worker(work, exported=False)
        for name, parameters, body in (
            ("workspace_size", [POINTER, I64], self._workspace_size),
            ("prepare", [POINTER, I64, POINTER, I64], self._prepare),
            ("work", [POINTER], self._work),
        ):
            define(f"{self.prefix}_{name}", parameters, body, exported=True, result=I64)

    def _workspace_size(self, address: Value, threads: Value) -> Value:
        _check_sizes(ARGUMENTS.at(address), threads, self._spec)
        return function("needed_size", self._needed_size, address, threads)

    def _needed_size(self, address: Value, threads: Value) -> Value:
        """No lengths or window need more than one sequence does that has all the heads and keys."""
        given, most = ARGUMENTS.at(address), Variable(0)
        one_sequence = round_up(SEQUENCE.size, ALIGNMENT) + round_up(PLACE.size, ALIGNMENT)
        memory = stack_slot(I64, (JOB.size + one_sequence) // I64.size)
        job = self._described(given, threads, memory, one_sequence)
        groups = job.batch * job.kv_heads
        job.update(batch=1, kv_heads=groups, left=UNBOUNDED, right=UNBOUNDED, scale=0)
        job.update(workspace=memory + JOB.size, kv_lengths_dtype=0, q_offset_dtype=0)
        job.put("block_table_dtype", 0)
        for number in range(len(self.structures)):
            job.put("kernels", Value(POINTER, f"@kernels{number}"))
            schedule(memory)
            most.set(maximum(most.value, job.workspace_used))
        # Only the bookkeeping may be larger, when the heads are in many sequences.
        records = given.batch * (SEQUENCE.size + PLACE.size) + groups * SEGMENT.size
        if self._spec.is_paged:  # A copy of the page numbers, and a hash table of the sequences.
            words = ceil_divide(given.keys, given.page_size) + _WORDS_TO_HASH_A_SEQUENCE
            records = records + (given.batch + 1) * words * I64.size + 2 * ALIGNMENT
        return most.value + records + (threads + 4) * 2 * ALIGNMENT + _SCHEDULE_AT

    def _prepare(self, address: Value, threads: Value, workspace: Value, size: Value) -> Value:
        given = ARGUMENTS.at(address)
        require(workspace.differs(0), Error.NULL)
        require(size >= ALIGNMENT + _NOTE.size, Error.WORKSPACE)
        base = _start_of(workspace)
        _NOTE.at(base).put("fingerprint", 0)
        _check_sizes(given, threads, self._spec)
        _check_options(given, self.structures[0].header()["largest_scale"])
        _check_pointers(given, self._spec)
        require(
            size >= function("needed_size", self._needed_size, address, threads), Error.WORKSPACE
        )

        job = self._described(given, threads, base + _JOB_AT, size - (ALIGNMENT + _SCHEDULE_AT))
        _check_overlaps(job)
        ends = (Value(POINTER, f"@kernels{number}") for number in (0, len(self.structures) - 1))
        job.put("kernels", select(_is_scale_within(given, *PAIRED_SCALES), *ends))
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
        spec, job = self._spec, abi.open_job(address)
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
        rows = (given.batch, given.heads, given.queries)
        entries, tokens = ("pages", "page_size") if spec.is_paged else ("batch", "keys")
        keys = (given[entries], given.kv_heads, given[tokens])
        lengths: dict[str, tuple[Index, ...]] = {
            "q": (*rows, spec.head_size),
            "k": (*keys, spec.head_size),
            "v": (*keys, spec.value_size),
            "out": (*rows, spec.value_size),
            "mask": (*rows, given.keys),
        }
        for name, access in (*((it, getattr(spec, it)) for it in TENSORS), *spec.masks):
            strides = [given[f"{name}_{axis}"] for axis in AXES]
            _put_view(job, name, given[name], access.dtype, [*strides, 1], lengths[name])
            # The workspace depends on a mask's strides, and may be sized before it has an address.
            job.put(f"{name}_dtype", abi.DTYPE_CODES[access.dtype])
        dense: list[Index] = [given.heads * given.queries, given.queries, 1, 0]
        _put_view(job, "lse", given.lse, sum_dtype(spec.q.dtype), dense, (*rows, 1))
        _put_view(job, "block_table", given.block_table, INT32, [0, 0, given.block_table_stride, 1])
        for name, numbers in (("kv_lengths", given.kv_lengths), ("q_offset", given.q_offsets)):
            _put_view(job, name, numbers, INT64, [0, 0, 0, 1])
        return job


def library_for(problem: Problem, tiles: Tiles | None, target: Target, prefix: str) -> Library:
    """The C interface for the problem's dtypes and head sizes."""
    tiles = checked_tiles(tiles)
    if missing := cpu.BACKEND.why_unsupported(problem):
        raise UnsupportedError(f"the CPU kernels do not support {missing}")
    # The scale comes at run time, and only an ordinary one lets bfloat16 be multiplied in pairs.
    choices = (suitable_mmas(replace(problem, scale=scale), target) for scale in (1.0, 0.0))
    # A library has no first call at which to check an instruction, or to ask leave for it.
    ready = ([it for it in each if it.is_proven and not it.request_permission] for each in choices)
    mmas = dict.fromkeys(each[0] for each in ready)
    specs = (spec_of(problem, target, mma) for mma in mmas)
    return Library(prefix, tuple(Structure(spec, 1, target, tiles) for spec in specs))


def _put_view(
    job: Fields,
    name: str,
    data: Value,
    dtype: DType,
    strides: list[Index],
    shape: tuple[Index, ...] = (),
) -> None:
    view = abi.view_of(job, name)
    view.update(data=data, **{f"shape{axis}": length for axis, length in enumerate(shape)})
    view.update(**{axis: step * dtype.size for axis, step in zip(abi.AXES, strides, strict=True)})
    with when(data.differs(0)):
        view.put("dtype", abi.DTYPE_CODES[dtype])


def _words_of(structure: Structure, prefixes: dict[Program, str]) -> Iterator[int | str]:
    """An `abi.KERNELS` with every slot filled. Each program gets a prefix for its functions."""
    header = KERNELS.pack(dict.fromkeys(KERNELS.fields, 0) | structure.header())
    words = dict(
        zip(KERNELS.fields, struct.unpack(f"={len(KERNELS.fields)}q", header), strict=True)
    )
    for name, access in structure.spec.masks:
        words[f"scan_{name}"] = prefixes.setdefault(MaskScan(access), f"{name}_") + "scan"
    yield from words.values()
    for slot in range(abi.SLOTS):
        choice = structure.choose(min(max(slot, 1), abi.DECODE_ROWS))
        prefix = prefixes.setdefault(choice.program, f"kernel{len(prefixes)}_")
        fields: dict[str, int | str] = {name: int(n) for name, n in choice.recipe._asdict().items()}
        fields |= {"task": f"{prefix}task", "merge": f"{prefix}merge", "fewest_heads": 0}
        # With families, the size of the workspace would depend on which pages are shared.
        fields["most_members"] = 1
        yield from (fields[name] for name in RECIPE.fields)


def _start_of(workspace: Value) -> Value:
    return workspace + (-workspace.as_integer() & (ALIGNMENT - 1))


# Each check leaves the exported function with an error, or falls through.


def _check_sizes(given: Fields, threads: Value, spec: AttentionSpec) -> None:
    """All that the size of the workspace depends on."""
    require(given.address.differs(0), Error.NULL)
    require(given.version.equals(VERSION), Error.VERSION)
    require(_within(threads, 1, MAX_THREADS), Error.THREADS)
    for name in ("batch", "heads", "kv_heads", "queries", "keys"):
        require(_within(given[name], 0, MAX_LENGTH), Error.SIZE)
    if spec.is_paged:
        require((given.pages >= 0) & _within(given.page_size, 1, MAX_LENGTH), Error.SIZE)
    require(given.kv_heads > 0, Error.HEADS)
    require((given.heads % given.kv_heads).equals(0), Error.HEADS)
    all_heads = given.batch * maximum(given.heads, given.kv_heads)
    longest = maximum(maximum(given.queries, given.keys), 1)
    require(all_heads <= as_value(MAX_ROWS, I64) // longest, Error.SIZE)


def _is_scale_within(given: Fields, smallest: float, largest: float) -> Value:
    # The bits of doubles without their signs have the numbers' order, with NaN last.
    lowest, highest = struct.unpack("=2q", struct.pack("=2d", smallest, largest))
    return _within(given.scale & _WITHOUT_SIGN, lowest, highest)


def _check_options(given: Fields, largest_scale: float) -> None:
    require(_is_scale_within(given, 0, largest_scale), Error.SCALE)
    windows_fit = (given.window_left >= -1) & (given.window_right >= -1)
    require(_within(given.causal, 0, 1) & windows_fit, Error.VISIBILITY)


def _check_pointers(given: Fields, spec: AttentionSpec) -> None:
    takes = {"k": True, "v": True, "mask": bool(spec.masks), "block_table": spec.is_paged}
    for name in (name for name in takes if not takes[name]):
        require(given[name].equals(0), Error.OPTION)
    with when(given.batch * given.heads * given.queries > 0):
        require(given.q.differs(0) & given.out.differs(0), Error.NULL)
        for name in (name for name in takes if takes[name]):
            require(given.keys.equals(0) | given[name].differs(0), Error.NULL)


def _check_overlaps(job: Fields) -> None:
    """Lengths, offsets and page numbers are copied before anything is written."""
    require(~shapes.overlaps_itself(abi.view_of(job, "out")), Error.OVERLAP)
    inputs = ("q", "k", "v", "mask")
    for written, others in (("out", (*inputs, "lse")), ("lse", inputs)):
        for other in others:
            are_apart = function("are_apart", _are_apart, *map(job.address_of, (written, other)))
            require(are_apart.differs(0), Error.OVERLAP)


def _are_apart(*addresses: Value) -> Value:
    """Also true of slices of one array, which keep to their own parts of some stride."""
    views = [abi.VIEW.at(address) for address in addresses]
    for view in views:
        has_elements = reduce(operator.and_, (length > 0 for length in abi.shape_of(view)))
        require(abi.element_size(view).differs(0) & has_elements, 1)
    for axis in AXES:
        period = maximum(absolute(views[0][axis]), 1)
        (start, stop), (other_start, other_stop) = (shapes.extent(it, period) for it in views)
        ahead = (other_start % period + period - start % period) % period
        require((ahead < stop - start) | (ahead + (other_stop - other_start) > period), 1)
    return shapes.lie_apart(*addresses)


def _within(number: Value, lowest: int, highest: Value | int) -> Value:
    return (number >= lowest) & (number <= highest)
