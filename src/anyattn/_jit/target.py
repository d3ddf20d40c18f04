"""The processors that kernels are generated for."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

_AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14


@dataclass(frozen=True)
class Target:
    name: str
    """The instruction set: "avx512", "avx2", "neon" or "plain"."""
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    has_fma: bool
    converts_float16: bool
    """Without this LLVM would call a library that a process may not have."""

    @property
    def architecture(self) -> str:
        name = self.triple.split("-")[0]
        return "aarch64" if name == "arm64" else name

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def splits_vectors(self) -> bool:
        """Whether a vector is wider than a register, as when another processor's tiles run here."""
        own = describe_processor(self.triple, self.cpu, self.features)
        return self.vector_bytes > own.vector_bytes

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def __str__(self) -> str:
        return f"{self.name} ({self.cpu})"


def describe_processor(triple: str, cpu: str, features: str) -> Target:
    """The target for a processor. `features` lists, in LLVM's form, all that kernels may use."""
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        return Target("neon", triple, cpu, features, 16, 32, has_fma=True, converts_float16=True)
    fma, float16 = "fma" in has, "f16c" in has
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= has:
        return Target("avx512", triple, cpu, features, 64, 32, fma, float16)
    if {"avx2", "fma"} <= has:
        return Target("avx2", triple, cpu, features, 32, 16, fma, float16)
    return Target("plain", triple, cpu, features, 16, 16, fma, float16)


@cache
def host_target() -> Target:
    triple = llvm.get_process_triple()
    try:
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list the features on every system.
        cpu, features = "generic", ""
    if triple.startswith("aarch64") and "linux" in triple:
        # LLVM's list leaves this one out.
        has_bf16 = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP2)) & _HWCAP2_BF16
        features = f"{features},{'+' if has_bf16 else '-'}bf16".lstrip(",")
    return describe_processor(triple, cpu, features)
