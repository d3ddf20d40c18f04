"""Online softmax: its state, its update by a tile of scores, and the merge of split-KV partials.

A row keeps `row_max`, the largest score so far, `row_sum`, the sum of `exp(score - row_max)`, and
its output, the values summed with those weights. When the maximum rises, the sum and the output are
multiplied by `rescale = exp(old max - new max)`. Each tile is summed from zero and then added,
which keeps the rounding error of long rows small.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple

from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._jit.elementary import LN_2, LOG2_E, exp2_each, format_of, log
from anyattn._jit.flow import Variable, in_runs, loop
from anyattn._jit.ir import Index, Value, constant, fma, maximum, select, splat
from anyattn._jit.memory import Buffer, Fields, Grid
from anyattn._jit.vectors import fold, lane

STATISTICS = 2
"""The vectors of an entry before its output: `row_max` and `row_sum`."""


def score_scale(spec: AttentionSpec, job: Fields) -> Value:
    """What turns `q k` into a score in the base that the softmax uses."""
    return (job.scale * LOG2_E if spec.scores_in_base_2 else job.scale).to(spec.scalar)


class OnlineSoftmax:
    """The state of some entries, in a grid of vectors that has a column for each.

    An entry is a vector of query rows. With `keys_in_lanes` it is one row, whose maximum is the
    same in every lane and whose sum is spread over them.

    With `has_excess`, row -1 of the output sums what rounding has added to the weights. The output
    is then normalised by the weights as they were used, and the log-sum-exp by the true ones.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        state: Grid,
        outputs: int,
        *,
        keys_in_lanes: bool = False,
        has_excess: bool = False,
    ) -> None:
        self._spec, self._state, self._rows = spec, state, STATISTICS + has_excess + outputs
        self._keys_in_lanes, self._has_excess = keys_in_lanes, has_excess
        self.row_max, self.row_sum = state, state.from_row(1)
        self.output = state.from_row(STATISTICS + has_excess)

    def reset(self, entries: Index) -> None:
        with loop(0, entries) as entry:
            # Finite, so that a hidden score minus the maximum is -inf and never NaN.
            self.row_max.put(0, entry, -format_of(self._spec.scalar).largest)
            sums = self.row_sum.from_column(entry)

            def clear(first: Value, count: int) -> None:
                for at in range(count):
                    sums.from_row(first).put(at, 0, 0)

            in_runs(0, self._rows - 1, 8, clear)

    def update(
        self,
        entries: int,
        rows: tuple[Index, Value],
        scores: Grid,
        weights: Grid,
        rescale: Buffer,
        hide: Callable[[Value, int, Value], Value] | None = None,
    ) -> None:
        """Takes in a range of rows of `scores`, and fills in `weights` and `rescale`.

        `hide(row, entry, scores)` may first replace the scores, which saves a loop over them.
        """
        spec, across = self._spec, self._keys_in_lanes
        running = [Variable(self.row_max.get(0, entry)) for entry in range(entries)]

        def raise_max(first: Value, count: int) -> None:
            here = scores.from_row(first)
            for entry in range(entries):
                level = [here.get(at, entry) for at in range(count)]
                if hide:
                    for at in range(count):
                        level[at] = hide(first + at, entry, level[at])
                        here.put(at, entry, level[at])
                while len(level) > 1:
                    level = [maximum(a, b) for a, b in zip(level[::2], level[1::2], strict=True)]
                # A NaN can hide its neighbours from the maximum, but its row is NaN anyway.
                running[entry].set(maximum(level[0], running[entry].value))

        in_runs(*rows, 1 if across else 4, raise_max)
        new_max = [it.value for it in running]
        if across:
            new_max = [splat(fold(it, maximum), spec.lanes) for it in new_max]
        sums = [Variable(constant(spec.vector, 0)) for _ in range(entries)]

        def weigh(first: Value, count: int) -> None:
            cells = [(at, entry) for at in range(count) for entry in range(entries)]
            source, result = scores.from_row(first), weights.from_row(first)
            found = self.weights([(source.get(at, entry), new_max[entry]) for at, entry in cells])
            for (at, entry), weight in zip(cells, found, strict=True):
                result.put(at, entry, weight)
                sums[entry].set(sums[entry].value + weight)

        # An exponential is one long chain; it takes six or more at once to fill the pipelines.
        in_runs(*rows, 1 if across else {1: 8, 2: 4}.get(entries, 2), weigh)
        changes = [(self.row_max.get(0, entry), new_max[entry]) for entry in range(entries)]
        for entry, factor in enumerate(self.weights(changes)):
            old_sum = self.row_sum.get(0, entry)
            # Before a row's first key a strip's output holds only infinite values, which must stay.
            rescale.put(entry, factor if across else select(old_sum.equals(0), 1, factor))
            self.row_max.put(0, entry, new_max[entry])
            self.row_sum.put(0, entry, fma(old_sum, factor, sums[entry].value))

    def accumulate(
        self, first: Index, cells: Iterable[tuple[int, Index, Value]], rescale: Buffer
    ) -> None:
        """output = output * rescale + sums, for each `(output row after first, entry, sums)`."""
        output, factor = self.output.from_row(first), cache(rescale.get)
        for row, entry, sums in cells:
            output.put(row, entry, fma(output.get(row, entry), factor(entry), sums))

    def copy_to(self, other: OnlineSoftmax, entries: Value) -> None:
        with loop(0, self._rows) as row, loop(0, entries) as entry:
            other._state.put(row, entry, self._state.get(row, entry))

    def merge(
        self, entries: Value, partials: Callable[[], AbstractContextManager[OnlineSoftmax]]
    ) -> None:
        """Becomes the state of all the keys. `partials()` is a loop over the splits, in order."""
        self.reset(entries)
        with partials() as part, loop(0, entries) as entry:
            new_max = maximum(part.row_max.get(0, entry), self.row_max.get(0, entry))
            self.row_max.put(0, entry, new_max)
        with partials() as part, loop(0, entries) as entry:
            (rescale,) = self.weights([(part.row_max.get(0, entry), self.row_max.get(0, entry))])
            with loop(1, self._rows) as row:
                added = fma(part._state.get(row, entry), rescale, self._state.get(row, entry))
                self._state.put(row, entry, added)

    def finish(self, entry: Value, sink: Value | None) -> Finished:
        row_max, row_sum = self.row_max.get(0, entry), self.row_sum.get(0, entry)
        if self._keys_in_lanes:
            row_max, row_sum = lane(row_max, 0), fold(row_sum)
        rescale: Value | float = 1
        if sink is not None:
            new_max = maximum(sink, row_max)
            rescale, sink_weight = self.weights([(row_max, new_max), (sink, new_max)])
            row_max, row_sum = new_max, row_sum * rescale + sink_weight
        used = row_sum + self.output.get(-1, entry) * rescale if self._has_excess else row_sum
        return Finished(select(row_sum.equals(0), 0, rescale / used), row_max, row_sum)

    def lse(self, rows: Finished) -> Value:
        return rows.row_max * (LN_2 if self._spec.scores_in_base_2 else 1) + log(rows.row_sum)

    def weights(self, pairs: Sequence[tuple[Value, Value]]) -> list[Value]:
        """`exp(score - row_max)` for each such pair, with their steps interleaved."""
        gaps = [score - row_max for score, row_max in pairs]
        return exp2_each(gaps if self._spec.scores_in_base_2 else [gap * LOG2_E for gap in gaps])


class Finished(NamedTuple):
    normaliser: Value
    """What the output is multiplied by: 0 for a row that saw no key."""
    row_max: Value
    row_sum: Value
