"""Processors other than the host, and a way to plan calls for them."""

from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import pytest

from anyattn import _api
from anyattn._backends import dispatch
from anyattn._backends.cpu import entry, execution
from anyattn._backends.cpu.kernels import Kernels, UncompiledKernels
from anyattn._call import inference, training
from anyattn._jit.named_targets import named_target
from anyattn._jit.target import describe_processor, host_target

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
        patch.setattr("anyattn._backends.cpu.host_target", lambda: target)
        dispatch.forget_plans()
        try:
            yield
        finally:
            dispatch.forget_plans()


def program_of(q, k, v, **options):
    """The attention kernel that this call would run."""
    call = _api.prepare(q, k, v, **options)
    return call.plan.choice(call.problem.queries).program


def schedule_of(q, k, v, **options):
    """The frame of this call, once its work has been divided."""
    call = _api.prepare(q, k, v, **options)
    return call.plan.scheduled(call.inputs)


def run_no_kernel(monkeypatch, instead=lambda *_, **__: None):
    """Calls are read and scheduled as usual, and then given to `instead` as to `team.run`."""
    make = entry.Frame.__init__

    def only_scheduling(frame):
        make(frame)
        launch = frame.launch
        frame.launch = lambda kernels, threads, *results: launch(kernels, -abs(threads), *results)

    monkeypatch.setattr(entry.Frame, "__init__", only_scheduling)
    frames = entry.IdleFrames(entry.Frame)
    for module in (entry, inference, training):
        monkeypatch.setattr(module, "take_frame", frames.take)
        monkeypatch.setattr(module, "give_back", frames.append)
    monkeypatch.setattr(entry.team, "run", instead)
    monkeypatch.setattr(Kernels, "_load", UncompiledKernels._load)
    monkeypatch.setattr(execution, "kernels_for", Kernels)
    monkeypatch.setattr(inference, "_warm", {})
    monkeypatch.setattr(dispatch, "prepare", lru_cache(dispatch.prepare.__wrapped__))
