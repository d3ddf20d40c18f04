import llvmlite.binding as llvm
import pytest

from anyattn._jit.target import describe_processor, host_target

X86 = "x86_64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        (X86, "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl", ("avx512", 64, 1, 1)),
        (X86, "+avx2,+fma,+f16c,+avx512f,-avx512bw,-avx512dq,-avx512vl", ("avx2", 32, 1, 1)),
        (X86, "+avx2,+fma,-f16c", ("avx2", 32, 1, 0)),
        (X86, "+avx2,-fma,+f16c", ("plain", 16, 0, 1)),
        (X86, "", ("plain", 16, 0, 0)),
        ("aarch64-unknown-linux-gnu", "+neon,+sve", ("neon", 16, 1, 1)),
        ("arm64-apple-darwin23.0.0", "", ("neon", 16, 1, 1)),
        ("powerpc64le-unknown-linux-gnu", "", ("plain", 16, 0, 0)),
    ],
)
def test_a_target_uses_only_the_features_listed(triple, features, expected):
    target = describe_processor(triple, "generic", features)
    assert (target.name, target.vector_bytes, target.has_fma, target.converts_float16) == expected


def test_a_host_whose_features_are_unknown_is_generic(monkeypatch):
    def fail():
        raise RuntimeError("failed to get host cpu features")

    monkeypatch.setattr(llvm, "get_host_cpu_features", fail)
    target = host_target.__wrapped__()
    assert (target.cpu, target.features) == ("generic", "")
