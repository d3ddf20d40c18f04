"""What the attention kernels learn at run time."""

from __future__ import annotations

from anyattn.arrays import Form
from anyattn.codegen.ir import F64, I64, POINTER, Value
from anyattn.codegen.memory import Fields, Record
from anyattn.runtime.worker import job_fields

AXES = ("batch", "head", "row", "column")

# An address is null where the call has no such array.
PER_CALL = Record(
    q=POINTER,
    k=POINTER,
    v=POINTER,
    out=POINTER,
    lse=POINTER,
    mask=POINTER,
    spans=POINTER,
    kv_lengths=POINTER,
    q_offsets=POINTER,
)

FIXED = Record(
    kv_heads=I64,
    group=I64,
    queries=I64,
    keys=I64,
    left=I64,
    right=I64,
    scale=F64,
    units_per_head=I64,
    unit_size=I64,
    **{
        f"{tensor}_{axis}": I64
        for tensor in ("q", "k", "v", "out", "lse", "mask", "spans")
        for axis in AXES
    },
)


def strides(tensor: str, form: Form | None) -> dict[str, int]:
    steps = form.strides if form else (0, 0, 0, 0)
    return {f"{tensor}_{axis}": step for axis, step in zip(AXES, steps, strict=True)}


def attention_job(address: Value) -> Fields:
    return job_fields(address, PER_CALL, FIXED)


def row_address(job: Fields, tensor: str, entry: Value, head: Value, row: Value | int) -> Value:
    offset = entry * job[f"{tensor}_batch"] + head * job[f"{tensor}_head"]
    return job[tensor] + (offset + row * job[f"{tensor}_row"])
