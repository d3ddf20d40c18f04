"""Matrix multiply-accumulate instructions as records, and the register tile that runs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from anyattn._backends.cpu.abi import SCALES
from anyattn._core.dtypes import BFLOAT16, DType
from anyattn._jit import avx512
from anyattn._jit.convert import widen
from anyattn._jit.flow import Variable, in_runs
from anyattn._jit.ir import Index, Type, Value, constant, fma
from anyattn._jit.memory import Grid
from anyattn._jit.processor import finish_first
from anyattn._jit.target import Target
from anyattn._problem.model import Problem

PAIRED_SCALES = (2.0**-16, 2.0**16)
"""Pairs are multiplied before the scale, so with others they could leave float32's range."""
_FEWEST_PAIRED_VALUES = 16
"""In a smaller result, rounded weights exceed the promised error by chance."""
_UNROLL = 4


@dataclass(frozen=True)
class Mma:
    """One instruction for the kernels' products. A step of it sums `depth` products in each lane.

    Q and K put neighbouring columns in a lane. V and the weights put neighbouring keys there,
    from a multiple of `depth`, so that a row's sums do not depend on where its tile starts.
    """

    name: str
    operand: DType | None
    """None is the type of the sums."""
    depth: int
    tiles: Mapping[str, tuple[int, int]] = field(repr=False, compare=False)
    """For each `Target.name`, the rows and the vectors of the sums that stay in registers."""
    runs_on: Callable[[Target], bool] = field(repr=False)
    suits: Callable[[Problem], bool] = field(repr=False)
    pack_columns: Callable[[Value, DType, Type], Value] = field(repr=False)
    """Makes one vector of operands from `depth` times as many elements of Q or K, as stored."""
    round: Callable[[Value], Value] = field(repr=False)
    """Rounds weights to numbers that the operand type holds."""
    pack_keys: Callable[..., Value] = field(repr=False)
    """Makes one vector of operands from `depth` vectors of such numbers."""
    new_tile: Callable[[Type, int, int], RegisterTile] = field(repr=False)
    """Emits the instruction, for a tile of so many rows and vectors."""

    def scale_queries(self, queries: Value, scale: Value) -> Value:
        """Narrow operands cannot take the scale without rounding, so it waits for the scores."""
        return queries if self.operand else queries * scale

    def scale_scores(self, scores: Value, scale: Value) -> Value:
        return scores * scale if self.operand else scores

    def steps_between(self, first_key: Value, key: Value) -> Value:
        """The steps before that of `key`, from that of `first_key`."""
        return key // self.depth - first_key // self.depth

    def steps_over(self, start: Value, stop: Value) -> Value:
        """The steps that hold any of the keys `[start, stop)`."""
        return self.steps_between(start, stop + (self.depth - 1))


class Scalars(Protocol):
    def get(self, row: Index, column: Index) -> Value: ...


class RegisterTile:
    """`rows` x `columns` vectors of sums, which start from zero and stay in registers."""

    def __init__(
        self, multiply_add: Callable[..., Value], vector: Type, rows: int, columns: int
    ) -> None:
        self._multiply_add = multiply_add
        self.sums = [[Variable(constant(vector, 0)) for _ in range(columns)] for _ in range(rows)]

    def add_product(self, left: Callable[[int], Value], right: Sequence[Value]) -> None:
        """Adds `left(row) * right[column]` to every sum. The left operands share one register."""
        for row, sums in enumerate(self.sums):
            factor = left(row)
            for cell, other in zip(sums, right, strict=True):
                cell.set(self._multiply_add(factor, other, cell.value))

    def add_products(
        self,
        steps: Index,
        left: Scalars,
        right: Grid,
        *,
        transpose_left: bool,
        meanwhile: Callable[[Value], None] | None = None,
    ) -> None:
        """Adds a matrix product, step by step in order. `left` holds scalars, to be broadcast.

        `meanwhile` gets the number of every few steps.
        """

        def add_steps(first: Value, count: int) -> None:
            if meanwhile and count == _UNROLL:
                meanwhile(first)
            for step in (first + offset for offset in range(count)):
                self.add_product(
                    partial(left.get, step) if transpose_left else partial(left.get, column=step),
                    [right.get(step, column) for column in range(len(self.sums[0]))],
                )

        in_runs(0, steps, _UNROLL, add_steps)

    def settle(self) -> None:
        """Keeps the next step's loads from taking the registers of this one."""
        for sums in self.sums:
            finish_first([cell.value for cell in sums])

    def cells(self) -> list[tuple[int, int, Value]]:
        """Each `(row, column, sum)`."""
        return [
            (row, column, cell.value)
            for row, sums in enumerate(self.sums)
            for column, cell in enumerate(sums)
        ]


FMA = Mma(
    name="FMA",
    operand=None,
    depth=1,
    # Each leaves room for one step's operands, and for a product without FMA. With a third
    # vector, AVX-512's scores would overflow the first-level cache.
    tiles={"avx512": (8, 2), "neon": (8, 3), "avx2": (4, 3), "plain": (4, 2)},
    runs_on=lambda target: True,
    suits=lambda problem: True,
    pack_columns=lambda stored, dtype, vector: widen(stored, dtype, vector.element),
    round=lambda weights: weights,
    pack_keys=lambda values: values,
    new_tile=partial(RegisterTile, fma),
)


def _is_all_bfloat16(problem: Problem) -> bool:
    """Weights are then rounded as the result will be. The backward kernel has no such products."""
    forms, options = (problem.q, problem.k, problem.v, problem.out), problem.options
    return (
        all(form.dtype == BFLOAT16 for form in forms)
        and problem.value_size >= _FEWEST_PAIRED_VALUES
        and PAIRED_SCALES[0] <= abs(problem.scale) <= PAIRED_SCALES[1]
        and not (problem.training or any(getattr(options, name) for name in SCALES))
    )


def _round_to_bfloat16(weights: Value) -> Value:
    """This may lose a NaN, but the row's sum has it."""
    bits = weights.reinterpreted(weights.type.as_int)
    return ((bits + (1 << 15)) & -(1 << 16)).reinterpreted(weights.type)


def _pair(first: Value, second: Value) -> Value:
    low, high = (it.reinterpreted(it.type.as_int) for it in (first, second))
    return ((low >> 16) | high).reinterpreted(first.type)


BFLOAT16_PAIRS = Mma(
    name="bfloat16 pairs",
    operand=BFLOAT16,
    depth=2,
    tiles={"avx512": (8, 2)},
    runs_on=avx512.multiplies_pairs,
    suits=_is_all_bfloat16,
    pack_columns=lambda stored, dtype, vector: stored.reinterpreted(vector),
    round=_round_to_bfloat16,
    pack_keys=_pair,
    new_tile=partial(RegisterTile, avx512.add_pair_products),
)

MMAS = (BFLOAT16_PAIRS, FMA)
"""The fastest first."""


def choose_mma(problem: Problem, target: Target) -> Mma:
    return next(mma for mma in MMAS if mma.runs_on(target) and mma.suits(problem))
