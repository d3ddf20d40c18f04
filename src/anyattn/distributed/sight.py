"""Which parts of the sequence a `mask_mod` is proven to hide, so that the ring can skip them."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch

from anyattn._call.parsing import on_host
from anyattn._expr.bounds import widest_range
from anyattn._expr.intervals import Arithmetic, Interval, intervals
from anyattn._expr.nodes import FLOATS, Function, Node
from anyattn.distributed.ranks import Ranks
from anyattn.distributed.schedule import Band, Sight, Span

_CUTS = 16
"""A block is trimmed by sixteenths. The kernels skip what is hidden within the rest."""


def sights_of_all(
    ranks: Ranks,
    prover: Prover,
    queries: Sequence[Sequence[Span]],
    keys: Sequence[Sequence[Span]],
    band: Band,
) -> tuple[Sight, ...]:
    """Each rank works out those of its own queries, and tells the others."""
    all_keys = [*itertools.chain(*keys)]
    own = torch.zeros(max(map(len, queries)) * len(all_keys), len(Sight._fields), dtype=torch.int64)
    for row, pair in zip(own, itertools.product(queries[ranks.rank], all_keys), strict=False):
        seeing, seen = band.queries_seeing(*pair), band.keys_seen(*pair)
        if seeing and seen and (sight := prover.sight(seeing, seen)):
            row.copy_(torch.tensor(sight))
    rows = torch.cat(ranks.all_gather(own.to(ranks.device))).tolist()
    return tuple(Sight(*row) for row in rows if any(row))


class Prover(Arithmetic):
    """Interval arithmetic that reads only the part of a table which a block can index."""

    def __init__(self, mask_mod: Function, heads: int, offsets: Sequence[int]) -> None:
        super().__init__(mask_mod.numbers)
        self._function, self._heads, self._offsets = mask_mod, heads, offsets
        lookups = (it for it in mask_mod.expression.nodes if it.op == "lookup")
        slots = {node.slot for node in lookups if node.kind not in FLOATS}
        self._tables = {at: on_host("mask_mod", mask_mod.tables[at].owner) for at in slots}

    def look_up(self, node: Node, indices: Sequence[Interval]) -> Interval:
        table, cuts = self._tables[node.slot], []
        for (low, high), length in zip(indices, table.shape, strict=True):
            if low < -length or high >= length:  # The kernel must get to see it, and refuse.
                return widest_range(self._function.expression.tables[node.slot].dtype)
            cuts.append(slice(None) if low < 0 <= high else slice(low % length, high % length + 1))
        part = table[tuple(cuts)]
        return self.wrapped(Interval(int(part.min()), int(part.max())))

    def sight(self, queries: Span, keys: Span) -> Sight | None:
        """The block without its hidden edges, or None if it is all hidden."""
        rows, columns = range(queries.start, queries.stop), range(keys.start, keys.stop)
        columns = _trimmed(columns, lambda part: self._may_show(rows, part))
        if not columns:
            return None
        rows = _trimmed(rows, lambda part: self._may_show(part, columns))
        return Sight(rows.start, rows.stop, columns.start, columns.stop) if rows else None

    def _may_show(self, rows: range, columns: range) -> bool:
        expression = self._function.expression
        box = {"q": Interval(rows[0], rows[-1]), "kv": Interval(columns[0], columns[-1])}
        box["h"] = Interval(0, self._heads - 1)
        for entry, offset in enumerate(self._offsets):
            box |= {"b": Interval(entry, entry), "offset": Interval(offset, offset)}
            verdict = intervals(expression, box, self)[expression.result]
            if verdict is None or verdict.high:
                return True
        return False


def _trimmed(tokens: range, may_show: Callable[[range], bool]) -> range:
    """A smaller part never shows more, so each end is found by bisection."""
    step = -(-len(tokens) // _CUTS)
    sizes = range(step, len(tokens) + step, step)
    if not may_show(tokens):
        return range(0)
    tokens = tokens[step * bisect_left(sizes, True, key=lambda n: may_show(tokens[:n])) :]
    hidden = step * bisect_left(sizes, True, key=lambda n: may_show(tokens[-n:]))
    return tokens[: max(len(tokens) - hidden, 0)]
