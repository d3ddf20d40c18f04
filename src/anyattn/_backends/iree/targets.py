"""Targets by name. What a GPU offers is asked of IREE, so any that it knows will do."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache
from typing import Literal, NamedTuple

from anyattn._backends.iree.compiler import CompileError, compile_source
from anyattn._core.checks import shown
from anyattn._core.errors import InputError
from anyattn._jit.named_targets import named_target

TARGET_HELP = (
    "cpu (this machine), a processor such as avx2, znver4 or aarch64, or a GPU that IREE knows, "
    "such as gfx942, gfx950, gfx1100, sm_80 or sm_89"
)
_GPU_FLAGS = {
    "amd": ("--iree-hal-target-device=hip", "--iree-rocm-target="),
    "nvidia": ("--iree-hal-target-device=cuda", "--iree-cuda-target="),
}
# NV_WMMA is left out: IREE's attention pipeline cannot lay it out.
_INTRINSIC = re.compile(r"<((?:MFMA|WMMA\w*?|NV_MMA_SYNC)_F32_(\d+)x(\d+)x(\d+)_([A-Z0-9]+))>")
# A virtual intrinsic is a real one with its depth laid out anew. IREE's targets do not list them.
_VIRTUAL_DEPTHS = {
    "MFMA_F32_16x16x16_F16": 32,
    "MFMA_F32_32x32x8_F16": 16,
    "MFMA_F32_16x16x32_F8E4M3FNUZ": 32,
    "MFMA_F32_32x32x16_F8E4M3FNUZ": 16,
}

Family = Literal["cpu", "amd", "nvidia"]


class Intrinsic(NamedTuple):
    """A matrix instruction that sums in float32."""

    name: str
    m: int
    n: int
    k: int
    operand: str
    """In upper case, as in its name."""
    real: Intrinsic | None = None
    """The instruction behind a virtual one."""


class Target(NamedTuple):
    name: str
    family: Family
    flags: tuple[str, ...]
    warp_size: int = 1
    intrinsics: tuple[Intrinsic, ...] = ()

    def intrinsics_for(self, element: str) -> list[Intrinsic]:
        return [it for it in self.intrinsics if it.operand == element.upper()]


def find_target(name: object) -> Target:
    if isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,59}", name.strip(), re.ASCII):
        name = name.strip().lower()
        if found := _processor(name) or _gpu(name, "amd") or _gpu(name, "nvidia"):
            return found
    raise InputError(f"IREE has no target {shown(name)}; give {TARGET_HELP}")


def _processor(name: str) -> Target | None:
    flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        # A tile of K is one value to IREE, and its limit on those falls with the vector width.
        "--iree-llvmcpu-fail-on-large-vector=false",
    )
    if name in ("cpu", "host"):
        return Target("cpu", "cpu", (*flags, "--iree-llvmcpu-target-cpu=host"))
    with suppress(InputError):
        processor = named_target(name)
        triple = f"--iree-llvmcpu-target-triple={processor.triple}"
        return Target(name, "cpu", (*flags, triple, f"--iree-llvmcpu-target-cpu={processor.cpu}"))
    return None


@lru_cache(maxsize=64)
def _gpu(name: str, family: Family) -> Target | None:
    device, selector = _GPU_FLAGS[family]
    flags = (device, selector + name)
    try:
        probe = compile_source("module {}", (*flags, "--compile-to=preprocessing"))
    except CompileError:
        return None
    description = probe.output.decode()
    warp = re.search(r"subgroup_size_choices = \[(\d+)", description)
    if not warp:
        return None
    real = [
        Intrinsic(full, int(m), int(n), int(k), operand)
        for full, m, n, k, operand in _INTRINSIC.findall(description)
    ]
    virtual = [
        it._replace(name=f"VMFMA_F32_{it.m}x{it.n}x{depth}_{it.operand}", k=depth, real=it)
        for it in real
        if (depth := _VIRTUAL_DEPTHS.get(it.name))
    ]
    return Target(name, family, flags, int(warp[1]), (*real, *virtual))
