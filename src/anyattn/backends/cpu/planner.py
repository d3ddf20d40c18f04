"""Chooses a kernel, its tiles and its tasks.

Whatever changes a row's bits (the kernel, `block_kv`, the splits) follows from the dtypes, the head
sizes and the number of rows alone: never from the batch, the number of keys or the threads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from anyattn.arrays import Form
from anyattn.backends.cpu.decode import layout as decode
from anyattn.backends.cpu.decode.kernel import DecodeProgram
from anyattn.backends.cpu.prefill import layout as prefill
from anyattn.backends.cpu.prefill.kernel import PrefillProgram
from anyattn.backends.cpu.spec import Access
from anyattn.backends.protocol import Tiles
from anyattn.codegen.memory import round_up
from anyattn.codegen.target import Target
from anyattn.problem.model import Problem
from anyattn.problem.visibility import reach
from anyattn.runtime.job import Work

# Rows x vectors of sums. Each leaves room for one step's operands, and for a product without FMA.
_REGISTER_TILES = {"avx512": (8, 3), "neon": (8, 3), "avx2": (4, 3), "plain": (4, 2)}

_DECODE_ROWS = 16
_DECODE_QUERIES = 4
_SPLIT_KEYS = 512
_DECODE_TILE_BYTES = 8 << 10
"""Two tiles each of K and V, one in use and one arriving, should fit the first-level cache."""
_BLOCK_BYTES = 256 << 10
"""A task's queries and outputs, which should stay in the second-level cache."""

# One core, roughly. These only decide how many threads a call is worth.
_VECTOR_FLOPS_PER_SECOND = 10e9
_BYTES_PER_SECOND = 30e9


class Choice(NamedTuple):
    kernel: str
    program: PrefillProgram | DecodeProgram
    work: Work
    unit_size: int
    tiles: Tiles
    skip_rows: int
    """The rows that skip a hidden tile together."""
    details: dict[str, str]


def choose(problem: Problem, tiles: Tiles, target: Target) -> Choice:
    rows = problem.queries * problem.group
    few_queries = problem.queries <= _DECODE_QUERIES and rows <= decode.MAX_ROWS
    if rows < _DECODE_ROWS or few_queries:
        return _decode(problem, tiles, target, max(rows, 1))
    return _prefill(problem, tiles, target, rows)


def access_of(form: Form) -> Access:
    return Access(form.dtype, form.strides[-1] == form.dtype.size or form.shape[-1] <= 1)


def _prefill(problem: Problem, tiles: Tiles, target: Target, rows: int) -> Choice:
    tile_rows, strip_vectors = _REGISTER_TILES[target.name]
    spec = prefill.PrefillSpec(
        **_common_spec(problem, target),
        block_kv=tiles.block_kv or 128,
        strip_vectors=strip_vectors,
        tile_rows=tile_rows,
    )
    layout = prefill.Layout(spec)
    if tiles.block_q:
        unit_size, most_units = tiles.block_q, 1
    else:
        unit_size, most_units = spec.strip_rows, max(4, min(_BLOCK_BYTES // layout.strip_size, 32))
    units = -(-rows // unit_size)
    block_q = unit_size * min(most_units, units)
    work = Work(
        problem.batch * problem.kv_heads * units,
        most_units,
        _seconds(problem, spec.lanes),
        scratch_size=layout.size(min(block_q, rows)),
    )
    details = {"register tile": f"{tile_rows} x {strip_vectors} vectors of {spec.lanes}"}
    chosen = Tiles(block_q, spec.block_kv)
    skip_rows = min(unit_size, spec.strip_rows)
    return Choice("prefill", PrefillProgram(spec), work, unit_size, chosen, skip_rows, details)


def _decode(problem: Problem, tiles: Tiles, target: Target, rows: int) -> Choice:
    common = _common_spec(problem, target)
    passes = -(-rows // min(tiles.block_q or 4, 4))
    pass_rows = -(-rows // passes)
    sums = target.registers // 2
    # Powers of two, so that the sums of a register tile reduce to whole runs of scores.
    across = min(8, 1 << ((sums // pass_rows).bit_length() - 1))
    fitting = _DECODE_TILE_BYTES // (
        max(problem.head_size, problem.value_size) * problem.k.dtype.size
    )
    block_kv = min(64, max(2 * common["lanes"], 1 << max(fitting.bit_length() - 1, 0)))
    spec = decode.DecodeSpec(
        **common,
        block_kv=tiles.block_kv or block_kv,
        pass_rows=pass_rows,
        pass_keys=min(across, 4),
        pass_vectors=across,
    )
    layout = decode.Layout(spec)
    split = round_up(_SPLIT_KEYS, spec.block_kv)
    groups, splits = problem.batch * problem.kv_heads, max(1, -(-problem.keys // split))
    counters = layout.counters_size(groups) if splits > 1 else 0
    work = Work(
        groups * splits,
        min(splits, 16),
        _seconds(problem, spec.lanes),
        scratch_size=layout.scratch_size(rows),
        shared_size=counters and counters + groups * splits * layout.partials_size(rows),
        zeroed_size=counters,
    )
    details = {"key splits": f"{splits} of {split} keys"}
    chosen = Tiles(pass_rows, spec.block_kv)
    return Choice("decode", DecodeProgram(spec), work, split, chosen, rows, details)


def _common_spec(problem: Problem, target: Target) -> dict[str, Any]:
    return {
        "q": access_of(problem.q),
        "k": access_of(problem.k),
        "v": access_of(problem.v),
        "out": access_of(problem.out),
        "mask": problem.mask and access_of(problem.mask),
        "head_size": problem.head_size,
        "value_size": problem.value_size,
        "lanes": target.vector_bytes // problem.sum_dtype.size,
    }


def _seconds(problem: Problem, lanes: int) -> float:
    """An upper estimate of the time on one thread: masks and lengths are not known yet."""
    keys = min(problem.keys, sum(reach(problem)) + problem.queries)
    seen = min(keys, sum(reach(problem)) + 1)
    columns = problem.head_size + problem.value_size
    rows = problem.batch * problem.heads * problem.queries
    # Softmax costs a score about as much as 16 more columns.
    arithmetic = 2 * rows * seen * (columns + 16) / (lanes * _VECTOR_FLOPS_PER_SECOND)
    elements = (rows + problem.batch * problem.kv_heads * keys) * columns
    return arithmetic + elements * problem.k.dtype.size / _BYTES_PER_SECOND
