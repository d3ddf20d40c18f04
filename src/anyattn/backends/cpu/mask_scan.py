"""One pass over a dense mask, shared by every head that it is broadcast to.

Each row is summed up as a span: its first and past-the-last visible key, and whether the mask does
anything in between. Padding, causal, window and document masks have plain spans, so the attention
kernels treat them as ranges and never read them again. The summary is linear in the rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anyattn.arrays import Form
from anyattn.backends.cpu.arguments import AXES, row_address
from anyattn.backends.cpu.spec import Access
from anyattn.backends.cpu.tensors import MaskColumns
from anyattn.codegen.flow import Variable, loop, repeat
from anyattn.codegen.ir import I64, POINTER, Index, Value
from anyattn.codegen.memory import Record
from anyattn.codegen.target import Target
from anyattn.codegen.vectors import any_lane
from anyattn.dtypes import INT64
from anyattn.runtime.job import Job, Work
from anyattn.runtime.worker import claimed_units, define_worker, job_fields

SPAN = Record(start=I64, stop=I64, irregular=I64)

_PER_CALL = Record(mask=POINTER, spans=POINTER)
_FIXED = Record(
    heads=I64, queries=I64, keys=I64, repeats=I64, **{f"mask_{axis}": I64 for axis in AXES}
)
_BYTES_PER_SECOND = 20e9
_BYTES_PER_TASK = 1 << 18


def spans_form(mask: Form) -> Form:
    """The spans of a mask's distinct rows, with the mask's own broadcasting."""
    distinct = Form.contiguous(INT64, (*mask.without_repeats().shape[:3], len(SPAN.fields)))
    steps = (own if given else 0 for own, given in zip(distinct.strides, mask.strides, strict=True))
    return distinct._replace(strides=tuple(steps))


def scan_job(mask: Form, access: Access, target: Target) -> Job:
    """Its `run` takes the addresses of the mask and of the spans."""
    batch, heads, queries, keys = mask.without_repeats().shape
    rows = batch * heads * queries
    row_bytes = max(1, keys * mask.dtype.size)
    work = Work(rows, max(1, _BYTES_PER_TASK // row_bytes), rows * row_bytes / _BYTES_PER_SECOND)
    fixed = {
        "heads": heads,
        "queries": queries,
        "keys": keys,
        "repeats": mask.shape[3] // max(keys, 1),
    }
    fixed |= {f"mask_{axis}": step for axis, step in zip(AXES, mask.strides, strict=True)}
    width = target.vector_bytes // mask.dtype.size if access.contiguous else 1
    return Job(MaskScan(access, width), target, work, _PER_CALL, _FIXED.pack(fixed))


@dataclass(frozen=True)
class MaskScan:
    mask: Access
    width: int

    def emit(self) -> None:
        define_worker(self._work)

    def _work(self, address: Value, scratch: Value) -> None:
        job = job_fields(address, _PER_CALL, _FIXED)
        mask = MaskColumns(job, "mask", self.mask)
        with claimed_units(job) as (first, count), loop(first, first + count) as index:
            head = index // job.queries
            row = row_address(job, "mask", head // job.heads, head % job.heads, index % job.queries)
            keys = job.keys
            start = self._skip(0, keys, lambda at, n: ~mask.hides(row, at, n))
            stop = keys - self._skip(
                0, keys - start, lambda at, n: ~mask.hides(row, keys - at - n, n)
            )
            plain_until = self._skip(start, stop, lambda at, n: mask.alters(row, at, n))
            span = SPAN.at(job.spans + index * SPAN.size)
            span.put("start", start * job.repeats)
            span.put("stop", stop * job.repeats)
            span.put("irregular", (plain_until < stop).to(I64))

    def _skip(self, start: Index, stop: Value, found: Callable[[Value, int], Value]) -> Value:
        """The first index from `start` at which `found` holds, or `stop`."""
        index = Variable(start)
        for count in sorted({self.width, min(self.width, 4), 1}, reverse=True):
            with repeat() as search:
                search.only_while(index.value + count <= stop)
                search.only_while(~any_lane(found(index.value, count)))
                index.set(index.value + count)
        return index.value
