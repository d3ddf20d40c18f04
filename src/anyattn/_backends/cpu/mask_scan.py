"""One pass over a dense mask, shared by every head that it is broadcast to.

Each row is summed up as a span: its first and past-the-last visible key, and whether the mask does
anything in between. Padding, causal, window and document masks have plain spans, so the attention
kernels treat them as ranges and never read them again. The summary is linear in the rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anyattn._backends.cpu.abi import SPAN, VIEW, shape_of
from anyattn._backends.cpu.spec import Access
from anyattn._backends.cpu.tensors import MaskColumns
from anyattn._jit.flow import Variable, define, loop, repeat
from anyattn._jit.ir import I64, POINTER, Index, Value, current, minimum, select
from anyattn._jit.vectors import any_lane


@dataclass(frozen=True)
class MaskScan:
    mask: Access

    def emit(self) -> None:
        define("scan", [POINTER, POINTER, I64, I64], self._scan, exported=True)

    def _scan(self, address: Value, spans: Value, first_row: Value, stop_row: Value) -> None:
        """Rows are numbered as if the axes along which the mask is broadcast were not there."""
        view = VIEW.at(address, fixed=True)
        mask = MaskColumns({"mask_column": view.column}, "mask", self.mask)
        _, heads, queries, all_keys = shape_of(view)
        heads = select(view.head.differs(0), heads, 1)
        queries = select(view.row.differs(0), queries, 1)
        keys = select(view.column.differs(0), all_keys, minimum(all_keys, 1))
        repeats = select(view.column.differs(0), 1, all_keys)
        with loop(first_row, stop_row) as index:
            head = index // queries
            offset = head // heads * view.batch + head % heads * view.head
            row = view.data + (offset + index % queries * view.row)
            start = self._skip(0, keys, lambda at, n: ~mask.hides(row, at, n))
            stop = keys - self._skip(
                0, keys - start, lambda at, n: ~mask.hides(row, keys - at - n, n)
            )
            plain_until = self._skip(start, stop, lambda at, n: mask.alters(row, at, n))
            SPAN.at(spans + index * SPAN.size).update(
                start=start * repeats, stop=stop * repeats, irregular=(plain_until < stop).to(I64)
            )

    def _skip(self, start: Index, stop: Value, found: Callable[[Value, int], Value]) -> Value:
        """The first index from `start` at which `found` holds, or `stop`."""
        index = Variable(start)
        width = current().target.vector_bytes // self.mask.dtype.size if self.mask.contiguous else 1
        for count in sorted({width, min(width, 4), 1}, reverse=True):
            with repeat() as search:
                search.only_while(index.value + count <= stop)
                search.only_while(~any_lane(found(index.value, count)))
                index.set(index.value + count)
        return index.value
