"""Chooses a kernel and its tiles.

Whatever changes a row's bits (the kernel, `block_kv`, the splits) follows from the dtypes, the head
sizes and its own sequence's rows: never from the batch, the number of keys or the threads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from anyattn.arrays import Form
from anyattn.backends.cpu.arguments import SCALES
from anyattn.backends.cpu.backward import layout as backward
from anyattn.backends.cpu.backward.kernel import BackwardProgram
from anyattn.backends.cpu.decode import layout as decode
from anyattn.backends.cpu.decode.kernel import DecodeProgram
from anyattn.backends.cpu.prefill import layout as prefill
from anyattn.backends.cpu.prefill.kernel import PrefillProgram
from anyattn.backends.cpu.spec import Access
from anyattn.backends.protocol import Gradients, Results, Tiles
from anyattn.codegen.avx512 import multiplies_pairs
from anyattn.codegen.memory import round_up
from anyattn.codegen.target import Target
from anyattn.dtypes import BFLOAT16
from anyattn.problem.model import Problem
from anyattn.problem.scores import adjustment_expression

# Rows x vectors of sums. Each leaves room for one step's operands, and for a product without FMA.
# With a third vector, AVX-512's scores would overflow the first-level cache.
_REGISTER_TILES = {"avx512": (8, 2), "neon": (8, 3), "avx2": (4, 3), "plain": (4, 2)}

_DECODE_ROWS = 16
_SPLIT_KEYS = 512
_DECODE_TILE_BYTES = 8 << 10
"""Two tiles each of K and V, one in use and one arriving, should fit the first-level cache."""
_BLOCK_BYTES = {"avx512": 512 << 10, "neon": 256 << 10, "avx2": 256 << 10, "plain": 256 << 10}
"""A task's queries and outputs, which should stay in the second-level cache."""
_FEWEST_PAIRED_VALUES = 16
"""In a smaller result, rounded weights exceed the promised error by chance."""
PAIRED_SCALES = (2.0**-16, 2.0**16)
"""Pairs are multiplied before the scale, so with others they could leave float32's range."""


class Choice(NamedTuple):
    kernel: str
    program: PrefillProgram | DecodeProgram | BackwardProgram
    layout: prefill.Layout | decode.Layout
    unit_size: int
    """Rows in a unit of prefill, or keys in a unit of decode."""
    most_units: int
    tiles: Tiles
    skip_rows: int
    """The rows that skip a hidden tile together."""
    details: dict[str, str]


def most_decode_queries(problem: Problem) -> int:
    """A sequence with no more queries than this goes to the decode kernel."""
    # The backward kernel must find the very scores whose peaks were saved, and those are prefill's.
    if problem.training or problem.variant.dropout:
        return 0
    return (_DECODE_ROWS - 1) // max(problem.group, 1)


def choose(problem: Problem, queries: int, tiles: Tiles, target: Target) -> Choice:
    """For sequences of at most `queries` queries."""
    pick = _decode if queries <= most_decode_queries(problem) else _prefill
    return pick(problem, tiles, target, max(queries * problem.group, 1))


def choose_backward(
    problem: Problem, tiles: Tiles, target: Target, results: Results, gradients: Gradients
) -> Choice:
    """Here the size of a block changes the bits too, so it is fixed."""
    forward = _prefill(problem, tiles, target, 1)
    wanted = {"grad_mask": gradients.mask, "grad_bias": gradients.bias}
    row_bytes = max(problem.head_size, problem.value_size) * problem.sum_dtype.size
    changes: dict[str, Any] = {
        "out": access_of(results.out.form),
        "block_kv": tiles.block_kv or (128 if row_bytes <= 256 else 64),
    }
    spec = backward.BackwardSpec(
        **vars(forward.program.spec) | changes,
        grad_out=access_of(results.grad_out.form),
        grad_lse=results.grad_lse.form.dtype if results.grad_lse else None,
        grad_masks=tuple((name, it.form.strides[3] != 0) for name, it in wanted.items() if it),
        grad_sinks=gradients.sinks is not None,
    )
    layout = backward.Layout(spec)
    block_q = tiles.block_q or spec.strip_rows * _strips_of_a_task(layout, target, most=8)
    return forward._replace(
        kernel="backward",
        program=BackwardProgram(spec),
        layout=layout,
        unit_size=block_q,
        most_units=1,
        tiles=Tiles(block_q, spec.block_kv),
    )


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
        unit_size, most_units = spec.strip_rows, _strips_of_a_task(layout, target, most=32)
    return Choice(
        "prefill",
        PrefillProgram(spec),
        layout,
        unit_size,
        most_units,
        Tiles(min(unit_size * most_units, round_up(rows, unit_size)), spec.block_kv),
        skip_rows=min(unit_size, spec.strip_rows),
        details={
            "register tile": f"{tile_rows} x {strip_vectors} vectors of {spec.lanes}",
            **({"products": "bfloat16 pairs"} if spec.in_pairs else {}),
        },
    )


def _strips_of_a_task(layout: prefill.Layout, target: Target, most: int) -> int:
    return max(4, min(_BLOCK_BYTES[target.name] // layout.strip_size, most))


def _decode(problem: Problem, tiles: Tiles, target: Target, rows: int) -> Choice:
    common = _common_spec(problem, target)
    passes = -(-rows // min(tiles.block_q or 4, 4))
    pass_rows = -(-rows // passes)
    # Powers of two, so that the sums of a register tile reduce to whole runs of scores.
    across = min(8, _power_of_two_within(target.registers // 2 // pass_rows))
    row_bytes = max(problem.head_size, problem.value_size) * problem.k.dtype.size
    fitting = _power_of_two_within(_DECODE_TILE_BYTES // row_bytes)
    spec = decode.DecodeSpec(
        **common,
        block_kv=tiles.block_kv or min(64, max(2 * common["lanes"], fitting)),
        pass_rows=pass_rows,
        pass_keys=min(across, 4),
        pass_vectors=across,
    )
    split = round_up(_SPLIT_KEYS, spec.block_kv)
    return Choice(
        "decode",
        DecodeProgram(spec),
        decode.Layout(spec),
        split,
        16,
        Tiles(pass_rows, spec.block_kv),
        skip_rows=rows,
        details={"key splits": f"{max(1, -(-problem.keys // split))} of {split} keys"},
    )


def _power_of_two_within(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def _multiplies_pairs(problem: Problem, target: Target) -> bool:
    """Weights are then rounded as the result will be. The backward kernel has no such products."""
    forms, variant = (problem.q, problem.k, problem.v, problem.out), problem.variant
    return (
        multiplies_pairs(target)
        and all(form.dtype == BFLOAT16 for form in forms)
        and problem.value_size >= _FEWEST_PAIRED_VALUES
        and PAIRED_SCALES[0] <= abs(problem.scale) <= PAIRED_SCALES[1]
        and not (problem.training or any(getattr(variant, name) for name in SCALES))
    )


def _common_spec(problem: Problem, target: Target) -> dict[str, Any]:
    variant = problem.variant
    return {
        "q": access_of(problem.q),
        "k": access_of(problem.k),
        "v": access_of(problem.v),
        "out": access_of(problem.out),
        "masks": tuple((name, access_of(form)) for name, form in problem.masks.items()),
        "scales": tuple((name, form.dtype) for name in SCALES if (form := getattr(variant, name))),
        "sinks": variant.sinks and variant.sinks.dtype,
        "adjustment": adjustment_expression(problem),
        "score_mod": variant.score_mod,
        "mask_mod": variant.mask_mod,
        "dropout": variant.dropout,
        "saves_stats": problem.training,
        "is_ragged": problem.ragged is not None or problem.has_q_lengths,
        "is_paged": problem.is_paged,
        "in_pairs": _multiplies_pairs(problem, target),
        "head_size": problem.head_size,
        "value_size": problem.value_size,
        "lanes": target.vector_bytes // problem.sum_dtype.size,
    }
