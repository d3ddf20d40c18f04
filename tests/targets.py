"""Processors other than the host, and a way to plan calls for them."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from anyattn import api, dispatch
from anyattn.codegen.named_targets import named_target
from anyattn.codegen.target import describe_processor, host_target

# These can be compiled for anywhere, but not run.
FOREIGN = {
    name: named_target(spelling)
    for name, spelling in {
        "plain": "x86-64-linux",
        "avx2": "haswell-linux",
        "avx512": "skylake-avx512-linux",
        "neon": "cortex-a72-linux",
        "neon-macos": "apple-m1-macos",
        "avx2-windows": "haswell-windows",
        "avx512-windows": "skylake-avx512-windows",
    }.items()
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
