"""Dropout in a strip's tile. Its gain is applied to whole rows, not to each weight."""

from __future__ import annotations

from collections.abc import Callable

from anyattn._backends.cpu.abi import DROPOUT
from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.prefill.layout import Scratch, Strip
from anyattn._jit.flow import in_runs, loop
from anyattn._jit.ir import I32, Value, select
from anyattn._problem.dropout import score_hash


def with_gain(group: HeadGroup, factor: Value) -> Value:
    if not group.spec.dropout:
        return factor
    return factor * DROPOUT.at(group.job.dropout).gain.to(group.spec.scalar)


def keeping(group: HeadGroup, strip: Strip, vector: Value) -> Callable[[Value, Value], Value]:
    """A function of a key and numbers for one vector of rows, which zeroes the dropped ones."""
    if not group.spec.dropout:
        return lambda key, numbers: numbers
    lanes, threshold = group.spec.lanes, DROPOUT.at(group.job.dropout).threshold.to(I32)
    low, high = (half.get(vector * lanes, lanes) for half in strip.rows.dropout_keys)
    return lambda key, numbers: select(score_hash(low, high, key.to(I32)) >= threshold, numbers, 0)


def drop_weights(
    group: HeadGroup, scratch: Scratch, strip: Strip, start: Value, count: Value
) -> None:
    with loop(0, strip.extent.width) as vector:
        keep = keeping(group, strip, vector)

        def drop(first: Value, keys: int) -> None:
            for row in (first + at for at in range(keys)):
                scratch.scores.put(row, vector, keep(start + row, scratch.scores.get(row, vector)))

        in_runs(0, count, 4, drop)
