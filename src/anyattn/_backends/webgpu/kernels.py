"""What changes a kernel's code, and that code. Lengths, strides and values change nothing."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from anyattn._backends.sizes import ceil_div
from anyattn._backends.webgpu import accessors
from anyattn._backends.webgpu.accessors import Storage
from anyattn._backends.webgpu.expressions import ADJUSTMENT, ROLES, add_expression, table_name
from anyattn._backends.webgpu.operands import MASKS
from anyattn._backends.webgpu.planner import Tiling
from anyattn._backends.webgpu.source import Buffer, Kernel, Source
from anyattn._core.arrays import Form
from anyattn._core.dtypes import BOOL, FLOAT32
from anyattn._expr.evaluate import LARGEST_CAST
from anyattn._expr.nodes import Expression
from anyattn._problem.model import Problem
from anyattn._problem.scores import adjustment_expression

FINISH_THREADS = 64
FINISHING = ("out", "lse", "sinks")
"""The arrays of the kernel that finishes the rows. The attention kernel has all the others."""
FAULTS = Buffer("faults", "atomic<u32>", is_written=True)


class Spec(NamedTuple):
    tiling: Tiling
    storage: tuple[tuple[str, Storage], ...]
    expressions: tuple[tuple[str, Expression], ...]
    wide: bool
    """Whether the expressions' integers have 64 bits."""
    paged: bool
    drops: bool
    subgroups: bool


def forms_of(problem: Problem) -> dict[str, Form]:
    """The problem's arrays, each with four axes."""
    forms = {**problem.forms, "out": problem.out}
    forms.pop("alibi_slopes", None)  # The adjustment captures them.
    if sinks := forms.get("sinks"):
        forms["sinks"] = sinks._replace(shape=(*sinks.shape, 1, 1), strides=(*sinks.strides, 0, 0))
    if problem.lse_shape:
        forms["lse"] = Form.contiguous(FLOAT32, (*problem.q.shape[:3], 1), problem.q.device)
    return forms


def expressions_of(problem: Problem) -> dict[str, Expression]:
    found = adjustment_expression(problem), problem.options.mask_mod, problem.options.score_mod
    return {role: each for role, each in zip(ROLES, found, strict=True) if each}


@lru_cache(maxsize=256)
def attention_kernel(spec: Spec) -> Kernel:
    return _attention_source(spec).kernel("attend", *_files_of(spec))


def both_kernels(spec: Spec, out: Storage) -> Kernel:
    """One module for an export, with the entry points `attend` and `finish`."""
    source = _attention_source(spec)
    _add_finishing(source, spec.tiling.value_size, out, None, None)
    return source.kernel("attend", *_files_of(spec), "finish")


def _files_of(spec: Spec) -> list[str]:
    operators = ["operators"] if spec.expressions else []
    return ["elements", *operators, "blocks", "scores", spec.tiling.kernel]


def _attention_source(spec: Spec) -> Source:
    tiling, storage, expressions = spec.tiling, dict(spec.storage), dict(spec.expressions)
    masks = [storage[name].dtype for name in MASKS if name in storage]
    source = Source(
        **_tile_constants(tiling, storage["v"]),
        **{f"HAS_{name.upper()}": True for name in (*storage, *expressions)},
        MASK_IS_BOOLEAN=BOOL in masks,
        ADDS=any(dtype != BOOL for dtype in masks),
        HAS_HOLES=bool(masks) or "mask_mod" in expressions,
        CHECKS_INDICES=any(it.tables for role, it in expressions.items() if role != ADJUSTMENT),
        WIDE=spec.wide,
        PAGED=spec.paged,
        DROPS=spec.drops,
        SUBGROUPS=spec.subgroups,
    )
    source.aliases["QueryElement"] = "f16" if tiling.q_in_float16 else "f32"
    source.aliases["KeyElement"] = "f16" if tiling.kv_in_float16 else "f32"
    source.buffers += [Buffer("blocks", "Block"), Buffer("parts", "vec4f", is_written=True)]
    source.buffers += [Buffer("pages", "i32")] * spec.paged
    source.buffers += [Buffer("dropout_keys", "vec2u")] * spec.drops
    lengths = {"q": tiling.head_size, "k": tiling.head_size, "v": tiling.value_size}
    for name in (*lengths, *MASKS):
        if name in storage:
            accessors.add_rows(source, name)
            accessors.add_reader(source, name, storage[name], lengths.get(name))
    for name in ("q_scale", "k_scale", "v_scale"):
        if name in storage:
            accessors.add_rows(source, name)
            accessors.add_gather(source, name, storage[name])
    if not expressions:
        return source
    source.aliases["Int"] = "i64" if spec.wide else "i32"
    source.constants["LARGEST_CAST"] = LARGEST_CAST
    if source.constants["CHECKS_INDICES"]:
        source.buffers.append(FAULTS)
    for role, expression in expressions.items():
        for slot, table in enumerate(expression.tables):
            name = table_name(role, slot)
            accessors.add_gather(source, name, storage[name], table.dtype.kind == "int")
        add_expression(source, role, expression)
    return source


def _tile_constants(tiling: Tiling, values: Storage) -> dict[str, int]:
    constants = {
        "BLOCK_Q": tiling.block_q,
        "BLOCK_KV": tiling.block_kv,
        "THREADS": tiling.threads,
        "LANES": tiling.lanes,
        "LANE_BITS": tiling.lanes.bit_length() - 1,
        "HEAD_QUADS": tiling.head_quads,
        "VALUE_QUADS": tiling.value_quads,
    }
    if tiling.kernel == "decode":
        return constants | {"OWN_PIECES": ceil_div(tiling.value_quads, tiling.lanes * values.quads)}
    return constants | {
        "OWN_QUADS": ceil_div(tiling.value_quads, tiling.lanes),
        "CHUNK_QUADS": tiling.chunk_quads,
        "SLAB_KEYS": tiling.slab_keys,
        "KV_TILE_QUADS": tiling.kv_tile_quads,
    }


@lru_cache(maxsize=256)
def finishing_kernel(
    value_size: int, out: Storage, lse: Storage | None, sinks: Storage | None
) -> Kernel:
    source = Source(VALUE_QUADS=ceil_div(value_size, 4))
    source.buffers += [Buffer("blocks", "Block"), Buffer("parts", "vec4f")]
    _add_finishing(source, value_size, out, lse, sinks)
    return source.kernel("finish", "elements", "blocks", "finish")


def _add_finishing(
    source: Source, value_size: int, out: Storage, lse: Storage | None, sinks: Storage | None
) -> None:
    source.constants.update(FINISH_THREADS=FINISH_THREADS, HAS_LSE=bool(lse), HAS_SINKS=bool(sinks))
    for name, storage, length in (("out", out, value_size), ("lse", lse, 1)):
        if storage:
            accessors.add_rows(source, name)
            accessors.add_writer(source, name, storage, length)
    if sinks:
        accessors.add_rows(source, "sinks")
        accessors.add_gather(source, "sinks", sinks)
