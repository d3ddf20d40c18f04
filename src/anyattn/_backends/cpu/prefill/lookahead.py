"""Fetches what the next steps will touch, a few rows for each register tile.

Packing and storing do no arithmetic, so they would wait for memory with the processor idle.
"""

from __future__ import annotations

from typing import NamedTuple

from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.prefill.layout import Scratch, Strip
from anyattn._backends.cpu.tensors import Columns
from anyattn._jit.flow import Variable, loop, when
from anyattn._jit.ir import Index, Value, minimum
from anyattn._jit.memory import Fields

_LEVEL = 2


class NextTask(NamedTuple):
    """Where the thread's next task is likely to start."""

    group: Value
    row: Index = 0
    key: Index = 0


class ComingRows:
    """The next tile's rows of K or V, from the notes' `coming_k` or `coming_v` on.

    Each strip fetches its share, a row at a time: in a burst, the processor drops most prefetches.
    """

    def __init__(self, job: Fields, scratch: Scratch, tensor: str) -> None:
        spec, self._notes, self._note = scratch.layout.spec, scratch.notes, f"coming_{tensor}"
        group = HeadGroup(spec, job, self._notes.coming_group)
        self._rows, self._columns = (
            group.key_rows(tensor),
            Columns(job, tensor, getattr(spec, tensor)),
        )
        self._size = spec.head_size if tensor == "k" else spec.value_size
        first = self._notes[self._note]
        self._key = Variable(first)
        self._stop = minimum(
            first + self._notes.coming_share, minimum(self._notes.coming_stop, group.length())
        )
        self._notes.put(self._note, self._stop)
        # A product has this many steps for each key of a tile.
        steps = max(1, self._size // (spec.tile_rows * spec.per_lane))
        self._period = 1 << (steps.bit_length() - 1)

    def fetch_at(self, step: Value) -> None:
        key = self._key.value
        with when((key < self._stop) & (step & (self._period - 1)).equals(0)):
            self._columns.prefetch(self._rows.at(key), self._size, _LEVEL)
            self._key.set(key + 1)


def fetch_strip_rows(job: Fields, scratch: Scratch, part: Value, parts: int) -> None:
    """One of `parts` shares of the queries to be packed next and the outputs to be stored next."""
    spec = scratch.layout.spec
    share = -(-spec.strip_rows // parts)
    for address, tensor, access, size in (
        (scratch.notes.strip_to_open, "q", spec.q, spec.head_size),
        (scratch.notes.strip_to_close, "out", spec.out, spec.value_size),
    ):
        with when(address.differs(0)):
            strip = Strip(scratch.layout, address)
            stop = minimum((part + 1) * share, strip.extent.width * spec.lanes)
            with loop(part * share, stop) as slot:
                Columns(job, tensor, access).prefetch(
                    strip.rows.address(tensor, slot), size, _LEVEL
                )
    with when(scratch.notes.ends_task.differs(0)):
        group = HeadGroup(spec, job, scratch.notes.coming_group)
        first, q = scratch.notes.coming_row + part * share, Columns(job, "q", spec.q)
        with loop(first, minimum(first + share, group.rows)) as row:
            query = row // job.group
            head = group.kv_head * job.group + row % job.group
            q.prefetch(group.query_row("q", head, query), spec.head_size, _LEVEL)
