"""Decoding from pages, where sequences with a shared prefix read its keys and values once.

The scheduler joins such sequences into a family, and one task serves all its members. They take
turns at each head of each shared tile, while it is in the cache. Each takes the steps that it would
take alone, and widening is exact, so no bits change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from anyattn._backends.cpu.abi import each_member
from anyattn._backends.cpu.addressing import Columns, StridedRows, page_of
from anyattn._backends.cpu.decode import (
    DecodeProgram,
    Sequences,
    attend_pass,
    attend_split,
)
from anyattn._backends.cpu.outlining import outlined
from anyattn._backends.cpu.passes import DecodeSpec, Heads, Pass, Source
from anyattn._backends.cpu.prefetch import fetch_keys
from anyattn._backends.cpu.rows import KeyRange
from anyattn._backends.cpu.spec import Access
from anyattn._core.dtypes import sum_dtype
from anyattn._jit.flow import Variable, in_runs, loop, when
from anyattn._jit.ir import I1, I64, Index, Value, ceil_divide, constant, select
from anyattn._jit.memory import CACHE_LINE, Arena, Buffer, Record, round_up

MOST_MEMBERS = 16
_LARGE_FAMILY = 8
"""So many members each prefetch a share of the next tile. One turn is too short to bring it all."""
_TURN = Record(number=I64, start=I64, stop=I64, needs_mask_mod=I64)
"""A member's part in a shared tile. The number counts from 1, and 0 is for no part."""
TURN_SIZE = round_up(_TURN.size, CACHE_LINE)


@dataclass(frozen=True)
class FamilyProgram(DecodeProgram):
    def sequences(self, *place: Value) -> Family:
        return Family(self.spec, *place)


class Family(Sequences):
    """Each member has its own partials and scratch memory. What they share lies after the last."""

    @contextmanager
    def having(self, split: Index) -> Iterator[tuple[Member, Value]]:
        leader, job = self.leader, self.leader.job
        scratch, partials = Variable(self.scratch), Variable(self.partials)
        with each_member(job, leader.entry) as entry:
            group = entry * job.kv_heads + leader.kv_head
            member = Member(self.spec, job.address, scratch.value, group, self._shared)
            with when(member.group.sequence.splits > split):
                yield member, partials.value
            scratch.set(scratch.value + leader.sequence.member_scratch_size)
            partials.set(member.partial(partials.value, member.group.sequence.splits))

    def attend(self, split: Value) -> None:
        with when(self.leader.sequence.members > 1):
            self._attend_shared(split)
        with self.at_work(split) as (heads, state, keys):
            attend_split(heads, state, keys, _shared_stop(heads))

    def _attend_shared(self, split: Value) -> None:
        spec, sequence = self.spec, self.leader.sequence
        with self.at_work(split) as (heads, state, keys), when(keys.start < _shared_stop(heads)):
            spec.softmax_at(state).reset(heads.slots)
        is_large = sequence.members >= _LARGE_FAMILY
        share = ceil_divide(constant(I64, spec.block_kv), sequence.members)
        first = (sequence.first_split + split) * spec.split_keys
        with loop(first, first + spec.split_keys, spec.block_kv) as tile:
            self._assign_turns(split, tile)
            with loop(0, sequence.task_heads) as head, self.having(split) as (heads, partials):
                with when(heads.turn.number > 0):
                    with when(is_large):
                        ahead = spec.block_kv + (heads.turn.number - 1) * share
                        fetch_keys(heads.group, head, tile + ahead, share)
                    _take_turn(heads, heads.state_in(partials, split), head, tile, is_large)

    def _assign_turns(self, split: Value, tile: Value) -> None:
        """Numbers the members that see this tile. The count restarts where their pages differ."""
        job, size = self.leader.job, self.spec.block_kv
        first, last = (page_of(job, key)[0] for key in (tile, tile + size - 1))
        number, previous = Variable(0), Variable(self.leader.sequence.pages)
        with self.having(split) as (heads, _):
            seen, turn = heads.rows.visible_part(KeyRange(tile, tile + size)), heads.turn
            turn.put("number", 0)
            with when((tile < _shared_stop(heads)) & (seen.start < seen.stop)):
                verdict, pages = heads.classify(seen), heads.group.sequence.pages
                with when(verdict.shows_any):
                    with when(number.value > 0), loop(first, last + 1) as column:
                        own, other = (Buffer(it, I64).get(column) for it in (pages, previous.value))
                        number.set(select(own.equals(other), number.value, 0))
                    number.set(number.value + 1)
                    previous.set(pages)
                    turn.update(number=number.value, start=seen.start, stop=seen.stop)
                    turn.put("needs_mask_mod", (~verdict.shows_all).to(I64))
                    reads_pages = any(it not in _narrow_tensors(self.spec) for it in heads.located)
                    with when((number.value <= 2) | constant(I1, reads_pages)):
                        heads.locate_keys(tile)

    @property
    def _shared(self) -> Value:
        sequence = self.leader.sequence
        return self.scratch + sequence.members * sequence.member_scratch_size


class Member(Heads):
    """Its scratch memory starts with its turn."""

    def __init__(
        self, spec: DecodeSpec, job: Value, scratch: Value, group: Value, shared: Value
    ) -> None:
        super().__init__(spec, job, scratch + TURN_SIZE, group)
        self.state = (job, scratch, group, shared)
        self.turn, self.widened = _TURN.at(scratch), WidenedTile(spec, shared)

    def rebuilt(self, *state: Value) -> Member:
        return Member(self.spec, *state)


class WidenedTile:
    """One head of one tile, in the type of the sums."""

    def __init__(self, spec: DecodeSpec, address: Value) -> None:
        self.arena, sizes = Arena(address), {"k": spec.head_size, "v": spec.value_size}
        self.grids = {
            tensor: self.arena.grid(spec.scalar, spec.block_kv, round_up(sizes[tensor], spec.lanes))
            for tensor in _narrow_tensors(spec)
        }


def _narrow_tensors(spec: DecodeSpec) -> tuple[str, ...]:
    """Those of K and V that a family widens once for all its members."""
    names = "v" if spec.mma.operand else "kv"
    return tuple(it for it in names if getattr(spec, it).dtype != sum_dtype(spec.q.dtype))


def _shared_stop(heads: Heads) -> Value:
    """The tiles before this key are the family's work."""
    stop = heads.group.sequence.shared_stop
    return stop - stop % heads.spec.block_kv


def _take_turn(member: Member, state: Value, head: Value, tile: Value, is_large: Value) -> None:
    """One turn widens the tile for itself and the rest.

    In a small family an ordinary turn goes before it, whose products prefetch the next tile.
    """
    turn, narrow = member.turn, _narrow_tensors(member.spec)
    widening_turn = 2 - is_large.to(I64)

    def multiply(product: Callable[..., None], step: Pass, tensor: str) -> None:
        if tensor not in narrow:
            return product(step)
        with when(turn.number >= widening_turn):
            product(step, source=_widened)
        with when(turn.number < widening_turn):
            product(step)

    with member.passes(state, head, tile, KeyRange(turn.start, turn.stop)) as step:
        if narrow:
            is_first_pass = step.first_slot.equals(head * member.head_slots)
            with when(turn.number.equals(widening_turn) & is_first_pass):
                _widen_tile(step)
        attend_pass(step, turn.needs_mask_mod.differs(0), constant(I1, 0), multiply)


def _widened(step: Pass, tensor: str) -> Source:
    spec, grid = step.spec, cast(Member, step.heads).widened.grids[tensor]
    pitch = constant(I64, grid.pitch * spec.scalar.size)
    rows = StridedRows(grid.from_row(-step.tile).buffer.address, pitch)
    access = Access(sum_dtype(spec.q.dtype), contiguous=True)
    return Source(Columns({}, tensor, access), rows, lambda keys: [])


@outlined
def _widen_tile(step: Pass) -> None:
    spec, group = step.spec, step.heads.group
    for tensor, grid in cast(Member, step.heads).widened.grids.items():
        columns, rows = group.columns(tensor), step.key_rows(tensor)
        with loop(0, spec.block_kv) as at:
            row = rows.at(step.tile + at)

            def widen(first: Value, count: int) -> None:
                for column in range(0, count, spec.lanes):
                    width = min(spec.lanes, count - column)
                    grid.put(
                        at, first + column, columns.read(row, first + column, width, spec.vector)
                    )

            in_runs(0, group.size_of(tensor), spec.lanes * (8 if columns.contiguous else 1), widen)
