"""The append kernel: turns new rows by their rotary angles, quantises them and stores them.

Nothing may be written if any value is refused. So where one could be, the threads first go over
the same rows and only check them. `slots.py` finds where the rows go.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import ml_dtypes
import numpy as np

from anyattn._backends.cpu.abi import DTYPE_CODES, VIEW, view_of
from anyattn._core import dtypes
from anyattn._core.dtypes import FLOAT32, FLOAT64, INT32, QUANTISED, DType, largest_of
from anyattn._jit.convert import narrow, stored_type, widen
from anyattn._jit.flow import Variable, in_runs, last_where, loop, repeat, subroutine, when
from anyattn._jit.ir import (
    F64,
    I1,
    I64,
    POINTER,
    Index,
    Type,
    Value,
    absolute,
    as_value,
    clamp,
    constant,
    current,
    intrinsic,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Fields, Record, load, store
from anyattn._jit.runtime.worker import HEADER, claims, define_worker
from anyattn._jit.vectors import any_lane, from_lanes, lane, resized, shuffle

TENSORS = ("k", "v", "q")
"""Each goes to its `_pages`. q is only turned, and its pages are a result of its own shape."""
VIEWS = (
    *(f"{name}{part}" for name in TENSORS for part in ("", "_pages", "_scale")),
    "cos", "sin", "block_table", "lengths", "cu_seqlens", "new_lengths",
)  # fmt: skip

# What a kernel depends on. Dtypes are codes, and 0 for an array that is absent.
_OF_TENSOR = ("source", "stored", "factor", "scaling", "size", "is_strided")
STRUCTURE = Record(
    purpose=I64,
    **dict.fromkeys(("pairs", "is_interleaved", "cos_type", "sin_type"), I64),
    **{f"{name}_{field}": I64 for name in TENSORS for field in _OF_TENSOR},
)

# Tokens of one sequence that lie side by side in a page. A unit of work is a token, and `first`
# counts them over the batch. Those of q come after all the others.
RUN = Record(
    first=I64, count=I64, entry=I64, row=I64, position=I64, page=I64, slot=I64, same_hash=POINTER
)
DETAILS = ("writer", "holder", "page", "slot")

# Pages and scales are viewed as `(pages, heads, slots, D)`.
JOB = (
    HEADER
    + STRUCTURE
    + Record(
        **{
            name if field == "data" else f"{name}_{field}": type
            for name in VIEWS
            for field, type in VIEW.fields.items()
        },
        runs=POINTER,
        run_count=I64,
        tokens=I64,
        is_checking=I64,
        # Whether q's positions rise with its rows, or all are the first new token's.
        is_ordered=I64,
        fault=I64,
        # Of a fault in a value, the number of its tensor and its magnitude.
        tensor=I64,
        magnitude=F64,
        **dict.fromkeys(DETAILS, I64),
    )
)


class ScaleSource(IntEnum):
    NONE = 0
    GIVEN = 1
    GIVEN_PER_CHANNEL = 2
    FITTED = 3
    FITTED_OVER_HEADS = 4


class Fault(IntEnum):
    NO_MEMORY = 1
    BAD_ARGUMENT = 2
    FULL = 3
    BAD_PAGE = 4
    WRITTEN_TWICE = 5
    TAKEN = 6
    BAD_SCALE = 7
    OUT_OF_RANGE = 8
    NOT_FINITE = 9


_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_INFINITY_BITS = {
    FLOAT64: 0x7FF << 52, FLOAT32: 0xFF << 23, dtypes.FLOAT16: 0x7C00, dtypes.BFLOAT16: 0x7F80
}  # fmt: skip
_TOKENS_OF_A_HEAD = 32
_STRIDED_LANES = 4


class Tensor(NamedTuple):
    name: str
    source: DType
    stored: DType
    factor: DType | None
    """The scale's."""
    scaling: ScaleSource
    size: int
    is_strided: bool
    """Whether the last axis of any of its arrays has gaps."""

    @property
    def is_given(self) -> bool:
        return self.scaling in (ScaleSource.GIVEN, ScaleSource.GIVEN_PER_CHANNEL)

    @property
    def is_fitted(self) -> bool:
        return self.scaling >= ScaleSource.FITTED

    @property
    def must_be_finite(self) -> bool:
        return self.stored in QUANTISED and not self.is_fitted

    @property
    def may_overflow(self) -> bool:
        is_scaled = self.is_given or (self.is_fitted and self.stored in QUANTISED)
        return not is_scaled and largest_of(self.source) > largest_of(self.stored)

    @property
    def needs_check(self) -> bool:
        return self.is_given or self.must_be_finite or self.may_overflow

    @property
    def wide(self) -> DType:
        """What it is computed in."""
        is_wide = FLOAT64 in (self.source, self.stored, self.factor) or self.stored == INT32
        return FLOAT64 if is_wide else FLOAT32


class Rotary(NamedTuple):
    pairs: int
    is_interleaved: bool
    cos: DType
    sin: DType


@dataclass(frozen=True)
class Append:
    tensors: tuple[Tensor, ...]
    rotary: Rotary | None

    @classmethod
    def of(cls, structure: bytes) -> Append:
        words = dict(zip(STRUCTURE.fields, memoryview(structure).cast("q"), strict=True))
        tensors = []
        for name in TENSORS:
            source, stored, factor, scaling, size, gaps = (
                words[f"{name}_{field}"] for field in _OF_TENSOR
            )
            if source:
                types = _DTYPES[source], _DTYPES[stored], _DTYPES.get(factor)
                tensors.append(Tensor(name, *types, ScaleSource(scaling), size, bool(gaps)))
        if not words["cos_type"]:
            return cls(tuple(tensors), None)
        cos, sin = _DTYPES[words["cos_type"]], _DTYPES[words["sin_type"]]
        return cls(tuple(tensors), Rotary(words["pairs"], bool(words["is_interleaved"]), cos, sin))

    def emit(self) -> None:
        # A cache keeps denormal numbers as they were given.
        define_worker(self._work, flushes=False)

    def _work(self, address: Value, scratch: Value) -> None:
        job = JOB.at(address, fixed=True)
        with claims(job, lambda start, share: start + share) as (start, stop):
            number = Variable(_run_of(job, start))
            with repeat() as runs:
                runs.only_while(number.value < job.run_count)
                run = RUN.at(job.runs + number.value * RUN.size)
                runs.only_while(run.first < stop)
                span = maximum(start - run.first, 0), minimum(stop - run.first, run.count)
                for tensor in self.tensors:
                    with when((run.first >= job.tokens).equals(tensor.name == "q")):
                        self._visit(tensor, job, scratch, run.address, *span)
                number.set(number.value + 1)

    def _visit(self, tensor: Tensor, job: Fields, *place: Value) -> None:
        rotary = None if tensor.name == "v" else self.rotary

        def rows(*values: Value) -> _Rows:
            return _Rows(tensor, rotary, *values)

        with when(job.is_checking.equals(0)):
            subroutine(f"write_{tensor.name}", lambda *it: rows(*it).write(), job.address, *place)
        if tensor.needs_check:
            with when(job.is_checking.differs(0)):
                name = f"check_{tensor.name}"
                subroutine(name, lambda *it: rows(*it).check(), job.address, *place)


def _run_of(job: Fields, unit: Value) -> Value:
    return last_where(job.run_count, lambda at: RUN.at(job.runs + at * RUN.size).first <= unit)


class _Row(NamedTuple):
    address: Value
    dtype: DType
    step: Value | None = None
    """In bytes, unless the elements lie side by side."""

    def load(self, index: Index, count: int) -> Value:
        element = stored_type(self.dtype)
        if self.step is None:
            return load(element.vector(count), self.address + index * element.size)
        places = (self.address + self.step * (index + at) for at in range(count))
        return from_lanes([load(element, place) for place in places])

    def get(self, index: Index, count: int, wide: Type) -> Value:
        return widen(self.load(index, count), self.dtype, wide)

    def store(self, index: Index, stored: Value) -> None:
        if self.step is None:
            store(self.address + index * self.dtype.size, stored)
            return
        for at in range(stored.type.lanes):
            store(self.address + self.step * (index + at), lane(stored, at))


class _Rows:
    """One tensor's rows, for the tokens of a run from `start` to `stop`."""

    def __init__(self, tensor: Tensor, rotary: Rotary | None, *values: Value) -> None:
        address, self.scratch, run, self.start, self.stop = values
        self.tensor, self.rotary, self.wide = tensor, rotary, stored_type(tensor.wide)
        self.job, self.run = JOB.at(address, fixed=True), RUN.at(run, fixed=True)
        lanes = 2 * current().target.vector_bytes // self.wide.size
        self.lanes = _STRIDED_LANES if tensor.is_strided else lanes

    def write(self) -> None:
        tensor = self.tensor
        if tensor.scaling == ScaleSource.FITTED_OVER_HEADS:
            heads = self._view("").shape1
            with loop(self.start, self.stop) as token:
                largest = Variable(constant(I64, 0))
                with loop(0, heads) as head:
                    # As integers, so that a NaN is the largest.
                    magnitude = self._magnitude(self._source(token, head)).reinterpreted(I64)
                    largest.set(maximum(largest.value, magnitude))
                scale = self._fit(largest.value.reinterpreted(F64), self._slot("_scale", token, 0))
                with loop(0, heads) as head:
                    self._store(self._source(token, head), token, head, scale)
            return
        with self._each() as (token, head):
            row, fitted = self._source(token, head), None
            if tensor.is_fitted:
                fitted = self._fit(self._magnitude(row), self._slot("_scale", token, head))
            self._store(row, token, head, fitted)

    def check(self) -> None:
        tensor = self.tensor
        with self._each() as (token, head):
            if tensor.is_given:
                scales = self._slot("_scale", token, head)
                is_bad = Variable(constant(I1, 0))
                count = tensor.size if tensor.scaling == ScaleSource.GIVEN_PER_CHANNEL else 1

                def look_at(index: Value, lanes: int) -> None:
                    size = absolute(scales.get(index, lanes, self.wide))
                    is_bad.set(is_bad.value | any_lane(~((size > 0) & (size < math.inf))))

                in_runs(0, count, self.lanes, look_at)
                self._refuse_if(is_bad.value, Fault.BAD_SCALE)
            row = self._source(token, head)
            if tensor.may_overflow:
                size = self._magnitude(row, of_finite=True)
                self._refuse_if(size >= _first_overflow(tensor.stored), Fault.OUT_OF_RANGE, size)
            if tensor.must_be_finite:
                self._refuse_if(~(self._magnitude(row) < math.inf), Fault.NOT_FINITE)

    def _refuse_if(self, condition: Value, fault: Fault, magnitude: Value | float = 0.0) -> None:
        with when(condition), when(self.job.atomic("fault").replace(0, fault)):
            self.job.update(tensor=TENSORS.index(self.tensor.name), magnitude=magnitude)

    @contextmanager
    def _each(self) -> Iterator[tuple[Value, Value]]:
        """Loops over the tokens and heads, in the order in which the source holds them."""
        source = self._view("")
        step = select(
            absolute(source.row) < absolute(source.head), as_value(_TOKENS_OF_A_HEAD, I64), 1
        )
        with loop(self.start, self.stop, step) as first, loop(0, source.shape1) as head:
            with loop(first, minimum(first + step, self.stop)) as token:
                yield token, head

    def _view(self, part: str) -> Fields:
        return VIEW.at(self.job.address_of(self.tensor.name + part), fixed=True)

    def _row(self, view: Fields, offset: Value, dtype: DType) -> _Row:
        return _Row(view.data + offset, dtype, view.column if self.tensor.is_strided else None)

    def _slot(self, part: str, token: Value, head: Index) -> _Row:
        view, run = self._view(part), self.run
        offset = run.page * view.batch + view.head * head + (run.slot + token) * view.row
        dtype = self.tensor.stored if part == "_pages" else self.tensor.factor
        assert dtype
        return self._row(view, offset, dtype)

    def _source(self, token: Value, head: Value) -> _Row:
        view, run = self._view(""), self.run
        offset = run.entry * view.batch + head * view.head + (run.row + token) * view.row
        row = self._row(view, offset, self.tensor.source)
        if not self.rotary:
            return row
        steps = token * self.job.is_ordered if self.tensor.name == "q" else token
        return self._turned(row, run.position + steps, self.rotary)

    def _turned(self, row: _Row, position: Value, rotary: Rotary) -> _Row:
        """The row in scratch memory, with each pair multiplied by `cos + i sin`."""
        turned, wide, pairs = _Row(self.scratch, self.tensor.wide), self.wide, rotary.pairs
        tables = [
            self._row(view, position * view.row, dtype)
            for view, dtype in zip(
                (view_of(self.job, "cos"), view_of(self.job, "sin")), rotary[2:], strict=True
            )
        ]

        def turn(index: Value, count: int) -> None:
            cos, sin = (table.get(index, count, wide) for table in tables)
            if rotary.is_interleaved:
                both = row.get(2 * index, 2 * count, wide)
                x, y = (shuffle(both, both, range(at, 2 * count, 2)) for at in (0, 1))
            else:
                x, y = row.get(index, count, wide), row.get(index + pairs, count, wide)
            x, y = x * cos - y * sin, x * sin + y * cos
            if rotary.is_interleaved:
                picks = [at // 2 + at % 2 * count for at in range(2 * count)]
                turned.store(2 * index, shuffle(x, y, picks))
            else:
                turned.store(index, x)
                turned.store(index + pairs, y)

        def keep(index: Value, count: int) -> None:
            turned.store(index, row.get(index, count, wide))

        in_runs(0, pairs, self.lanes // 2, turn)
        in_runs(2 * pairs, self.tensor.size, self.lanes, keep)
        return turned

    def _magnitude(self, row: _Row, *, of_finite: bool = False) -> Value:
        """The row's largest, as a float64. The bits of floats are in their order, with NaN last."""
        bits = Type("int", 8 * row.dtype.size)
        largest = Variable(constant(bits.vector(self.lanes), 0))

        def include(index: Value, count: int) -> None:
            size = row.load(index, count).reinterpreted(bits.vector(count))
            size = size & ((1 << (bits.bits - 1)) - 1)
            if of_finite:
                size = select(size < _INFINITY_BITS[row.dtype], size, 0)
            largest.set(maximum(largest.value, resized(size, self.lanes)))

        in_runs(0, self.tensor.size, self.lanes, include)
        result = intrinsic(f"llvm.vector.reduce.umax.{largest.type.suffix}", bits, largest.value)
        return widen(result.reinterpreted(stored_type(row.dtype)), row.dtype, F64)

    def _fit(self, magnitude: Value, slot: _Row) -> Value:
        """Stores the scale that fills the pages' range, or NaN if `magnitude` is not finite."""
        scale, largest = constant(F64, 1), largest_of(self.tensor.stored)
        if self.tensor.stored in QUANTISED:
            limits = np.finfo(slot.dtype.numpy)
            # Attention flushes denormals, and `largest * scale` must not round up to infinity.
            highest = float(limits.max) / largest * (1 - float(limits.eps))
            fitted = clamp(magnitude / largest, float(limits.tiny), highest)
            scale = select(magnitude < math.inf, select(magnitude > 0, fitted, 1), math.nan)
        stored = narrow(scale, slot.dtype)
        slot.store(0, stored)
        return stored.to(self.wide)

    def _store(self, row: _Row, token: Value, head: Value, fitted: Value | None) -> None:
        tensor, target = self.tensor, self._slot("_pages", token, head)
        is_quantised, largest = tensor.stored in QUANTISED, largest_of(tensor.stored)
        scale = fitted if is_quantised else None
        scales = self._slot("_scale", token, head) if tensor.is_given else None
        if scales and tensor.scaling == ScaleSource.GIVEN:
            scale, scales = scales.get(0, 1, self.wide), None

        def encoded(index: Value, count: int) -> Value:
            divisor = scales.get(index, count, self.wide) if scales else scale
            if divisor is None and row.dtype == tensor.stored:
                return row.load(index, count)
            x = row.get(index, count, self.wide)
            if divisor is not None:
                ratio = x / divisor
                saturated = clamp(ratio, -largest, largest)
                x = saturated if is_quantised else select(absolute(x) < math.inf, saturated, ratio)
            return narrow(x, tensor.stored)

        def zeros(_: Value, count: int) -> Value:
            return constant(stored_type(tensor.stored).vector(count), 0)

        def fill(values: Callable[[Value, int], Value]) -> None:
            in_runs(0, tensor.size, self.lanes, lambda at, n: target.store(at, values(at, n)))

        if fitted is None or not is_quantised:
            fill(encoded)
            return
        with when(fitted.equals(fitted)):
            fill(encoded)
        with when(fitted.differs(fitted)):
            fill(zeros)


def _first_overflow(dtype: DType) -> float:
    """The least magnitude that rounds past the largest number of a floating type."""
    largest = largest_of(dtype)
    epsilon = float(ml_dtypes.finfo(dtype.numpy).eps)  # type: ignore[no-untyped-call]
    spacing = math.ldexp(epsilon, math.frexp(largest)[1] - 1)
    halfway = largest + spacing / 2
    return halfway if largest / spacing % 2 else math.nextafter(halfway, math.inf)
