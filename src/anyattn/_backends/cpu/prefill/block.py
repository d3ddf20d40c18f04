"""The loops of one task over key tiles and strips, which skip whatever is hidden."""

from __future__ import annotations

from anyattn._backends.cpu.abi import MAX_LENGTH
from anyattn._backends.cpu.block_mask import RowBox, box_of_rows, classify
from anyattn._backends.cpu.prefill.layout import Strip
from anyattn._backends.cpu.prefill.lookahead import NextTask
from anyattn._backends.cpu.prefill.steps import Steps
from anyattn._jit.flow import Variable, loop, repeat, when
from anyattn._jit.ir import I1, I64, Value, constant, maximum, minimum, select
from anyattn._jit.runtime.worker import still_wanted


class Block:
    """The rows of one task. Tasks start from the last rows, which are the heaviest if causal."""

    def __init__(self, steps: Steps, first_unit: Value, stop_unit: Value) -> None:
        size = steps.group.recipe.unit_rows
        first_row, stop_row = first_unit * size, minimum(stop_unit * size, steps.group.rows)
        self.steps, self.spec, self.scratch = steps, steps.spec, steps.scratch
        self.first_row, self.stop_row = first_row, stop_row
        self.strips = (stop_row - first_row + (self.spec.strip_rows - 1)) // self.spec.strip_rows
        self.box = box_of_rows(steps.group, first_row, stop_row)

    def attend(self, after: NextTask, keys: tuple[Value, Value] | None = None) -> None:
        """Attends the rows to every tile that they can see, among `keys` if given."""
        size, group, notes = self.spec.block_kv, self.steps.group, self.scratch.notes
        self._describe_strips()
        if keys:
            with loop(0, self.strips) as number:
                rows = self.scratch.strip(number).rows
                rows.narrow(*rows.visible_part(*keys))
        if self.spec.mask_mod:
            self._narrow_strips()
        start, stop = self._keys_in_sight()
        self.steps.begin_block(start)
        notes.put("coming_share", (self.strips + (size - 1)) // self.strips)
        notes.put("coming_row", after.row)
        self._close_blind_strips()
        # Tiles lie at fixed keys, whatever the block.
        with loop(start - start % size, stop, size) as tile, when(still_wanted(group.job)):
            with when(self._may_show(self.box, tile)):
                is_last = tile + size >= stop
                next_start = maximum(select(after.group.equals(group.number), start, 0), after.key)
                coming = select(is_last, next_start, tile + size)
                notes.put("coming_group", select(is_last, after.group, group.number))
                notes.put("coming_k", coming)
                notes.put("coming_v", coming)
                notes.put("coming_stop", coming + size)
                self._attend_tile(maximum(tile, start), minimum(tile + size, stop))

    def _describe_strips(self) -> None:
        with loop(0, self.strips) as number:
            row = self.first_row + number * self.spec.strip_rows
            count = minimum(self.stop_row - row, self.spec.strip_rows)
            self.steps.describe(self.scratch.strip(number), row, count)

    def _keys_in_sight(self) -> tuple[Value, Value]:
        start, stop = Variable(MAX_LENGTH), Variable(0)
        with loop(0, self.strips) as number:
            summary = self.scratch.strip(number).rows.summary
            start.set(minimum(start.value, summary.any_start))
            stop.set(maximum(stop.value, summary.any_stop))
        return start.value, stop.value

    def _close_blind_strips(self) -> None:
        with loop(0, self.strips) as number:
            strip = self.scratch.strip(number)
            with when(strip.rows.summary.any_start >= strip.rows.summary.any_stop):
                self.steps.close_blind(strip)

    def _narrow_strips(self) -> None:
        """Cuts from each strip's range the tiles at either end that `mask_mod` hides.

        A tile that remains at an end is not hidden for the whole block either, since a larger box
        never gives a narrower interval. So every strip meets its first and its last tile.
        """
        in_sight = self._narrowed(self.box, *self._keys_in_sight())
        with loop(0, self.strips) as number:
            strip = self.scratch.strip(number)
            visible = strip.rows.visible_part(*in_sight)
            strip.rows.narrow(*self._narrowed(self._box_of(strip), *visible))

    def _narrowed(self, box: RowBox, start: Value, stop: Value) -> tuple[Value, Value]:
        size, first, end = self.spec.block_kv, Variable(start), Variable(stop)
        for edge, inside, beyond in ((first, 0, size), (end, -1, 0)):
            with repeat() as trimming:
                trimming.only_while(first.value < end.value)
                tile = (edge.value + inside) // size * size
                trimming.only_while(~self._may_show(box, tile))
                edge.set(tile + beyond)
        return first.value, end.value

    def _box_of(self, strip: Strip) -> RowBox:
        return box_of_rows(self.steps.group, strip.extent.first_row, strip.extent.stop_row)

    def _may_show(self, box: RowBox, tile: Value) -> Value:
        if not self.spec.mask_mod:
            return constant(I1, 1)
        group = self.steps.group
        return classify(
            group, box, tile, minimum(tile + self.spec.block_kv, group.length())
        ).shows_any

    def _attend_tile(self, tile_start: Value, tile_stop: Value) -> None:
        """A strip opens at its first tile and closes at its last, between others' arithmetic."""
        packed, notes = Variable(0), self.scratch.notes
        with loop(0, self.strips) as number:
            strip = self.scratch.strip(number)
            start, stop = strip.rows.visible_part(tile_start, tile_stop)
            with when(start < stop):
                following = self.scratch.strip(minimum(number + 1, self.strips - 1))
                opens = following.rows.summary.any_start >= tile_start
                closes = stop.equals(strip.rows.summary.any_stop)
                is_last = (number + 1).equals(self.strips)
                notes.put("ends_task", (is_last & closes).to(I64))
                notes.put("strip_to_open", select(opens & ~is_last, following.address, 0))
                notes.put("strip_to_close", select(closes, strip.address, 0))
                with when(start.equals(strip.rows.summary.any_start)):
                    self.steps.open(strip)
                first, end, shown_from = self._shown_keys(strip, start, stop)
                with when(first < end), when(self._masks_show_keys(strip, first, end)):
                    with when(packed.value.equals(0)):
                        self.steps.pack_tile(strip, tile_start, tile_stop)
                        packed.set(1)
                    self.steps.attend(strip, first - tile_start, first, end, shown_from)
                with when(closes):
                    self.steps.close(strip)
        with when(packed.value.differs(0)):
            self.steps.end_tile(self.strips, tile_start, tile_stop)

    def _shown_keys(self, strip: Strip, start: Value, stop: Value) -> tuple[Value, Value, Value]:
        """The keys that `mask_mod` leaves, and their first row in `shown`, or -1 for all keys."""
        first, end, shown_from = Variable(start), Variable(stop), Variable(constant(I64, -1))
        if self.spec.mask_mod:
            verdict = classify(self.steps.group, self._box_of(strip), start, stop)
            end.set(select(verdict.shows_any, stop, start))
            with when(verdict.shows_any & ~verdict.shows_all):
                self.steps.find_shown_keys(strip, start, stop)
                first.set(self.scratch.notes.shown_start)
                end.set(self.scratch.notes.shown_stop)
                shown_from.set(first.value - start)
        return first.value, end.value, shown_from.value

    def _masks_show_keys(self, strip: Strip, start: Value, stop: Value) -> Value:
        shows = Variable(1)
        if self.spec.masks:
            with when(strip.rows.summary.irregular.differs(0)):
                self.steps.read_masks(strip, start, stop)
                shows.set(self.scratch.notes.mask_shows_keys)
        return shows.value.differs(0)
