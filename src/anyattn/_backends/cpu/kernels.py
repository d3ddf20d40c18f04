"""The kernels that calls of one structure share, each compiled when a call first needs it."""

from __future__ import annotations

import ctypes
import sys
from functools import cached_property, lru_cache
from typing import NamedTuple

from anyattn._backends.cpu import planner
from anyattn._backends.cpu.abi import KERNELS, MASKS, RECIPE, SLOTS
from anyattn._backends.cpu.bounds import Bounds
from anyattn._backends.cpu.jvp import TangentAccess
from anyattn._backends.cpu.masking import MaskScan
from anyattn._backends.cpu.planner import Choice, Upstream
from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._backends.protocol import Tiles, TunedTiles, query_class
from anyattn._core.dtypes import FLOAT64
from anyattn._jit.compiler import Program
from anyattn._jit.loader import load
from anyattn._jit.memory import round_up
from anyattn._jit.target import Target
from anyattn._problem.sequences import uses_position
from anyattn._problem.validate import LARGEST_FLOAT32_SCALE

# One core, roughly.
_VECTOR_FLOPS_PER_SECOND = 10e9
_BYTES_PER_SECOND = 30e9


class Structure(NamedTuple):
    """All that the choice of a kernel depends on, but for the number of queries."""

    spec: AttentionSpec
    group: int
    target: Target
    tiles: Tiles
    tuned: tuple[TunedTiles, ...] = ()
    upstream: Upstream | None = None
    tangents: TangentAccess | None = None

    def tuned_for(self, queries: int) -> TunedTiles | None:
        return next((it for it in self.tuned if it.most_queries == query_class(queries)), None)

    def fewest_heads(self, queries: int) -> int:
        """With fewer heads than it was tuned on, a record's `block_q` could leave threads idle.

        Only in inference is `block_q` free to follow the batch, since it leaves the bits alone.
        """
        tuned = self.tuned_for(queries)
        return tuned.fewest_heads if tuned and not self.spec.saves_stats else 0

    def choose(self, queries: int, *, has_few_heads: bool = False) -> Choice:
        tuned = self.tuned_for(queries)
        tiles = tuned.tiles if tuned else self.tiles
        if has_few_heads:
            tiles = Tiles(None, tiles.block_kv)
        choice = planner.choose(self.spec, queries, self.group, tiles, self.target, self.upstream)
        if self.tangents:
            return planner.with_tangents(choice, self.tangents, self.target)
        return choice

    def header(self) -> dict[str, float]:
        """The numbers of `abi.KERNELS`. The times are upper estimates, which know of no mask."""
        spec = self.spec
        columns = round_up(spec.head_size, spec.lanes) + round_up(spec.value_size, spec.lanes)
        # Softmax costs a score about as much as 16 more columns, and so does a step of a function.
        functions = [it for it in (spec.score_mod, spec.mask_mod) if it]
        steps = 1 + sum(bool(node.arguments) for it in functions for node in it.nodes)
        products = 5 if self.upstream else 6 if self.tangents else 2
        return {
            "is_backward": self.upstream is not None,
            "uses_positions": any(map(uses_position, (spec.adjustment, *functions))),
            "largest_scale": (
                sys.float_info.max if spec.q.dtype == FLOAT64 else LARGEST_FLOAT32_SCALE
            ),
            "seconds_per_score": (
                products * (columns + 16 * steps) / (spec.lanes * _VECTOR_FLOPS_PER_SECOND)
            ),
            "seconds_per_row": columns * spec.k.dtype.size / _BYTES_PER_SECOND,
        }


class Kernels:
    """An `abi.KERNELS` in memory, with its recipes."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self._memory = (ctypes.c_int64 * ((KERNELS.size + 2 * SLOTS * RECIPE.size) // 8))()
        self.address = ctypes.addressof(self._memory)
        spec, functions = structure.spec, dict.fromkeys(("bound", *(f"scan_{n}" for n in MASKS)), 0)
        for name, access in spec.masks:
            functions[f"scan_{name}"] = self._load(MaskScan(access), "scan")["scan"]
        if spec.has_expressions:
            functions |= self._load(Bounds(spec.adjustment, spec.score_mod, spec.mask_mod), "bound")
        ctypes.memmove(self.address, KERNELS.pack(structure.header() | functions), KERNELS.size)

    @cached_property
    def most_unit_queries(self) -> int:
        """The most queries that one unit of work has rows of, in any sequence."""
        structure = self.structure
        choices = [structure._replace(tuned=()).choose(1)]
        choices += [structure.choose(it.most_queries) for it in structure.tuned]
        return max(it.recipe.unit_rows for it in choices) // structure.group + 2

    def fill(self, slot: int, queries: int) -> None:
        choice = self.structure.choose(queries, has_few_heads=slot >= SLOTS)
        fields = choice.recipe._asdict() | self._load(choice.program, "task", "merge")
        fields["fewest_heads"] = self.structure.fewest_heads(queries)
        recipe, address = RECIPE.pack(fields), self.address + KERNELS.size + slot * RECIPE.size
        # The first field marks a recipe as ready for other threads, so it is written last.
        ctypes.memmove(address + 8, recipe[8:], RECIPE.size - 8)
        ctypes.memmove(address, recipe, 8)

    def _load(self, program: Program, *symbols: str) -> dict[str, int]:
        return load(program, self.structure.target, *symbols)


class UncompiledKernels(Kernels):
    """Good for scheduling a call, and not for running it."""

    def _load(self, program: Program, *symbols: str) -> dict[str, int]:
        return {symbol: int(symbol == "task") for symbol in symbols}


kernels_for = lru_cache(maxsize=256)(Kernels)
