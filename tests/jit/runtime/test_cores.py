"""Physical performance cores, from each system's description of its processors."""

import os
import struct

import pytest

from anyattn._jit.runtime import cores

# Four cores with two threads each, then eight efficiency cores.
HYBRID = [f"{n & ~1}-{n | 1}" for n in range(8)] + [str(n) for n in range(8, 16)]


def describe(devices, name, texts):
    for number, text in enumerate(texts):
        path = devices / f"system/cpu/cpu{number}" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("affinity", "expected"), [(range(16), 4), ({0, 1}, 1), ({1, 2, 9}, 2), ({9, 10, 15}, 3)]
)
def test_intel_on_linux(tmp_path, affinity, expected):
    describe(tmp_path, "topology/thread_siblings_list", HYBRID)
    (tmp_path / "cpu_atom").mkdir()
    (tmp_path / "cpu_atom/cpus").write_text("8-14,15\n")
    assert cores.linux_cores(affinity, tmp_path) == expected


@pytest.mark.parametrize(("affinity", "expected"), [(range(8), 4), ({0, 1, 2}, 3)])
def test_arm_on_linux(tmp_path, affinity, expected):
    describe(tmp_path, "cpu_capacity", [400] * 4 + [870] * 3 + [1024])
    assert cores.linux_cores(affinity, tmp_path) == expected


def test_linux_without_its_files(tmp_path):
    assert cores.linux_cores({0, 3, 5}, tmp_path) == 3


def windows_core(speed, mask, group=0):
    return struct.pack("<IIBB20xHQH6x", 0, 48, mask.bit_count() > 1, speed, 1, mask, group)


@pytest.mark.parametrize(
    ("affinity", "expected"), [(None, 5), (0b11, 1), (0b10_0000_0110, 2), (0b111 << 8, 3)]
)
def test_windows(affinity, expected):
    fast = [windows_core(1, 0b11 << 2 * n) for n in range(4)] + [windows_core(1, 0b11, group=1)]
    slow = [windows_core(0, 1 << n) for n in range(8, 16)]
    assert cores.windows_cores(b"".join(fast + slow), affinity) == expected


def test_this_system_describes_its_cores(monkeypatch):
    processors = os.cpu_count()
    monkeypatch.setattr(os, "cpu_count", None)
    assert 1 <= cores.performance_cores() <= processors
