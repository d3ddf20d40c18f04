"""Targets as users name them.

Only text from these tables reaches LLVM, which ends the process on a name that it cannot use.
"""

from __future__ import annotations

import difflib
import re

from anyattn._core.errors import InputError
from anyattn._jit.target import Target, describe_processor, host_target

TARGET_HELP = (
    "host, x86-64, avx2, avx512, aarch64 or an LLVM processor such as znver4, with -linux, -macos "
    "or -windows for another system; or a triple such as arm64-apple-darwin"
)

_AVX2 = "+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
_AVX512_BF16 = f"{_AVX512},+avx512bf16"

_FAMILIES = {
    ("x86_64", ""): "x86-64 x86-64-v2 nehalem westmere sandybridge silvermont goldmont tremont",
    ("x86_64", "+f16c"): "ivybridge btver2",
    ("x86_64", _AVX2): "x86-64-v3 haswell broadwell skylake alderlake raptorlake meteorlake "
    "arrowlake lunarlake pantherlake sierraforest clearwaterforest znver1 znver2 znver3",
    ("x86_64", _AVX512): "x86-64-v4 skylake-avx512 cascadelake cannonlake icelake-client "
    "icelake-server tigerlake rocketlake",
    ("x86_64", _AVX512_BF16): "cooperlake znver4 znver5",
    ("x86_64", f"{_AVX512_BF16},+amx-tile,+amx-bf16"): "sapphirerapids emeraldrapids graniterapids",
    ("aarch64", "+neon"): "generic cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a73 "
    "cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a78ae cortex-x1 neoverse-n1 ampere1 a64fx "
    "thunderx2t99 tsv110 apple-a14 apple-m1",
    ("aarch64", "+neon,+bf16"): "cortex-a510 cortex-a710 cortex-a715 cortex-x2 cortex-x3 "
    "neoverse-n2 neoverse-v1 neoverse-v2 grace oryon-1 apple-a15 apple-a16 apple-m2 apple-m3 "
    "apple-m4",
}
PROCESSORS = {name: family for family, names in _FAMILIES.items() for name in names.split()}
"""The architecture of each, and those of its features that decide how kernels are written."""

_ALIASES = {
    **dict.fromkeys(("x86_64", "amd64", "baseline", "plain"), "x86-64"),
    "avx2": "x86-64-v3",
    "avx512": "x86-64-v4",
    **dict.fromkeys(("aarch64", "arm64", "neon"), "generic"),
}

# What follows the processor or the architecture, and the rest of the triple that LLVM gets.
_SYSTEMS = {
    r"(unknown-|pc-)?linux(-gnu|-musl)?": "unknown-linux-gnu",
    r"(apple-)?(macosx?|darwin)[0-9.]*": "apple-macosx11.0.0",
    r"(pc-|unknown-)?windows(-msvc)?": "pc-windows-msvc",
    r"(pc-|w64-)?(windows-gnu|mingw32)": "w64-windows-gnu",
}


def named_target(name: str | None) -> Target:
    """A name without a system means this machine's system. None is the host."""
    if name is not None and not isinstance(name, str):
        raise InputError(f"the target must be a name, got {type(name).__name__}")
    host = host_target()
    processor, system = _split("host" if name is None else name.strip().lower())
    if processor == "host":
        if system is None:
            return host
        return describe_processor(f"{host.architecture}-{system}", host.cpu, host.features)
    processor = _ALIASES.get(processor, processor)
    if processor not in PROCESSORS:
        near = difflib.get_close_matches(processor[:40], [*PROCESSORS, *_ALIASES], 1)
        hint = f" (did you mean {near[0]}?)" if near else ""
        raise InputError(f"unknown CPU target {(name or '')[:60]!r}{hint}; give {TARGET_HELP}")
    architecture, features = PROCESSORS[processor]
    system = system or host.triple.partition("-")[2]
    return describe_processor(f"{architecture}-{system}", processor, features)


def _split(name: str) -> tuple[str, str | None]:
    for pattern, system in _SYSTEMS.items():
        if match := re.search(f"-(?:{pattern})$", name):
            return name[: match.start()], system
    return name, None
