"""Matrix multiply-accumulate instructions as records, and the problems that each suits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from anyattn._backends.cpu.abi import Task
from anyattn._backends.cpu.register_tiles import AmxTile, BfmmlaTile, RegisterTile, Sums
from anyattn._core.dtypes import BFLOAT16, DType
from anyattn._jit import amx, avx512, neon
from anyattn._jit.convert import byte_as_bfloat16, narrow, widen
from anyattn._jit.ir import F32, Type, Value, fma
from anyattn._jit.memory import Grid
from anyattn._jit.target import Target
from anyattn._problem.model import Problem

PAIRED_SCALES = (2.0**-16, 2.0**16)
"""Pairs are multiplied before the scale, so with others they could leave float32's range."""
_FEWEST_PAIRED_VALUES = 16
"""In a smaller result, rounded weights exceed the promised error by chance."""


@dataclass(frozen=True)
class Mma:
    """One instruction for the kernels' products. A step of it sums `depth` products in each lane.

    Q and K put neighbouring columns in a lane. V and the weights put neighbouring keys there,
    from a multiple of `span`, so that a row's sums do not depend on where its tile starts.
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
    new_tile: Callable[[Type, int, int], Sums] = field(repr=False)
    """Emits the instruction, for a tile of so many rows and vectors."""
    block: int = 1
    """The steps that one instruction takes. If several, they lie side by side on its left."""
    reach: int = 1
    """A factor on the rows of a task, and on the keys of prefill's tiles."""
    store_tile: Callable[[Any, Grid], None] | None = field(default=None, repr=False)
    """For a unit of its own. Each tile then goes to memory, to be finished during the next."""
    is_proven: bool = field(default=True, repr=False)
    """Whether it has run on real hardware. If not, it is checked there before its first use."""
    request_permission: Callable[[], bool] | None = field(default=None, repr=False)
    """Asks the system to let this process use it."""
    configured: Callable[[], AbstractContextManager[None]] = field(default=nullcontext, repr=False)

    @property
    def takes_matrices(self) -> bool:
        """Whether its left operand is whole rows in memory, and not one number at a time."""
        return self.block > 1

    @property
    def span(self) -> int:
        """The products that one instruction adds to each sum."""
        return self.depth * self.block

    def around(self, run: Callable[[Task], None]) -> Callable[[Task], None]:
        """`run`, on a thread that is set up for the instruction."""

        def run_configured(task: Task) -> None:
            with self.configured():
                run(task)

        return run_configured

    def scale_queries(self, queries: Value, scale: Value) -> Value:
        """Narrow operands cannot take the scale without rounding, so it waits for the scores."""
        return queries if self.operand else queries * scale

    def scale_scores(self, scores: Value, scale: Value) -> Value:
        return scores * scale if self.operand else scores

    def steps_for(self, size: int) -> int:
        """Of a sum over so many columns."""
        return -(-size // self.span) * self.block

    def steps_between(self, first_key: Value, key: Value) -> Value:
        """The steps before the block of `key`, from that of `first_key`."""
        return (key // self.span - first_key // self.span) * self.block

    def steps_over(self, start: Value, stop: Value) -> Value:
        """The steps of the blocks that hold any of the keys `[start, stop)`."""
        return self.steps_between(start, stop + (self.span - 1))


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


def _suits_bfloat16(problem: Problem) -> bool:
    """Weights are then rounded as the result will be.

    Every 8-bit number is exact in bfloat16, and a token's scale can go to its scores and weights.
    """
    options = problem.options
    cache = ((problem.k.dtype, options.k_scale), (problem.v.dtype, options.v_scale))
    return (
        problem.q.dtype == problem.out.dtype == BFLOAT16
        and all(
            (dtype == BFLOAT16 and not scale) or (dtype.size == 1 and not problem.training)
            for dtype, scale in cache
        )
        and not (options.q_scale or problem.channel_scales)
        and problem.value_size >= _FEWEST_PAIRED_VALUES
        and PAIRED_SCALES[0] <= abs(problem.scale) <= PAIRED_SCALES[1]
    )


def _pair_columns(stored: Value, dtype: DType, vector: Type) -> Value:
    if dtype.size == 1:
        stored = byte_as_bfloat16(stored, dtype)
    elif dtype != BFLOAT16:
        stored = narrow(widen(stored, dtype, F32), BFLOAT16)
    return stored.reinterpreted(vector)


def _round_to_bfloat16(weights: Value) -> Value:
    """This may lose a NaN, but the row's sum has it."""
    bits = weights.reinterpreted(weights.type.as_int)
    return ((bits + (1 << 15)) & -(1 << 16)).reinterpreted(weights.type)


def _pair(first: Value, second: Value) -> Value:
    low, high = (it.reinterpreted(it.type.as_int) for it in (first, second))
    return ((low >> 16) | high).reinterpreted(first.type)


# The backward kernel pairs a strip's vectors, so these have an even number of them.
BFLOAT16_PAIRS = Mma(
    name="bfloat16 pairs",
    operand=BFLOAT16,
    depth=2,
    tiles={"avx512": (8, 2)},
    runs_on=avx512.multiplies_pairs,
    suits=_suits_bfloat16,
    pack_columns=_pair_columns,
    round=_round_to_bfloat16,
    pack_keys=_pair,
    new_tile=partial(RegisterTile, avx512.add_pair_products),
)

AMX = replace(
    BFLOAT16_PAIRS,
    name="AMX",
    block=amx.ROWS,
    tiles={"avx512": (2 * amx.ROWS, 2)},
    runs_on=amx.is_in,
    new_tile=AmxTile,
    # Each change between vector and tile instructions stalls, and these cores have 2 MB of L2.
    reach=2,
    store_tile=AmxTile.store,
    request_permission=amx.request_permission,
    configured=amx.configured,
)

BFMMLA = replace(
    BFLOAT16_PAIRS,
    name="BFMMLA",
    block=2,
    tiles={"neon": (4, 4)},
    runs_on=neon.multiplies_matrices,
    new_tile=BfmmlaTile,
    is_proven=False,
)

MMAS = (AMX, BFMMLA, BFLOAT16_PAIRS, FMA)
"""The fastest first."""


def suitable_mmas(problem: Problem, target: Target) -> Iterator[Mma]:
    return (
        it for it in MMAS if target.name in it.tiles and it.runs_on(target) and it.suits(problem)
    )
