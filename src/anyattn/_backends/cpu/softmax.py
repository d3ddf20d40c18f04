"""The arithmetic of online softmax, whichever way a kernel lays out its scores.

A row keeps a peak, the largest score so far, and a total, the sum of `exp(score - peak)`. When the
peak rises, the total and the output are multiplied by `exp(old peak - new peak)`. Each tile is
summed from zero and then added, which keeps the rounding error of long rows small.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._jit.elementary import LN_2, LOG2_E, exp2_each, format_of, log
from anyattn._jit.ir import Value, maximum, select
from anyattn._jit.memory import Fields


class Softmax:
    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        # Finite, so that a hidden score minus the peak is -inf and never NaN.
        self.first_peak = -format_of(spec.scalar).largest

    def query_scale(self, job: Fields) -> Value:
        scale = job.scale * LOG2_E if self._spec.scores_in_base_2 else job.scale
        return scale.to(self._spec.scalar)

    def weights(self, scores: Sequence[Value], peaks: Sequence[Value]) -> list[Value]:
        gaps = [score - peak for score, peak in zip(scores, peaks, strict=True)]
        return exp2_each(gaps if self._spec.scores_in_base_2 else [gap * LOG2_E for gap in gaps])

    def weight(self, score: Value, peak: Value) -> Value:
        return self.weights([score], [peak])[0]

    def finish(self, peak: Value, total: Value, sink: Value | None) -> Totals:
        kept: Value | float = 1
        if sink is not None:
            highest = maximum(sink, peak)
            kept, sink_weight = self.weights([peak, sink], [highest, highest])
            peak, total = highest, total * kept + sink_weight
        return Totals(select(total.equals(0), 0, kept / total), peak, total)

    def log_sum(self, totals: Totals) -> Value:
        return totals.peak * (LN_2 if self._spec.scores_in_base_2 else 1) + log(totals.total)


class Totals(NamedTuple):
    normaliser: Value
    """What the summed values are multiplied by: 0 for a row that saw no key."""
    peak: Value
    total: Value
