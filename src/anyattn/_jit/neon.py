"""Arm's bfloat16 matrix instruction, which LLVM never picks by itself."""

from __future__ import annotations

from anyattn._jit.ir import Type, Value, intrinsic
from anyattn._jit.target import Target


def multiplies_matrices(target: Target) -> bool:
    """Whether to use `add_matrix_product`. Apple's cores run it more slowly than multiply-adds."""
    return target.has("bf16") and not target.cpu.startswith("apple")


def add_matrix_product(left: Value, right: Value, sums: Value) -> Value:
    """BFMMLA: sums += left x right^T. `sums` is 2 x 2, and the others are 2 x 4 in bfloat16."""
    factors = (each.reinterpreted(Type("bfloat", 16, 8)) for each in (left, right))
    return intrinsic("llvm.aarch64.neon.bfmmla", sums.type, sums, *factors)
