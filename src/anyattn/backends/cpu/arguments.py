"""What the attention kernels learn at run time."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from anyattn.arrays import Form
from anyattn.codegen.ir import F64, I64, POINTER, Value
from anyattn.codegen.memory import Fields, Record
from anyattn.runtime.waiting import NAP_FIELDS
from anyattn.runtime.worker import job_fields

AXES = ("batch", "head", "row", "column")

SCALES = ("q_scale", "k_scale", "v_scale")
FUNCTIONS = ("adjustment", "score_mod", "mask_mod")
OPTIONAL = (
    "kv_lengths", "q_offsets", "mask", "mask_spans", "bias", "bias_spans", *SCALES, "sinks",
    *FUNCTIONS, "dropout", "stats", "block_table", "sequences",
)  # fmt: skip
STRIDED = (
    "q", "k", "v", "out", "lse", "mask", "mask_spans", "bias", "bias_spans", *SCALES, "sinks",
    "stats",
)  # fmt: skip

# An address is null where the call has no such array.
PER_CALL = Record(**dict.fromkeys(("q", "k", "v", "out", "lse", *OPTIONAL), POINTER))

SHAPE = Record(
    kv_heads=I64,
    group=I64,
    queries=I64,
    keys=I64,
    left=I64,
    right=I64,
    scale=F64,
    page_size=I64,
    # key // page_size is (key * page_factor) >> page_shift.
    page_factor=I64,
    page_shift=I64,
    table_width=I64,
)
STRIDES = Record(**{f"{tensor}_{axis}": I64 for tensor in STRIDED for axis in AXES})

# How the work is cut. A segment is the units of `task_heads` key/value heads of one sequence.
DIVISION = Record(
    sequence_count=I64,
    task_heads=I64,
    segment_units=I64,
    unit_size=I64,
    partials_start=I64,
    partials_size=I64,
)

DROPOUT = Record(seed=I64, threshold=I64, gain=F64)

# Only a backward job has these.
GRADIENTS = tuple(f"grad_{name}" for name in ("out", "lse", "q", "k", "v", "mask", "bias", "sinks"))
BACKWARD = Record(**dict.fromkeys(GRADIENTS, POINTER), units_share_gradients=I64, **NAP_FIELDS)
GRADIENT_STRIDES = Record(**{f"{tensor}_{axis}": I64 for tensor in GRADIENTS for axis in AXES})

# A ragged job has one of these for each of its sequences, in the order of their units.
SEQUENCE = Record(
    entry=I64,
    q_start=I64,
    queries=I64,
    k_start=I64,
    length=I64,
    offset=I64,
    first_unit=I64,
    segment_units=I64,
)


_STEPS = struct.Struct(f"={len(AXES)}q")
_NO_STEPS = bytes(_STEPS.size)


def pack_strides(forms: Iterable[Form | None]) -> bytes:
    """A stride for each of `AXES`; 0 for the axes and arrays that are absent."""
    return b"".join(
        _STEPS.pack(*(*form.strides, 0, 0)[: len(AXES)]) if form else _NO_STEPS for form in forms
    )


def attention_job(address: Value) -> Fields:
    return job_fields(address, PER_CALL, SHAPE, STRIDES, DIVISION, BACKWARD, GRADIENT_STRIDES)


def row_address(job: Fields, tensor: str, entry: Value, head: Value, row: Value | int) -> Value:
    offset = entry * job[f"{tensor}_batch"] + head * job[f"{tensor}_head"]
    return job[tensor] + (offset + row * job[f"{tensor}_row"])
