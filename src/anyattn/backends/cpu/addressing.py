"""Where one group of heads lies in memory: its query rows, and the keys that they share.

A group's query heads are folded into rows. Row r is query `r // group` of its head `r % group`,
so that neighbouring rows see nearly the same keys.
"""

from __future__ import annotations

from typing import NamedTuple

from anyattn.backends.cpu.arguments import row_address
from anyattn.codegen.flow import Variable, when
from anyattn.codegen.ir import I64, Index, Value
from anyattn.codegen.memory import Buffer, Fields


class KeyRows(NamedTuple):
    """The rows of K or V for one head."""

    first: Value
    stride: Value

    def at(self, key: Index) -> Value:
        return self.first + key * self.stride


class HeadGroup:
    """The `number`-th pair of batch entry and key/value head."""

    def __init__(self, job: Fields, number: Value) -> None:
        self.job = job
        self.number = number
        self.entry = number // job.kv_heads
        self.kv_head = number % job.kv_heads

    @property
    def rows(self) -> Value:
        return self.job.queries * self.job.group

    def length_and_offset(self) -> tuple[Value, Value]:
        """The keys in use, and the position of the first query."""
        length = self._own(self.job.kv_lengths, self.job.keys)
        return length, self._own(self.job.q_offsets, length - self.job.queries)

    def key_rows(self, tensor: str) -> KeyRows:
        first = row_address(self.job, tensor, self.entry, self.kv_head, 0)
        return KeyRows(first, self.job[f"{tensor}_row"])

    def query_row(self, tensor: str, head: Value, query: Value) -> Value:
        return row_address(self.job, tensor, self.entry, head, query)

    def _own(self, per_batch: Value, default: Value) -> Value:
        value = Variable(default)
        with when(per_batch.differs(0)):
            value.set(Buffer(per_batch, I64).get(self.entry))
        return value.value
