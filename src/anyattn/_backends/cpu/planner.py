"""Chooses a kernel and its tiles.

Whatever changes a row's bits (the kernel, `block_kv`, the splits) follows from the dtypes, the head
sizes and its own sequence's rows: never from the batch, the number of keys or the threads.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from anyattn._backends.cpu import backward, decode, families, indexed, indices, jvp, prefill
from anyattn._backends.cpu.abi import DECODE_ROWS, Recipe
from anyattn._backends.cpu.mma import FMA, Mma
from anyattn._backends.cpu.passes import MAX_SLOTS, DecodeSpec, Heads
from anyattn._backends.cpu.spec import Access, AttentionSpec
from anyattn._backends.cpu.strips import Strip, StripSpec, Tile
from anyattn._backends.cpu.table_gradients import LearnedTable, learned_tables
from anyattn._backends.protocol import Gradients, Residuals, Tiles
from anyattn._core.arrays import Form
from anyattn._core.dtypes import DType
from anyattn._jit.ir import I64, POINTER, constant, new_module
from anyattn._jit.memory import power_of_two_within, round_up
from anyattn._jit.target import Target
from anyattn._problem.model import Problem
from anyattn._problem.options import Kind
from anyattn._problem.scores import adjustment_expression

_MOST_BYTES_PER_KEY = 4096
"""Of a decode task's heads together, so that its tiles stay in the second-level cache."""
_DECODE_TILE_BYTES = 8 << 10
"""Two tiles each of K and V, one in use and one arriving, should fit the first-level cache."""
_LONG_ROW_BYTES = 1536
"""With longer rows, the panels of 128 keys would crowd the second-level cache."""
_BLOCK_BYTES = {"avx512": 512 << 10, "neon": 256 << 10, "avx2": 256 << 10, "plain": 256 << 10}
"""A task's queries and outputs, which should stay in the second-level cache."""
_NOWHERE = (constant(POINTER, 0), constant(POINTER, 0), constant(I64, 0))
"""A job, scratch memory and a group, for laying memory out only to measure it."""


class Choice(NamedTuple):
    kernel: str
    program: (
        prefill.PrefillProgram
        | decode.DecodeProgram
        | indexed.IndexedProgram
        | backward.BackwardProgram
        | jvp.JvpProgram
    )
    recipe: Recipe
    tiles: Tiles
    skip_rows: int
    """The rows that skip a hidden tile together."""
    details: dict[str, str]


class Upstream(NamedTuple):
    """What a backward kernel depends on, beyond the forward one."""

    out: Access
    grad_out: Access
    grad_lse: DType | None
    grad_masks: tuple[tuple[str, bool], ...]
    grad_sinks: bool
    grad_tables: tuple[LearnedTable, ...] = ()

    @classmethod
    def of(cls, residuals: Residuals, gradients: Gradients) -> Upstream:
        masks = {"grad_mask": gradients.mask, "grad_bias": gradients.bias}
        return cls(
            access_of(residuals.out.form),
            access_of(residuals.grad_out.form),
            residuals.grad_lse.form.dtype if residuals.grad_lse else None,
            tuple((name, it.form.strides[3] != 0) for name, it in masks.items() if it),
            gradients.sinks is not None,
            tuple(learned_tables(gradients)),
        )


def choose(
    spec: AttentionSpec,
    queries: int,
    group: int,
    tiles: Tiles,
    target: Target,
    upstream: Upstream | None = None,
) -> Choice:
    """For a sequence of this many queries, with `group` query heads for each KV head."""
    rows = queries * group
    # Laying memory out emits code, which is thrown away.
    with new_module(target):
        if upstream:
            return _backward(spec, tiles, target, upstream)
        if spec.kv_indices:
            return _indexed(spec, tiles, target, max(group, 1))
        # Backward must find the very scores whose maxima were saved, and those are prefill's.
        decodes = rows < DECODE_ROWS and not (spec.saves_stats or spec.dropout)
        return (_decode if decodes else _prefill)(spec, tiles, target, max(rows, 1))


def access_of(form: Form) -> Access:
    return Access(form.dtype, form.strides[-1] == form.dtype.size or form.shape[-1] <= 1)


def _prefill(common: AttentionSpec, tiles: Tiles, target: Target, rows: int) -> Choice:
    tile_rows, strip_vectors = common.mma.tiles[target.name]
    fitting = 128 if common.key_words * common.scalar.size <= _LONG_ROW_BYTES else 64
    spec = StripSpec(
        **vars(replace(common, block_kv=tiles.block_kv or fitting * common.mma.reach)),
        strip_vectors=strip_vectors,
        tile_rows=tile_rows,
    )
    program, tile = prefill.PrefillProgram(spec), Tile(spec, *_NOWHERE)
    strip = Strip(tile, tile.arena.end)
    if tiles.block_q:
        unit_rows, most_units = tiles.block_q, 1
    else:
        unit_rows, most_units = spec.strip_rows, _strips_of_a_task(strip, target, most=32)
    recipe = Recipe(
        unit_rows,
        spec.fewest_strip_rows,
        most_units,
        tile.arena.size,
        strip.arena.size,
        split_keys=program.split_keys,
        # Training is never split: the backward kernel walks a row's keys.
        most_split_rows=0 if spec.saves_stats else prefill.MOST_SPLIT_ROWS,
        block_partial_size=prefill.partial_size(spec) + I64.size,
    )
    return Choice(
        "prefill",
        program,
        recipe,
        Tiles(min(unit_rows * most_units, round_up(rows, unit_rows)), spec.block_kv),
        skip_rows=min(unit_rows, spec.strip_rows),
        details={
            "register tile": f"{tile_rows} x {strip_vectors} vectors of {spec.lanes}",
            **({} if spec.mma is FMA else {"products": spec.mma.name}),
        },
    )


def _backward(common: AttentionSpec, tiles: Tiles, target: Target, upstream: Upstream) -> Choice:
    """Here the size of a block changes the bits too, so it is fixed."""
    row_bytes = max(common.head_size, common.value_size) * common.scalar.size
    block_kv = tiles.block_kv or (128 if row_bytes <= 256 else 64)
    forward = _prefill(common, Tiles(None, block_kv), target, 1)
    spec = backward.BackwardSpec(**vars(forward.program.spec) | upstream._asdict())
    tile = backward.GradientTile(spec, *_NOWHERE)
    strip = backward.GradientStrip(tile, tile.arena.end)
    block_q = tiles.block_q or spec.strip_rows * _strips_of_a_task(strip, target, most=8)
    return forward._replace(
        kernel="backward",
        program=backward.BackwardProgram(spec),
        recipe=Recipe(block_q, spec.fewest_strip_rows, 1, tile.arena.size, strip.arena.size),
        tiles=Tiles(block_q, block_kv),
    )


def with_tangents(forward: Choice, tangents: jvp.TangentAccess, target: Target) -> Choice:
    """The jvp kernel, with the tiles of a training call's prefill and so with its bits."""
    spec = jvp.JvpSpec(**vars(forward.program.spec) | tangents._asdict())
    with new_module(target):
        tile = jvp.JvpTile(spec, *_NOWHERE)
        strip = jvp.JvpStrip(tile, tile.arena.end)
    most_units = min(forward.recipe.most_units, _strips_of_a_task(strip, target, most=32))
    sizes = (most_units, tile.arena.size, strip.arena.size)
    recipe = Recipe(forward.recipe.unit_rows, spec.fewest_strip_rows, *sizes)
    return forward._replace(kernel="jvp", program=jvp.JvpProgram(spec), recipe=recipe)


def _strips_of_a_task(strip: Strip, target: Target, most: int) -> int:
    reach = strip.spec.mma.reach
    return max(4, min(_BLOCK_BYTES[target.name] * reach // strip.arena.size, most * reach))


def _decode_spec(common: AttentionSpec, tiles: Tiles, target: Target, rows: int) -> DecodeSpec:
    passes = -(-rows // min(tiles.block_q or 4, 4))
    pass_rows = -(-rows // passes)
    # Powers of two, so that the sums of a register tile reduce to whole runs of scores.
    across = min(8, power_of_two_within(target.registers // 2 // pass_rows))
    row_bytes = max(common.head_size, common.value_size) * common.k.dtype.size
    fitting = power_of_two_within(_DECODE_TILE_BYTES // row_bytes)
    block_kv = tiles.block_kv or min(64, max(2 * common.lanes, fitting))
    # Decode lays the head size along the lanes, which no matrix instruction can take.
    mma = FMA if common.mma.takes_matrices else common.mma
    return DecodeSpec(
        **vars(replace(common, block_kv=block_kv, mma=mma)),
        pass_rows=pass_rows,
        pass_keys=min(across, 4),
        pass_vectors=across,
    )


def _decode(common: AttentionSpec, tiles: Tiles, target: Target, rows: int) -> Choice:
    spec = _decode_spec(common, tiles, target, rows)
    heads, pass_rows, block_kv = Heads(spec, *_NOWHERE), spec.pass_rows, spec.block_kv
    recipe = Recipe(
        unit_rows=DECODE_ROWS,
        block_rows=pass_rows,
        most_units=16,
        scratch_size=heads.arena.size,
        block_scratch_size=pass_rows * heads.slot_size,
        most_task_heads=min(
            _MOST_BYTES_PER_KEY // (spec.head_size * spec.k.dtype.size),
            MAX_SLOTS // round_up(rows, pass_rows),
        ),
        split_keys=spec.split_keys,
        most_split_rows=DECODE_ROWS,
        task_spans_splits=True,
        block_partial_size=pass_rows * spec.state_size,
    )
    program = decode.DecodeProgram(spec)
    if spec.is_paged:
        program = families.FamilyProgram(spec)
        recipe = recipe._replace(
            scratch_size=families.TURN_SIZE + recipe.scratch_size,
            most_members=families.MOST_MEMBERS,
            family_scratch_size=families.WidenedTile(spec, _NOWHERE[0]).arena.size,
        )
    return Choice("decode", program, recipe, Tiles(pass_rows, block_kv), rows, {})


def _indexed(common: AttentionSpec, tiles: Tiles, target: Target, group: int) -> Choice:
    """A large group is cut into equal parts, each of which gathers the query's keys for itself."""
    rows = max(n for n in range(1, indexed.MOST_ROWS + 1) if group % n == 0)
    spec = indexed.IndexedSpec(**vars(_decode_spec(common, tiles, target, rows)), rows=rows)
    heads, slots = Heads(spec, *_NOWHERE), round_up(rows, spec.pass_rows)
    recipe = Recipe(
        unit_rows=rows,
        block_rows=rows,
        most_units=indices.MOST_SPLITS,
        scratch_size=heads.arena.size + slots * heads.slot_size,
        block_scratch_size=0,
        split_keys=spec.split_keys,
        most_split_rows=prefill.MOST_SPLIT_ROWS,
        task_spans_splits=True,
        block_partial_size=slots * spec.state_size,
    )
    program = indexed.IndexedProgram(spec)
    return Choice("indexed", program, recipe, Tiles(spec.pass_rows, spec.block_kv), rows, {})


def spec_of(problem: Problem, target: Target, mma: Mma) -> AttentionSpec:
    """What all the problem's kernels share. Each chooses its own `block_kv`."""
    options, channels = problem.options, problem.channel_scales
    scales = {name: form for name, form in problem.used(Kind.SCALE).items() if name not in channels}
    return AttentionSpec(
        q=access_of(problem.q),
        k=access_of(problem.k),
        v=access_of(problem.v),
        out=access_of(problem.out),
        masks=tuple((name, access_of(form)) for name, form in problem.masks.items()),
        scales=tuple((name, form.dtype) for name, form in scales.items()),
        channel_scales=tuple((name, access_of(form)) for name, form in channels.items()),
        sinks=options.sinks and options.sinks.dtype,
        adjustment=adjustment_expression(problem),
        score_mod=options.score_mod,
        mask_mod=options.mask_mod,
        dropout=bool(options.dropout_p),
        saves_stats=problem.training,
        is_paged=problem.is_paged,
        kv_indices=options.kv_indices and options.kv_indices.dtype,
        mma=mma,
        head_size=problem.head_size,
        value_size=problem.value_size,
        lanes=target.vector_bytes // problem.sum_dtype.size,
        block_kv=0,
    )
