"""Runs the CPU back end's jobs as real AArch64 code, under qemu.

A job is packed as usual but not started. Its memory and its arrays are copied into one file, with
their addresses adjusted; the driver maps that file at a fixed address and calls the kernel.
"""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
from optional import require_program
from processes import HANG_SECONDS

from anyattn.codegen import compiler
from anyattn.runtime import job as jobs
from anyattn.runtime import workspace

BASE = 0x20_0000_0000
DRIVER = Path(__file__).with_name("emulator_driver.c")

_do_nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)


class Emulator:
    def __init__(self, folder):
        self._qemu = require_program("qemu-aarch64")
        self._linker = require_program("aarch64-linux-gnu-gcc")
        self._folder = folder
        self._executables = {}

    def take_over(self, patch):
        pack, spaces = jobs.Job.run, []

        def take(size):
            spaces.append(workspace.Workspace(size))
            np.asarray(spaces[-1].bytes).fill(0)
            return spaces[-1]

        def run(job, owners, *per_call):
            pack(job, owners, *per_call)
            self._replay(job, np.asarray(spaces.pop().bytes), list(_arrays_in(owners)))

        patch.setattr(jobs, "load", lambda *_: ctypes.cast(_do_nothing, ctypes.c_void_p).value)
        patch.setattr(workspace, "take", take)
        patch.setattr(workspace, "give_back", lambda _: None)
        patch.setattr(jobs.Job, "run", run)

    def _replay(self, job, space, arrays):
        regions = [space, *map(_bytes_under, arrays)]
        offsets = np.cumsum([0, *(region.size + -region.size % 4096 for region in regions)])
        path = self._folder / "memory"
        image = np.memmap(path, "uint8", "w+", shape=int(offsets[-1]))
        copies = [image[at : at + it.size] for at, it in zip(offsets, regions, strict=False)]
        for copy, region in zip(copies, regions, strict=True):
            copy[:] = region
        words = space[: space.size // 8 * 8].view("int64")
        for offset, region in zip(offsets, regions, strict=False):
            inside = words - region.ctypes.data
            (pointers,) = np.nonzero((inside >= 0) & (inside < region.size))
            image.view("int64")[pointers] = BASE + offset + inside[pointers]
        before = [copy.copy() for copy in copies]
        _execute(self._qemu, "-cpu", job.target.cpu, self._executable(job), path)
        for copy, old, region in zip(copies, before, regions, strict=True):
            np.copyto(region, copy, where=copy != old)

    def _executable(self, job):
        if job.program not in self._executables:
            path = self._folder / f"kernel{len(self._executables)}"
            code = path.with_suffix(".o")
            code.write_bytes(compiler.object_code(job.program, job.target))
            _execute(self._linker, "-static", f"-DBASE={BASE}L", DRIVER, code, "-o", path)
            self._executables[job.program] = path
        return self._executables[job.program]


def _execute(*command):
    subprocess.run(command, check=True, timeout=HANG_SECONDS)


def _arrays_in(owners):
    if isinstance(owners, np.ndarray):
        yield owners
    elif isinstance(owners, tuple | list):
        for owner in owners:
            yield from _arrays_in(owner)
    elif type(owners).__module__.startswith("anyattn.backends"):
        yield from _arrays_in(list(vars(owners).values()))


def _bytes_under(array):
    reaches = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + array.itemsize if array.size else 0
    return np.frombuffer((ctypes.c_char * size).from_address(start), "uint8")
