"""The C interface of an exported kernel, as the generator sees it. The header says it in C."""

from __future__ import annotations

from enum import IntEnum

from anyattn._jit.ir import I64, POINTER
from anyattn._jit.memory import Record

VERSION = 1
"""Changes with any change to `ARGUMENTS`, the functions or the errors' numbers."""

FUNCTIONS = ("workspace_size", "prepare", "work")
TENSORS = ("q", "k", "v", "out")
AXES = ("batch", "head", "row")

MAX_THREADS = 4096
MAX_ROWS = 1 << 40
"""Of queries or keys, over all heads of the batch. It keeps every size within 64 bits."""

ARGUMENTS = Record(
    **dict.fromkeys(("version", "batch", "heads", "kv_heads", "queries", "keys"), I64),
    **{
        name: POINTER if name == tensor else I64
        for tensor in TENSORS
        for name in (tensor, *(f"{tensor}_{axis}" for axis in AXES))
    },
    lse=POINTER,
    # A double, which is only compared and copied: arithmetic could raise the caller's flags.
    scale=I64,
    causal=I64,
    window_left=I64,
    window_right=I64,
    kv_lengths=POINTER,
    q_offsets=POINTER,
)


class Error(IntEnum):
    VERSION = -1
    NULL = -2
    SIZE = -3
    HEADS = -4
    SCALE = -5
    VISIBILITY = -6
    LENGTHS = -7
    OVERLAP = -8
    THREADS = -9
    WORKSPACE = -10
