"""The kernel for a few query rows over a long KV cache, bound by memory.

The head size lies along the vector lanes, and K and V are read in place, once for each GQA group.
Keys are split among threads at fixed positions (split-KV) and the partials are merged in order, so
the bits do not depend on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from anyattn._backends.cpu.abi import DROPOUT, Task, attention_job, define_kernel
from anyattn._backends.cpu.addressing import (
    Columns,
    HeadGroup,
    KeyRows,
    LocatedRows,
    StridedRows,
    read_number,
)
from anyattn._backends.cpu.expressions import Evaluation, evaluating
from anyattn._backends.cpu.masking import FiniteCheck, masked, widen_masks, within_range
from anyattn._backends.cpu.outlining import outlined
from anyattn._backends.cpu.passes import DecodeSpec, Heads, Pass, Source
from anyattn._backends.cpu.prefetch import fetch_share
from anyattn._backends.cpu.register_tiles import RegisterTile
from anyattn._backends.cpu.rows import KeyRange
from anyattn._backends.cpu.softmax import OnlineSoftmax, score_scale
from anyattn._backends.cpu.spec import Access
from anyattn._jit.convert import best_widened
from anyattn._jit.flow import Variable, in_runs, loop, repeat, when
from anyattn._jit.ir import (
    I1,
    I32,
    I64,
    Index,
    Value,
    bit_length,
    ceil_divide,
    constant,
    fma,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Grid, prefetch
from anyattn._jit.vectors import any_lane, from_lanes, part, sum_each
from anyattn._problem.dropout import score_hash

_UNROLL = 16


@dataclass(frozen=True)
class DecodeProgram:
    """A unit of work is one split of the keys, for `task_heads` groups of heads."""

    spec: DecodeSpec

    def emit(self) -> None:
        define_kernel(self._attend, self._merge)

    def sequences(self, *place: Value) -> Sequences:
        return Sequences(self.spec, *place)

    def _attend(self, task: Task) -> None:
        sequences = self.sequences(task.job, task.scratch, task.group, task.partials)
        with sequences.having(task.first_unit) as (heads, _):
            heads.describe_rows()
            heads.load_queries()
        with loop(task.first_unit, task.first_unit + task.unit_count) as split:
            sequences.attend(split)
        with sequences.having(task.first_unit) as (heads, _):
            with when(heads.group.sequence.splits.equals(1)):
                heads.store_rows()

    def _merge(self, job: Value, scratch: Value, group: Value, buffer: Value) -> None:
        with self.sequences(job, scratch, group, buffer).having(1) as (heads, partials):
            heads.describe_rows()

            @contextmanager
            def each_partial() -> Iterator[OnlineSoftmax]:
                with loop(0, heads.group.sequence.splits) as split:
                    with when(heads.may_see(heads.keys_of(split))):
                        yield self.spec.softmax_at(heads.partial(partials, split))

            self.spec.softmax_at(heads.own_state).merge(heads.slots, each_partial)
            heads.store_rows()


def attend_split(heads: Heads, state: Value, keys: KeyRange, done: Index = 0) -> None:
    """Goes on from the keys before `done`, which the state has already taken in.

    A zero weight lets a hidden NaN through, so a result that is not finite is redone.
    """
    spec, softmax, size = heads.spec, heads.spec.softmax_at(state), heads.spec.block_kv
    careful = Variable(constant(I1, 0))
    with repeat() as attempts:
        is_fresh = careful.value | (keys.start >= done)
        with when(is_fresh):
            softmax.reset(heads.slots)
        with loop(select(is_fresh, keys.start - keys.start % size, done), keys.stop, size) as tile:
            seen = KeyRange(maximum(tile, keys.start), minimum(tile + size, keys.stop))
            verdict = heads.classify(seen)
            with when(verdict.shows_any):
                heads.locate_keys(tile)
                with loop(0, heads.count) as head, heads.passes(state, head, tile, seen) as step:
                    attend_pass(step, ~verdict.shows_all, careful.value)
        check = FiniteCheck(spec)
        with loop(0, heads.slots) as slot, loop(0, spec.value_vectors) as vector:
            check.watch(softmax.output.get(vector, slot))
        attempts.only_while(check.failed & ~careful.value)
        careful.set(1)


def attend_pass(
    step: Pass,
    needs_mask_mod: Value,
    careful: Value,
    multiply: Callable[[Callable[..., None], Pass, str], None] = lambda run, step, _: run(step),
) -> None:
    """`multiply` runs the product with "k" or "v", and may choose its source."""
    spec, reads_masks, shows = step.spec, step.heads.rows.is_irregular, Variable(constant(I1, 1))
    if spec.masks:
        with when(reads_masks):
            shows.set(_read_masks(step))
    if spec.mask_mod:
        with when(needs_mask_mod):
            with when(~reads_masks):
                step.change(step.heads.addends, lambda *_: constant(spec.vector, 0))
            shows.set(_apply_mask_mod(step))
    with when(shows.value):
        multiply(_multiply_keys, step, "k")
        if spec.is_paged:
            step.fetch_first_rows()
        if spec.scale_of("k"):
            _scale_scores(step)
        if spec.adjustment:
            _adjust_scores(step)
        if spec.masks or spec.mask_mod:
            with when(reads_masks | needs_mask_mod):
                addends = partial(step.heads.addends.get, lanes=spec.lanes)
                step.change(step.heads.scores, lambda old, *cell: masked(old, addends(*cell)))
        if spec.score_mod:
            _apply_score_mod(step)
        _weigh_scores(step)
        if spec.dropout:
            _drop_weights(step)
        if spec.scale_of("v"):
            _scale_weights(step)
        with when(~careful):
            multiply(_multiply_values, step, "v")
        with when(careful):
            _multiply_values_carefully(step)


class Sequences:
    """Those that a task serves. Only with pages can there be several, in a `families.Family`."""

    def __init__(
        self, spec: DecodeSpec, job: Value, scratch: Value, group: Value, partials: Value
    ) -> None:
        self.spec, self.scratch, self.partials = spec, scratch, partials
        self.leader = HeadGroup(spec, attention_job(job), group)

    @contextmanager
    def having(self, split: Index) -> Iterator[tuple[Heads, Value]]:
        """Loops over those that have this split, each with its partials."""
        leader = self.leader
        yield Heads(self.spec, leader.job.address, self.scratch, leader.number), self.partials

    @contextmanager
    def at_work(self, split: Value) -> Iterator[tuple[Heads, Value, KeyRange]]:
        """A hidden split never touches its partial, and so takes no memory."""
        with self.having(split) as (heads, partials):
            keys = heads.keys_of(split)
            with when(heads.group.sequence.splits.equals(1) | heads.may_see(keys)):
                yield heads, heads.state_in(partials, split), keys

    def attend(self, split: Value) -> None:
        with self.at_work(split) as work:
            attend_split(*work)


# The two products, and the softmax between them


@outlined
def _multiply_keys(step: Pass, *, source: Callable[[Pass, str], Source] = Pass.in_place) -> None:
    """scores = Q K^T."""
    spec, mma, group = step.spec, step.spec.mma, step.heads.group
    k, key_rows, lines_ahead = source(step, "k")
    queries, scale = step.heads.queries.from_row(step.first_slot), score_scale(spec, group.job)
    width = spec.lanes * mma.depth
    unrolled = width * (_UNROLL if k.contiguous else 1)
    run = max(width, best_widened(k.dtype))
    runs = -(-min(spec.head_size, unrolled) // run)
    with _key_steps(step, key_rows) as key:
        rows = [key_rows.at(minimum(key + at, step.stop - 1)) for at in range(spec.pass_keys)]
        product = mma.new_tile(spec.vector, spec.pass_rows, spec.pass_keys)
        assert isinstance(product, RegisterTile)
        lines = lines_ahead(spec.pass_keys // 2)

        def add_columns(first: Value, count: int) -> None:
            for at in range(0, count, run):
                fetch_share(lines, at // run, runs)
                columns = (first + at, min(run, count - at), spec.vector, mma)
                loaded = zip(*(k.vectors(row, *columns) for row in rows), strict=True)
                for number, keys in enumerate(loaded):
                    column = first // mma.depth + (at // mma.depth + number * spec.lanes)
                    product.add_product(partial(queries.get, column=column, lanes=spec.lanes), keys)
                    product.settle()

        in_runs(0, spec.head_size, unrolled, add_columns)
        cells, keys = product.cells(), min(spec.pass_keys, spec.lanes)
        for first in range(0, len(cells), spec.lanes):
            batch = cells[first : first + spec.lanes]
            scores = mma.scale_scores(sum_each([sums for _, _, sums in batch]), scale)
            for at in range(0, len(batch), keys):
                row, column, _ = batch[at]
                step.heads.scores.put(row, key - step.tile + column, part(scores, at, keys))


@contextmanager
def _key_steps(step: Pass, rows: KeyRows) -> Iterator[Value]:
    """Loops over the first keys of the register tiles.

    A processor that sees a load move by a steady stride fetches along it, far past a page's end,
    which wastes a third of the bandwidth. So pages are visited in the order of a Gray code.
    """
    size = step.spec.pass_keys
    if not isinstance(rows, LocatedRows):
        with loop(step.start, step.stop, size) as key:
            yield key
        return
    with loop(0, constant(I64, 1) << bit_length((step.stop - step.start - 1) // size)) as number:
        key = step.start + (number ^ (number >> 1)) * size
        with when(key < step.stop):
            yield key


@outlined
def _weigh_scores(step: Pass) -> None:
    spec, heads, (start, stop, lanes) = step.spec, step.heads, step.columns()
    ranges = [step.range_of(row) for row in range(spec.pass_rows)]
    scores, weights = (
        Grid(it.buffer.viewed(spec.vector), 1, it.pitch // lanes)
        for it in (heads.scores, heads.weights)
    )

    def hide(vector: Value, row: int, scores: Value) -> Value:
        return within_range(scores, step.keys_at(vector * lanes), *ranges[row])

    vectors = (start // lanes, ceil_divide(stop, lanes))
    step.softmax.update(spec.pass_rows, vectors, scores, weights, heads.rescale, hide)


@outlined
def _multiply_values(step: Pass, *, source: Callable[[Pass, str], Source] = Pass.in_place) -> None:
    """output = output * rescale + weights V. V's lanes hold columns, so the product is an FMA."""
    spec, heads, lanes = step.spec, step.heads, step.spec.lanes
    v, value_rows, lines_ahead = source(step, "v")
    chunk = spec.pass_vectors * lanes if v.contiguous else lanes
    # All the chunks together fetch one key ahead for every two that they read.
    keys_per_fetch = 2 * -(-spec.value_size // chunk)
    period = min(1 << (keys_per_fetch.bit_length() - 1), _UNROLL) if v.contiguous else 1
    # As in `_key_steps`: with a load of its own for each key of a page, none has a stride.
    unrolled = _UNROLL if v.contiguous and isinstance(value_rows, LocatedRows) else period

    def add_columns(first: Value, count: int) -> None:
        product = RegisterTile(fma, spec.vector, spec.pass_rows, -(-count // lanes))

        def add_keys(key: Value, keys: int) -> None:
            for offset in range(keys):
                if offset % period == 0:
                    lines = lines_ahead(int(keys == unrolled))
                fetch_share(lines, offset % period, period)
                row, column = value_rows.at(key + offset), key + offset - step.tile
                values = v.vectors(row, first, count, spec.vector)
                product.add_product(partial(heads.weights.get, column=column), values)
                product.settle()

        in_runs(step.start, step.stop, unrolled, add_keys)
        cells = [(vector, row, sums) for row, vector, sums in product.cells()]
        step.softmax.accumulate(first // lanes, cells, heads.rescale)

    in_runs(0, spec.value_size, chunk, add_columns)


@outlined
def _multiply_values_carefully(step: Pass) -> None:
    """The same sums in the same order, but a hidden value is left out even if it is not finite."""
    spec, heads = step.spec, step.heads
    v, value_rows = heads.group.columns("v"), step.key_rows("v")
    with loop(0, spec.pass_rows) as row:

        def add_columns(first: Value, count: int) -> None:
            sums = Variable(constant(spec.vector, 0))
            with loop(step.start, step.stop) as key:
                values = v.read(value_rows.at(key), first, count, spec.vector)
                added = fma(heads.weights.get(row, key - step.tile), values, sums.value)
                hidden = heads.scores.get(row, key - step.tile).equals(-math.inf)
                sums.set(select(hidden, sums.value, added))
            step.softmax.accumulate(first // spec.lanes, [(0, row, sums.value)], heads.rescale)

        in_runs(0, spec.value_size, spec.lanes, add_columns)


# What the options do to the scores and the weights


@outlined
def _read_masks(step: Pass) -> Value:
    """Widens the masks into the addends, and says whether they leave any key visible."""
    spec, heads = step.spec, step.heads
    shows = Variable(constant(I1.vector(spec.lanes), 0))
    with loop(0, spec.pass_rows) as row:
        row_of = partial(heads.rows.address, slot=step.first_slot + row)
        with heads.runs_of(KeyRange(step.start, step.stop)) as (place, keys):
            addends = heads.addends.from_row(row).from_column(place - step.tile - keys.start)
            widen_masks(spec, heads.group.job, row_of, keys, addends.buffer, shows)
    return any_lane(shows.value)


@outlined
def _apply_mask_mod(step: Pass) -> Value:
    """Hides more keys in the addends, and says whether any is left."""
    shows = Variable(constant(I1.vector(step.spec.lanes), 0))

    def decide(evaluation: Evaluation, old: Value, keys: Value, row: Value) -> Value:
        addends = within_range(old, keys, *step.range_of(row))
        visible = addends.differs(-math.inf)
        shown = evaluation.result(visible) & visible
        shows.set(shows.value | shown)
        return select(shown, addends, -math.inf)

    _evaluate(step, "mask_mod", step.heads.addends, decide)
    return any_lane(shows.value)


@outlined
def _adjust_scores(step: Pass) -> None:
    def adjust(evaluation: Evaluation, old: Value, keys: Value, row: Value) -> Value:
        return evaluation.given({"score": old}).result(constant(I1, 0))

    _evaluate(step, "adjustment", step.heads.scores, adjust)


@outlined
def _apply_score_mod(step: Pass) -> None:
    def modify(evaluation: Evaluation, old: Value, keys: Value, row: Value) -> Value:
        scores = within_range(old, keys, *step.range_of(row))
        visible = scores.differs(-math.inf)
        return select(visible, evaluation.given({"score": scores}).result(visible), scores)

    _evaluate(step, "score_mod", step.heads.scores, modify)


def _evaluate(
    step: Pass, name: str, grid: Grid, new: Callable[[Evaluation, Value, Value, Value], Value]
) -> None:
    """Replaces each vector by `new(evaluation, old, keys, row)`, with all but the score given."""
    spec, group = step.spec, step.heads.group

    def run(evaluation: Evaluation, is_usual: bool) -> None:
        of_call = evaluation.given({"b": group.entry, "offset": group.offset})
        with loop(0, spec.pass_rows) as row:
            of_row = of_call.given(step.heads.rows.leaves(step.first_slot + row))
            with loop(*step.columns()) as column:
                keys, old = step.keys_at(column), grid.get(row, column, spec.lanes)
                grid.put(row, column, new(of_row.given({"kv": keys}), old, keys, row))

    evaluating(getattr(spec, name), group.job[name], spec.vector, run)


@outlined
def _drop_weights(step: Pass) -> None:
    """Only with `kv_indices`: any other call with dropout takes the prefill kernel."""
    dropout, rows = DROPOUT.at(step.heads.group.job.dropout), step.heads.rows

    def dropped(old: Value, row: int, column: Value) -> Value:
        low, high = (half.get(step.first_slot + row) for half in rows.dropout_keys)
        is_kept = score_hash(low, high, step.keys_at(column)) >= dropout.threshold.to(I32)
        return select(is_kept, old * dropout.gain.to(step.spec.scalar), 0)

    step.change(step.heads.weights, dropped)


@outlined
def _scale_scores(step: Pass) -> None:
    """K's scales multiply the scores, which is less work than multiplying K."""
    scales = _gather_scales(step, "k")
    step.change(step.heads.scores, lambda old, row, column: old * scales(column))


@outlined
def _scale_weights(step: Pass) -> None:
    """V's scales multiply the weights. A hidden key's weight stays 0 whatever its scale."""
    scales, scores, lanes = _gather_scales(step, "v"), step.heads.scores, step.spec.lanes

    def scaled(old: Value, row: int, column: Value) -> Value:
        return select(scores.get(row, column, lanes).equals(-math.inf), old, old * scales(column))

    step.change(step.heads.weights, scaled)


def _gather_scales(step: Pass, tensor: str) -> Callable[[Value], Value]:
    spec, scales, rows = step.spec, step.heads.scales, step.key_rows(f"{tensor}_scale")
    dtype, done = spec.scale_of(tensor), Variable(step.start)
    assert dtype
    if isinstance(rows, StridedRows):
        with when(rows.stride.equals(dtype.size)):
            side_by_side = Columns({}, tensor, Access(dtype, contiguous=True))
            done.set(step.stop - (step.stop - step.start) % spec.lanes)
            with loop(step.start, done.value, spec.lanes) as key:
                prefetch(rows.at(key + 2 * spec.block_kv))
                read = side_by_side.read(rows.at(key), 0, spec.lanes, spec.vector)
                scales.put(key - step.tile, read)

    def gather(first: Value, count: int) -> None:
        numbers = [read_number(spec, rows.at(first + at), dtype) for at in range(count)]
        scales.put(first - step.tile, from_lanes(numbers))

    in_runs(done.value, step.stop, 4, gather)
    return partial(scales.get, lanes=spec.lanes)
