"""What prefill and backward share: query rows in strips, and their walk over the key tiles.

Queries lie along the vector lanes, in strips a few vectors wide. Scores and outputs are held
transposed, so the products broadcast single elements of K or V, and softmax needs no horizontal
reduction. A thread's scratch memory holds one `Tile`, and then the `Strip`s of its `QueryBlock`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from anyattn._backends.cpu.abi import MAX_LENGTH, attention_job
from anyattn._backends.cpu.addressing import Columns, HeadGroup, read_number
from anyattn._backends.cpu.block_mask import (
    RowBox,
    block_size,
    box_of_rows,
    classify,
    has_table_of_blocks,
    query_heads,
)
from anyattn._backends.cpu.outlining import outlined
from anyattn._backends.cpu.prefetch import TilePrefetcher
from anyattn._backends.cpu.rows import KeyRange, RowTable
from anyattn._backends.cpu.softmax import STATISTICS, OnlineSoftmax, score_scale
from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._core.dtypes import DType, sum_dtype
from anyattn._expr.intervals import Interval
from anyattn._jit.flow import Variable, in_runs, loop, repeat, when
from anyattn._jit.ir import I64, Index, Value, ceil_divide, constant, maximum, minimum, select
from anyattn._jit.memory import CACHE_LINE, Arena, Buffer, Grid, Record, round_up, store
from anyattn._jit.runtime.worker import still_wanted
from anyattn._jit.vectors import from_lanes, lane, transpose

# A strip's rows in its group, how many vectors they fill, and their queries.
_EXTENT = Record(first_row=I64, stop_row=I64, width=I64, first_query=I64, last_query=I64)


@dataclass(frozen=True)
class StripSpec(AttentionSpec):
    tile_rows: int
    """Keys, or value columns, in the register tile."""
    strip_vectors: int
    """Vectors of queries in a strip: the columns of the register tile."""

    @property
    def strip_rows(self) -> int:
        return self.strip_vectors * self.lanes

    @property
    def fewest_strip_rows(self) -> int:
        """The least that `Tile.strip_rows` can be."""
        return self.lanes if has_table_of_blocks(self) else self.strip_rows

    @property
    def output_size(self) -> int:
        """The columns that a strip sums for each row."""
        return self.value_size

    @property
    def keys_in_place(self) -> bool:
        """Whether K needs no panel, since its product can take it as it lies."""
        if self.mma.takes_matrices:
            return False
        is_operand = self.k.dtype == (self.mma.operand or sum_dtype(self.q.dtype))
        fills_lanes = self.head_size % self.mma.depth == 0
        is_scaled = self.scale_of("k") or self.channels_of("k")
        return is_operand and fills_lanes and self.k.contiguous and not is_scaled

    def defers_scale(self, tensor: str) -> bool:
        """Narrow operands are K and V as stored. Their scales go to the scores and the weights."""
        return bool(self.mma.operand and self.scale_of(tensor))

    @property
    def statistics(self) -> int:
        return STATISTICS + self.defers_scale("v")

    @property
    def overrun(self) -> int:
        """How far a register tile may pass the keys or columns in use. No one reads those sums."""
        return self.tile_rows_at(1)

    @property
    def panel_rows(self) -> int:
        return self.block_kv + self.overrun

    def tile_rows_at(self, width: int) -> int:
        """A strip one vector wide needs more rows to hide the latency of a multiply-add."""
        return max(self.tile_rows, 8, self.lanes) if width == 1 else self.tile_rows

    def panel_pitch(self, size: int) -> int:
        """An odd number of cache lines, so that walking down a column uses every cache set."""
        line = CACHE_LINE // self.scalar.size
        return round_up(round_up(size, self.overrun), line) | line

    def softmax_at(self, address: Value) -> OnlineSoftmax:
        state = Grid(Buffer(address, self.vector), self.strip_vectors)
        return OnlineSoftmax(self, state, self.output_size, has_excess=self.defers_scale("v"))


class Tile:
    """Panels of K and V for all the strips of a task, and one strip's scores, key by key."""

    def __init__(self, spec: StripSpec, job: Value, scratch: Value, group: Value) -> None:
        self.spec, self.state = spec, (job, scratch, group)
        self.group = HeadGroup(spec, attention_job(job), group)
        self.arena = arena = Arena(scratch)
        keys, width = spec.panel_rows, spec.strip_vectors
        key_rows = 0 if spec.keys_in_place else keys
        self.keys = arena.grid(spec.scalar, key_rows, spec.panel_pitch(spec.key_words))
        self.values = arena.grid(spec.scalar, keys, spec.panel_pitch(spec.value_size))
        self.scales = {it: arena.buffer(spec.scalar, keys) for it in "kv" if spec.defers_scale(it)}
        # A matrix instruction takes the panel that is summed over the keys by its columns.
        columns = round_up(spec.output_size, spec.overrun) if spec.mma.takes_matrices else 0
        steps = spec.mma.steps_for(spec.block_kv + spec.mma.span - 1)
        self.by_column = arena.grid(spec.scalar, columns, spec.panel_pitch(steps))
        self.scores = self.new_scores()
        stored_rows = spec.tile_rows if spec.mma.store_tile else 0
        self.stored_sums = arena.buffer(spec.vector, stored_rows * width)
        self.prefetcher = TilePrefetcher(self.group, arena)
        mask_rows = spec.strip_rows if spec.masks else 0
        self.addends = arena.grid(spec.scalar, mask_rows, round_up(keys, spec.lanes))
        self.shown = arena.grid(spec.vector.as_int, keys if spec.mask_mod else 0, width)
        self.slopes: dict[str, Grid] = {}
        """Where to put the derivative of each function of the scores, if it is wanted."""
        self.inputs: dict[str, Grid] = {}
        """Likewise for the scores that each function was given."""

    @property
    def strip_rows(self) -> Value:
        """Under a table of low blocks a strip is one vector, which then skips them on its own."""
        spec, rows = self.spec, block_size(self.group, "q") * self.group.job.group
        is_low = (rows > 0) & (rows <= spec.lanes)
        return select(is_low, constant(I64, spec.fewest_strip_rows), spec.strip_rows)

    def new_scores(self) -> Grid:
        """A block of steps may start before the first key."""
        spec, early = self.spec, self.spec.mma.span - 1
        rows = early + spec.panel_rows
        return self.arena.grid(spec.vector, rows, spec.strip_vectors).from_row(early)

    def rebuilt(self, *state: Value) -> Tile:
        return type(self)(self.spec, *state)


class Strip:
    """A few vectors of query rows, and all that they have summed so far."""

    def __init__(self, tile: Tile, address: Value) -> None:
        self.tile, self.spec, self.group = tile, tile.spec, tile.group
        self.state = (*tile.state, address)
        self.arena = arena = Arena(address)
        spec, width = tile.spec, tile.spec.strip_vectors
        self.extent = arena.fields(_EXTENT)
        self.rescale = arena.buffer(spec.vector, width)
        self.queries = arena.grid(spec.vector, spec.key_words, width)
        vectors = (spec.statistics + round_up(spec.output_size, spec.overrun)) * width
        self.softmax = spec.softmax_at(arena.buffer(spec.vector, vectors).address)
        # Its size depends on the options. Placed last, it leaves the other steps' code alone.
        self.rows = RowTable(spec, arena, spec.strip_rows)

    def rebuilt(self, *state: Value) -> Strip:
        return type(self)(self.tile.rebuilt(*state[:-1]), state[-1])

    @property
    def width(self) -> Value:
        return self.extent.width

    @property
    def row_count(self) -> Value:
        return self.extent.stop_row - self.extent.first_row

    @property
    def box(self) -> RowBox:
        queries = Interval(self.extent.first_query, self.extent.last_query)
        return RowBox(query_heads(self.group), queries)

    def at_its_width(self, step: Callable[..., None], *arguments: Value) -> None:
        """Runs a step that is generated once for each width."""
        for width in range(1, self.spec.strip_vectors + 1):
            with when(self.width.equals(width)):
                step(self, *arguments, width=width)

    @outlined
    def describe_strip(self, first_row: Value, stop_row: Value) -> None:
        count, lanes = minimum(stop_row - first_row, self.tile.strip_rows), self.spec.lanes
        width = ceil_divide(count, lanes)
        self.extent.update(first_row=first_row, stop_row=first_row + count, width=width)
        if self.spec.mask_mod:
            first, last = box_of_rows(self.group, first_row, first_row + count).queries
            self.extent.update(first_query=first, last_query=last)
        self.rows.clear_summary()
        self.rows.fill(self.group, first_row, count, (0, width * lanes))

    @outlined
    def open_strip(self) -> None:
        """Starts the softmax, and brings the queries in."""
        self.softmax.reset(self.width)
        with loop(0, self.width) as vector:
            scale = self.with_query_scales(vector, score_scale(self.spec, self.group.job))
            self.load_transposed("q", vector, self.queries, scale)

    def load_transposed(self, tensor: str, vector: Value, result: Grid, scale: Value) -> None:
        """Makes the right side of a product over the tensor's columns, padded with zeros."""
        spec, mma, columns = self.spec, self.spec.mma, self.group.columns(tensor)
        rows = self.addresses(tensor, vector)

        def pack(column: Value, size: int) -> None:
            square = transpose([columns.operands(row, column, size, spec) for row in rows])
            steps = result.from_row(column // mma.depth)
            for at in range(mma.steps_for(size)):
                steps.put(at, vector, mma.scale_queries(square[at], scale))

        in_runs(0, self.group.size_of(tensor), spec.lanes * mma.depth, pack)

    def store_output(self, vector: Value, factor: Value, columns: Columns, tensor: str) -> None:
        spec, rows = self.spec, self.addresses(tensor, vector)

        def unpack(column: Value, size: int) -> None:
            sums = self.softmax.output.from_row(column)
            square = [sums.get(at, vector) * factor for at in range(size)]
            square += [constant(spec.vector, 0)] * (spec.lanes - size)
            for row, values in zip(rows, transpose(square), strict=True):
                columns.write(row, column, size, values)

        in_runs(0, spec.output_size, spec.lanes, unpack)

    def addresses(self, tensor: str, vector: Value) -> Sequence[Value]:
        lanes = self.spec.lanes
        return [self.rows.address(tensor, vector * lanes + at) for at in range(lanes)]

    def gather(self, tensor: str, vector: Value, dtype: DType, offset: int = 0) -> Value:
        """One number from each row."""
        rows = self.addresses(tensor, vector)
        return from_lanes([read_number(self.spec, row + offset, dtype) for row in rows])

    def scatter(self, tensor: str, vector: Value, values: Value, offset: int = 0) -> None:
        for at, row in enumerate(self.addresses(tensor, vector)):
            store(row + offset, lane(values, at))

    def with_query_scales(self, vector: Value, factor: Value) -> Value:
        dtype = self.spec.scale_of("q")
        return factor * self.gather("q_scale", vector, dtype) if dtype else factor


class Place(NamedTuple):
    """Where the thread's next task is likely to start."""

    group: Value
    row: Index = 0
    key: Index = 0


_Strip = TypeVar("_Strip", bound=Strip)


class QueryBlock(Generic[_Strip]):
    """The strips of one task, and loops over them and their tiles that skip whatever is hidden."""

    def __init__(
        self,
        tile: Tile,
        strip_type: type[_Strip],
        units: tuple[Value, Value],
        keys: KeyRange | None = None,
    ) -> None:
        """Describes the rows of a range of units. They see no key outside `keys`."""
        self._tile, self._strip_type, spec, group = tile, strip_type, tile.spec, tile.group
        self._strip_size = strip_type(tile, tile.arena.end).arena.size
        first_row = units[0] * group.recipe.unit_rows
        stop_row = minimum(units[1] * group.recipe.unit_rows, group.rows)
        self._count = ceil_divide(stop_row - first_row, tile.strip_rows)
        self._box = box_of_rows(group, first_row, stop_row)
        with loop(0, self._count) as number:
            strip = self._strip(number)
            strip.describe_strip(first_row + number * tile.strip_rows, stop_row)
            if keys:
                strip.rows.narrow(strip.rows.visible_part(keys))
        if spec.mask_mod:
            # A tile that remains at a strip's end is not hidden for the whole block, since a larger
            # box never gives a narrower interval. So every strip meets its first and last tile.
            in_sight = self._without_hidden_ends(self._box, self._keys_in_sight())
            with self.strips() as strip:
                visible = strip.rows.visible_part(in_sight)
                strip.rows.narrow(self._without_hidden_ends(strip.box, visible))
        self.keys = self._keys_in_sight()

    @contextmanager
    def strips(self) -> Iterator[_Strip]:
        with loop(0, self._count) as number:
            yield self._strip(number)

    @contextmanager
    def visible_tiles(self, after: Place) -> Iterator[KeyRange]:
        """Tiles lie at fixed keys, whatever the block. The prefetcher is kept one tile ahead."""
        size, group, (start, stop) = self._tile.spec.block_kv, self._tile.group, self.keys
        # Under a table of blocks few strips may multiply, so the first that do must fetch it all.
        sharers = constant(I64, 1) if has_table_of_blocks(group.spec) else self._count
        keys_per_strip = ceil_divide(constant(I64, size), sharers)
        next_task_key = maximum(select(after.group.equals(group.number), start, 0), after.key)
        with loop(start - start % size, stop, size) as first, when(still_wanted(group.job)):
            with when(self._may_show(self._box, first)):
                is_last = first + size >= stop
                next_group = select(is_last, after.group, group.number)
                next_key = select(is_last, next_task_key, first + size)
                self._tile.prefetcher.aim_at_tile(next_group, next_key, keys_per_strip)
                yield KeyRange(maximum(first, start), minimum(first + size, stop))

    @contextmanager
    def strips_that_see(self, keys: KeyRange, after: Place) -> Iterator[tuple[_Strip, KeyRange]]:
        """Each strip with its part of a tile. The prefetcher is aimed at the rows to move next."""
        prefetcher, lanes = self._tile.prefetcher, self._tile.spec.lanes
        with loop(0, self._count) as number:
            strip = self._strip(number)
            seen = strip.rows.visible_part(keys)
            with when(seen.start < seen.stop):
                is_last = (number + 1).equals(self._count)
                following = self._strip(minimum(number + 1, self._count - 1))
                opens = ~is_last & (following.rows.keys.start >= keys.start)
                closes = seen.stop.equals(strip.rows.keys.stop)
                for tensor, it, moves in (("q", following, opens), ("out", strip, closes)):
                    prefetcher.aim_at_rows(tensor, it.rows, select(moves, it.width * lanes, 0))
                prefetcher.aim_at_task(select(is_last & closes, after.row, constant(I64, -1)))
                yield strip, seen

    def _strip(self, number: Value) -> _Strip:
        return self._strip_type(self._tile, self._tile.arena.end + number * self._strip_size)

    def _keys_in_sight(self) -> KeyRange:
        start, stop = Variable(MAX_LENGTH), Variable(0)
        with self.strips() as strip:
            start.set(minimum(start.value, strip.rows.keys.start))
            stop.set(maximum(stop.value, strip.rows.keys.stop))
        return KeyRange(start.value, stop.value)

    def _without_hidden_ends(self, box: RowBox, keys: KeyRange) -> KeyRange:
        return trimmed(keys, self._tile.spec.block_kv, lambda first: ~self._may_show(box, first))

    def _may_show(self, box: RowBox, first: Value) -> Value:
        group = self._tile.group
        keys = KeyRange(first, minimum(first + group.spec.block_kv, group.length))
        return classify(group, box, keys).shows_any


def trimmed(keys: KeyRange, size: int, is_hidden: Callable[[Value], Value]) -> KeyRange:
    """Cuts hidden runs from both ends. A run is `size` keys, known by its first: a multiple."""
    start, stop = Variable(keys.start), Variable(keys.stop)
    for edge, inside, beyond in ((start, 0, size), (stop, -1, 0)):
        with repeat() as trimming:
            trimming.only_while(start.value < stop.value)
            first = (edge.value + inside) // size * size
            trimming.only_while(is_hidden(first))
            edge.set(first + beyond)
    return KeyRange(start.value, stop.value)
