"""Runs the CPU back end's jobs as real AArch64 code, under qemu.

A job is scheduled as usual but not started. Its memory and its arrays are copied into one file,
with their addresses adjusted; the driver maps that file at a fixed address and calls the worker.
"""

import ctypes
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from optional import require_program
from processes import HANG_SECONDS
from targets import run_no_kernel

from anyattn._backends.cpu.kernels import Kernels
from anyattn._backends.cpu.worker import work
from anyattn._jit import compiler
from anyattn._jit.compiler import embed
from anyattn._jit.runtime.worker import define_worker

BASE = 0x20_0000_0000
DRIVER = Path(__file__).with_name("emulator_driver.c")

_FIRST_PLACEHOLDER = 0x7E57 << 48


@dataclass(frozen=True)
class _Linked:
    programs: tuple

    def emit(self):
        for number, program in enumerate(self.programs):
            embed(program, f"program{number}_")
        define_worker(work)


class Emulator:
    def __init__(self, folder):
        self._qemu = require_program("qemu-aarch64")
        self._linker = require_program("aarch64-linux-gnu-gcc")
        self._folder = folder
        self._executables, self._programs, self._placeholders = {}, {}, {}

    def take_over(self, patch):
        def load(kernels, program, *symbols):
            number = self._programs.setdefault(program, len(self._programs))
            names, known = [f"program{number}_{it}" for it in symbols], self._placeholders
            addresses = [known.setdefault(name, _FIRST_PLACEHOLDER + len(known)) for name in names]
            return dict(zip(symbols, addresses, strict=True))

        def run(entry, job, workers, seconds, owners, **_):
            frame, kernels, *others = owners
            own = [frame._memory, frame._workspace, np.frombuffer(kernels._memory, "uint8")]
            sleepers = frame["sleepers"]
            frame.update(sleepers=0)  # That table is in this process, and holds its functions.
            self._replay(kernels.structure.target, own, list(_arrays_in(others)))
            frame.update(sleepers=sleepers)

        run_no_kernel(patch, run)
        patch.setattr(Kernels, "_load", load)

    def _replay(self, target, own, arrays):
        """`own` is the memory that may hold addresses, the job first."""
        regions = [*own, *map(_bytes_under, arrays)]
        offsets = np.cumsum([0, *(region.size + -region.size % 4096 for region in regions)])
        path = self._folder / "memory"
        image = np.memmap(path, "uint8", "w+", shape=int(offsets[-1]))
        copies = [image[at : at + it.size] for at, it in zip(offsets, regions, strict=False)]
        for copy, region in zip(copies, regions, strict=True):
            copy[:] = region
        executable, functions = self._executable(target)
        words = image[: offsets[len(own)]].view("int64")
        original = words.copy()
        for offset, region in zip(offsets, regions, strict=False):
            inside = original - region.ctypes.data
            (pointers,) = np.nonzero((inside >= 0) & (inside < region.size))
            words[pointers] = BASE + offset + inside[pointers]
        for name, placeholder in self._placeholders.items():
            words[original == placeholder] = functions[name]
        before = [copy.copy() for copy in copies]
        _execute(self._qemu, "-cpu", "max" if target.has("bf16") else target.cpu, executable, path)
        for copy, old, region in [*zip(copies, before, regions, strict=True)][len(own) :]:
            np.copyto(region, copy, where=copy != old)

    def _executable(self, target):
        """With every program so far, and the addresses of their functions."""
        linked = _Linked(tuple(self._programs))
        if linked not in self._executables:
            path = self._folder / f"kernel{len(self._executables)}"
            code = path.with_suffix(".o")
            code.write_bytes(compiler.object_code(linked, target))
            _execute(self._linker, "-static", f"-DBASE={BASE}L", DRIVER, code, "-o", path)
            rows = map(str.split, _execute("aarch64-linux-gnu-nm", path).splitlines())
            functions = {row[2]: int(row[0], 16) for row in rows if len(row) == 3}
            self._executables[linked] = path, functions
        return self._executables[linked]


def _execute(*command):
    return subprocess.check_output(command, text=True, timeout=HANG_SECONDS)


def _arrays_in(owners):
    if isinstance(owners, np.ndarray):
        yield owners
    elif isinstance(owners, tuple | list | dict):
        for owner in owners.values() if isinstance(owners, dict) else owners:
            yield from _arrays_in(owner)


def _bytes_under(array):
    reaches = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + array.itemsize if array.size else 0
    return np.frombuffer((ctypes.c_char * size).from_address(start), "uint8")
