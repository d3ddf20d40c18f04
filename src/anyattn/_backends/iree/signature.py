"""What an exported module takes, and the loops of the attention op that follow from it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import groupby

from anyattn._backends.iree.targets import Target
from anyattn._backends.sizes import MAX_HEAD_SIZE
from anyattn._core import dtypes
from anyattn._core.dtypes import DType
from anyattn._core.errors import UnsupportedError

MAX_ELEMENTS = 2**40
MAX_SCALE = 1e38

ELEMENTS = {
    dtypes.FLOAT32: "f32",
    dtypes.FLOAT16: "f16",
    dtypes.BFLOAT16: "bf16",
    dtypes.FLOAT8_E4M3FNUZ: "f8E4M3FNUZ",
    dtypes.FLOAT8_E4M3FN: "f8E4M3FN",
    dtypes.FLOAT8_E5M2: "f8E5M2",
    dtypes.INT8: "i8",
    dtypes.INT32: "i32",
}
MASK_ELEMENTS = {"bool": "i1", "additive": "f32"}
MASK_AXES = ("qk", "bqk", "bhqk")
LAYOUTS = ("bhsd", "bmk")
"""The second joins the batch and the heads, as iree-kernel-benchmark does."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    dtype: DType
    scale: float | None
    """None makes it an argument."""
    causal: bool = False
    mask: str | None = None
    mask_axes: str = "qk"
    qkv_scales: bool = False
    dynamic: bool = False
    layout: str = "bhsd"

    def __post_init__(self) -> None:
        if self.dtype not in ELEMENTS:
            raise UnsupportedError(f"IREE's attention op sums in float32, so not {self.dtype}")
        if max(self.head_size, self.value_size) > MAX_HEAD_SIZE:
            raise UnsupportedError(f"an IREE module takes head sizes up to {MAX_HEAD_SIZE}")
        if self.layout == "bmk" and self.dynamic and "b" in self.mask_axes:
            raise UnsupportedError("a dynamic module in the bmk layout has no batch for its mask")
        lanes = self.batch * self.heads
        per_lane = max(self.queries, self.keys) * max(self.head_size, self.value_size)
        mask = (
            self.queries * self.keys * (lanes if "b" in self.mask_axes else 1) if self.mask else 0
        )
        if max(lanes * per_lane, mask) > MAX_ELEMENTS:
            raise UnsupportedError("an IREE module takes tensors of up to 2**40 elements")

    @property
    def out_element(self) -> str:
        return "f32" if self.dtype in dtypes.QUANTISED else ELEMENTS[self.dtype]

    def op_element(self, target: Target | None) -> str:
        """The type in which q, k and v enter the op, which crashes on integers."""
        stored = ELEMENTS[self.dtype]
        if self.dtype == dtypes.INT32 or (target and target.family == "cpu"):
            return "f32"
        if self.dtype == dtypes.INT8:
            return "f16"
        if not target or self.dtype.size > 1:
            return stored
        # IREE lists NVIDIA's float8 instructions, but cannot round the weights for them.
        return stored if target.family == "amd" and target.intrinsics_for(stored) else "f16"

    @property
    def may_hide_nan(self) -> bool:
        hides = self.mask or (self.causal and self.queries > 1)
        return bool(hides) and self.dtype.kind != "int"

    @property
    def lengths(self) -> dict[str, int]:
        """Of the batch, the key heads, the query heads of one of those, and the queries."""
        group = self.heads // self.kv_heads
        return {"b": self.batch, "h": self.kv_heads, "g": group, "m": self.queries}

    @property
    def masked_axes(self) -> str:
        """Those of `lengths` along which the mask varies."""
        return {"qk": "m", "bqk": "bm", "bhqk": "bhgm"}[self.mask_axes] if self.mask else ""

    @property
    def row_loops(self) -> dict[str, str]:
        """The op's loops over rows, each with the axes of `lengths` that it covers.

        IREE drops loops of length 1 and joins neighbours that every operand uses alike, and leaves
        the tuning spec's lists as they were. So this does both first.
        """
        axes = [
            axis
            for axis, length in self.lengths.items()
            if length > 1 or axis == "m" or (self.dynamic and axis in "bh")
        ]
        alike = groupby(axes, lambda axis: (axis in "bh", axis in self.masked_axes))
        runs = ["".join(run) for _, run in alike]
        return {"m" if "m" in run else run: run for run in runs}

    @property
    def loop_sizes(self) -> dict[str, int]:
        rows = math.prod(self.lengths[axis] for axis in self.row_loops["m"])
        outer = math.prod(self.lengths.values()) // rows
        return {
            "outer": outer, "m": rows, "n": self.value_size, "k1": self.head_size, "k2": self.keys,
        }  # fmt: skip
