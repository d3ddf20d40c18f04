"""The forward kernel as one launch that another host can make, with no Python or Triton.

It is planned for a stand-in problem that nothing can be specialised on, and each of its arguments
is then described by a formula in the host's own sizes, strides and addresses.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyattn._backends.protocol import Tiles
from anyattn._backends.sizes import MAX_LENGTH
from anyattn._backends.triton import MAX_ROWS
from anyattn._backends.triton.devices import Gpu
from anyattn._backends.triton.execution import TritonPlan
from anyattn._backends.triton.inspection import launches
from anyattn._backends.triton.launch import Launch, build, refusing_what_overflows
from anyattn._core.arrays import Array, Form
from anyattn._core.dtypes import BOOL
from anyattn._core.errors import UnsupportedError
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.validate import validate

AXES = ("batch", "head", "row")
SIZES = ("batch", "heads", "kv_heads", "queries", "keys")

_VECTOR_BYTES = 16
# Sizes at which a call takes no other kernel: none to join splits of the keys, to find the blocks
# that a mask hides, or to pack a boolean mask.
_BATCH, _KEYS, _MOST_QUERIES, _MOST_BOOLEAN_ROWS = 1021, 131, 4096, 64
_ARRAYS = ("q", "k", "v", "mask", "out")
_TYPES = {"i32": "int32", "i64": "int64", "fp32": "float32"}
_FORMULAS = {
    **{name: name for name in ("batch", "heads", "queries", "keys", "scale")},
    **dict.fromkeys(("q_entries", "k_entries"), "batch"),
    **dict.fromkeys(("k_tokens", "listed_keys"), "keys"),
    "q_tokens": "queries",
    "group": "heads / kv_heads",
    "lanes": "batch * heads",
    "bundle": "1",
}
_SAME_FOR_ALL_SIZES = ("left", "right", "splits", "stretches")


class Argument(NamedTuple):
    type: str
    formula: str


class Requirement(NamedTuple):
    formula: str
    message: str


@dataclass(frozen=True)
class Standalone:
    """A formula is an expression of C in 64-bit integers, or else one name."""

    entry: str
    ptx: str
    cubin: bytes
    threads: int
    shared_bytes: int
    tiles: Tiles
    programs: str
    arguments: tuple[Argument, ...]
    requirements: tuple[Requirement, ...]
    """In an order in which none can overflow or divide by zero, once those before it hold."""


def standalone(problem: Problem, tiles: Tiles, gpu: Gpu) -> Standalone:
    """For the problem's dtypes, head sizes, window and mask, and the sign of its scale.

    Its number of queries only chooses the tiles.
    """
    general = _generalised(problem)
    # Memory that no tensor owns gets no tensor descriptor. A mask is aligned only to its elements.
    arrays = {
        name: Array(form, form.dtype.size * (name == "mask"), None)
        for name, form in general.forms.items()
    }
    plan = TritonPlan(general, tiles, gpu)
    (launch,) = launches(plan, Arguments(**arrays))
    with refusing_what_overflows(gpu):
        kernel, spec = build(launch, gpu), plan.choice.spec
    blocks = f"(queries + {spec.block_q - 1}) / {spec.block_q}"
    described = list(_arguments(launch, kernel, _FORMULAS | {"blocks": blocks}))
    arguments = [argument for argument, _ in described]
    ptx = kernel.asm["ptx"]
    # Triton adds the addresses of scratch memory, which these kernels do not use.
    declared = set(re.findall(rf"\b{kernel.name}_param_\d+", ptx))
    arguments += [Argument("pointer", "0")] * (len(declared) - len(arguments))
    return Standalone(
        entry=kernel.name,
        ptx=ptx,
        cubin=kernel.asm["cubin"],
        threads=kernel.metadata.num_warps * gpu.warp_size,
        shared_bytes=kernel.metadata.shared,
        tiles=Tiles(spec.block_q, spec.block_kv),
        programs=f"batch * heads * ({blocks})",
        arguments=tuple(arguments),
        requirements=tuple(_requirements(described, spec.raw_scores)),
    )


def _generalised(problem: Problem) -> Problem:
    """With one head, so that none are folded, and strides that are multiples of no more than
    those of dense arrays are at any length, or than a wide load needs."""
    mask = problem.options.mask
    is_boolean = mask and mask.dtype == BOOL
    # A mask of one row would pass for one that all queries share.
    queries = max(min(problem.queries, _MOST_BOOLEAN_ROWS if is_boolean else _MOST_QUERIES), 2)

    def rows(form: Form, count: int, size: int, unit: int) -> Form:
        row = (size // unit | 1) * unit * form.dtype.size
        head = row * (count | 1)
        return Form(form.dtype, (_BATCH, 1, count, size), (head, head, row, form.dtype.size))

    def tensor(form: Form, count: int) -> Form:
        size = form.shape[3]
        return rows(form, count, size, math.gcd(size, _VECTOR_BYTES // form.dtype.size))

    request = Arguments(
        tensor(problem.q, queries),
        tensor(problem.k, _KEYS),
        tensor(problem.v, _KEYS),
        mask=mask and rows(mask, queries, _KEYS, 1),
        out=tensor(problem.out, queries),
        scale=problem.scale,
        causal=problem.causal,
        window=problem.window,
    )
    return validate(request)


def _leaves(
    names: tuple[str, ...], place: tuple[int, ...], value: Any, kind: Any
) -> Iterator[tuple[tuple[str, ...], tuple[int, ...], Any, str]]:
    """Triton flattens records into a kernel's parameters, and leaves out their constants."""
    if isinstance(kind, tuple):
        fields = getattr(value, "_fields", None) or map(str, range(len(kind)))
        for index, (field, *member) in enumerate(zip(fields, value, kind, strict=True)):
            yield from _leaves((*names, field), (*place, index), *member)
    elif kind != "constexpr":
        yield names, place, value, kind


def _arguments(
    launch: Launch, kernel: Any, formulas: dict[str, str]
) -> Iterator[tuple[Argument, int]]:
    """Each with the number that the kernel takes it to be a multiple of."""
    given = zip(kernel.src.signature.items(), launch.arguments, strict=True)
    for index, ((parameter, types), record) in enumerate(given):
        for names, place, value, kind in _leaves((parameter,), (index,), record, types):
            match names:
                case (*_, array, "base") | (*_, array, "strides", _) if array not in _ARRAYS:
                    formula = "0"  # It is for those other kernels.
                case (*_, array, "base"):
                    formula = array
                case (*_, array, "strides", "0" | "1" | "2" as axis):
                    formula = f"{array}_strides.{AXES[int(axis)]}"
                case (*_, field) if field in formulas:
                    formula = formulas[field]
                case (*_, field) if field in _SAME_FOR_ALL_SIZES:
                    formula = str(int(value))
                case _:
                    raise UnsupportedError(f"no formula gives the kernel's {'.'.join(names)}")
            multiple = dict(kernel.src.attrs.get(place, ())).get("tt.divisibility", 1)
            is_pointer = kind.startswith("*")
            if is_pointer:
                multiple = max(multiple, int(re.findall(r"\d+", kind)[0]) // 8)
            yield Argument("pointer" if is_pointer else _TYPES[kind], formula), multiple


def _requirements(
    arguments: list[tuple[Argument, int]], needs_positive_scale: bool
) -> Iterator[Requirement]:
    for size in SIZES:
        yield Requirement(
            f"0 <= {size} && {size} <= {MAX_LENGTH}", f"{size} must be from 0 to {MAX_LENGTH}"
        )
    yield Requirement("kv_heads > 0", "kv_heads must be at least 1")
    yield Requirement("heads % kv_heads == 0", "kv_heads must divide heads")
    yield Requirement(
        f"batch * heads <= {MAX_ROWS} / (queries + 1)",
        f"batch * heads * (queries + 1) must be at most {MAX_ROWS}",
    )
    lowest, highest = ("1e-30", "1e30") if needs_positive_scale else ("-1e38", "1e38")
    yield Requirement(
        f"{lowest} <= scale && scale <= {highest}", f"scale must be from {lowest} to {highest}"
    )
    if "mask" not in (argument.formula for argument, _ in arguments):
        yield Requirement("mask == 0", "this kernel was exported without a mask")
    for (kind, name), multiple in (it for it in arguments if it[0].formula != "0"):
        if kind == "pointer":
            unread = "" if name in ("q", "out") else " || keys == 0"
            formula = f"{name} != 0 || batch * heads * queries == 0{unread}"
            yield Requirement(formula, f"{name} must not be null")
        if multiple > 1:
            unit = "bytes" if kind == "pointer" else "elements"
            yield Requirement(
                f"{name} % {multiple} == 0", f"{name} must be a multiple of {multiple} {unit}"
            )
