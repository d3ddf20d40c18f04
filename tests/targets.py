"""Processors other than the host, and a way to plan calls for them."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from anyattn import api, dispatch
from anyattn.codegen.target import describe_processor, host_target

_AVX2 = "+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
_LINUX, _WINDOWS = "x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc"

# These can be compiled for anywhere, but not run.
FOREIGN = {
    "plain": describe_processor(_LINUX, "x86-64", ""),
    "avx2": describe_processor(_LINUX, "haswell", _AVX2),
    "avx512": describe_processor(_LINUX, "skylake-avx512", _AVX512),
    "neon": describe_processor("aarch64-unknown-linux-gnu", "cortex-a72", "+neon"),
    "neon-macos": describe_processor("arm64-apple-darwin23.0.0", "apple-m1", "+neon"),
    "avx2-windows": describe_processor(_WINDOWS, "haswell", _AVX2),
    "avx512-windows": describe_processor(_WINDOWS, "skylake-avx512", _AVX512),
}


def runnable(name):
    """A target that runs here: "host", "plain", or another's tiles in the host's instructions.

    LLVM splits vectors that are too wide for the host.
    """
    host = host_target()
    if name == "host":
        return host
    if name == "plain" and host.architecture == "x86_64":
        return describe_processor(host.triple, "x86-64", "")
    if name == "plain":
        return replace(FOREIGN[name], triple=host.triple, cpu=host.cpu, features=host.features)
    other = FOREIGN[name]
    return replace(host, name=name, vector_bytes=other.vector_bytes, registers=other.registers)


@contextmanager
def use_target(target):
    """Within this block, the CPU back end plans and compiles for `target`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("anyattn.backends.cpu.host_target", lambda: target)
        dispatch.prepare.cache_clear()
        try:
            yield
        finally:
            dispatch.prepare.cache_clear()


def program_of(q, k, v, **options):
    """The attention kernel that this call would run."""
    return api.prepare(q, k, v, **options).plan.choice.program
