import re
from dataclasses import dataclass, replace

import pytest

from anyattn import InputError
from anyattn._jit import compiler
from anyattn._jit.flow import define
from anyattn._jit.ir import F16, F32, POINTER, current, fma
from anyattn._jit.memory import load, store
from anyattn._jit.named_targets import PROCESSORS, named_target
from anyattn._jit.target import host_target


@pytest.mark.parametrize(
    ("name", "kind", "triple"),
    [
        ("x86-64-linux", "plain", "x86_64-unknown-linux-gnu"),
        (" AVX2-Windows", "avx2", "x86_64-pc-windows-msvc"),
        ("avx512-macos", "avx512", "x86_64-apple-macosx11.0.0"),
        ("skylake-avx512-windows-gnu", "avx512", "x86_64-w64-windows-gnu"),
        ("apple-m1-macos", "neon", "aarch64-apple-macosx11.0.0"),
        ("arm64-apple-darwin23.0.0", "neon", "aarch64-apple-macosx11.0.0"),
        ("aarch64-linux-gnu", "neon", "aarch64-unknown-linux-gnu"),
        ("aarch64-pc-windows-msvc", "neon", "aarch64-pc-windows-msvc"),
        ("x86_64-w64-mingw32", "plain", "x86_64-w64-windows-gnu"),
    ],
)
def test_names_and_triples(name, kind, triple):
    target = named_target(name)
    assert (target.name, target.triple) == (kind, triple)
    assert compiler.object_code(Probe(), target)


def test_the_host_and_its_system_are_the_defaults():
    host = host_target()
    assert named_target(None) == named_target("host") == host
    assert named_target("aarch64").triple.partition("-")[2] == host.triple.partition("-")[2]
    assert named_target("host-windows").features == host.features


@pytest.mark.parametrize(
    "name", ["", "help", "i686", "sm_80", "riscv64-linux", "avx2-plan9", "-linux", "a\0", 3]
)
def test_an_unknown_name_is_an_error(name):
    with pytest.raises(InputError, match="target"):
        named_target(name)


def test_a_near_miss_gets_a_hint():
    with pytest.raises(InputError, match="did you mean skylake-avx512"):
        named_target("skylake_avx512")


@dataclass(frozen=True)
class Probe:
    """Uses all that the target claims."""

    def emit(self):
        target = current().target
        lanes = target.vector_bytes // 4

        def body(address):
            stored = F16 if target.converts_float16 else F32
            values = load(stored.vector(lanes), address).to(F32)
            store(address, fma(values, values, values))

        define("probe", [POINTER], body, exported=True)


def test_llvm_knows_each_processor_and_agrees_on_its_features(capfd):
    for name in PROCESSORS:
        target = named_target(f"{name}-linux")
        assembly = compiler.assembly(Probe(), replace(target, features=""))
        assert not re.search(r"\b(callq?|bl)\s", assembly), name
        assert {"avx512": "%zmm", "avx2": "%ymm", "plain": "%xmm", "neon": "fmla"}[
            target.name
        ] in assembly, name
    assert capfd.readouterr().err == ""
