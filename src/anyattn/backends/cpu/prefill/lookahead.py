"""Fetches what the next steps will touch, a few rows for each register tile.

Packing and storing do no arithmetic, so they would wait for memory with the processor idle.
"""

from __future__ import annotations

from anyattn.backends.cpu.addressing import HeadGroup
from anyattn.backends.cpu.prefill.layout import Scratch, Strip
from anyattn.backends.cpu.tensors import Columns
from anyattn.codegen.flow import loop, when
from anyattn.codegen.ir import Value, minimum
from anyattn.codegen.memory import Fields

_LEVEL = 2


class ComingKeys:
    """The next tile of K and V, from the notes' `coming_start` to `coming_stop`."""

    def __init__(self, job: Fields, scratch: Scratch) -> None:
        self._job, self._scratch = job, scratch
        group = HeadGroup(scratch.layout.spec, job, scratch.notes.coming_group)
        self._stop = minimum(scratch.notes.coming_stop, group.length())
        self._keys, self._values = group.key_rows("k"), group.key_rows("v")

    def fetch_some(self) -> None:
        spec, notes = self._scratch.layout.spec, self._scratch.notes
        key = notes.coming_start
        with when(key < self._stop):
            Columns(self._job, "k", spec.k).prefetch(self._keys.at(key), spec.head_size, _LEVEL)
            Columns(self._job, "v", spec.v).prefetch(self._values.at(key), spec.value_size, _LEVEL)
            notes.put("coming_start", key + 1)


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
