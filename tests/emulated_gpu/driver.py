"""Builds the stand-in driver, and serves it: device memory, modules and launches."""

import atexit
import ctypes
import os
import re
import shutil
import struct
import subprocess
import tempfile
import traceback
import weakref
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from emulated_gpu import ptx

BUILT_IN = "TRITON_LIBCUDA_PATH"
_ALIGNMENT = 256


class Launched(NamedTuple):
    kernel: str
    target: str
    grid: tuple
    threads: int
    shared_bytes: int


launches = []
"""Every launch so far, for tests to look at."""
owners = weakref.WeakValueDictionary()
"""By id, the live objects whose memory is on a device. Each has `data_ptr()` and `nbytes()`."""
captures = []
"""While a graph is being captured, this holds the list of its steps."""

_allocated, _modules = {}, [None]


def headers():
    """The folder of cuda.h, which Triton ships."""
    return Path(find_spec("triton").origin).with_name("backends") / "nvidia" / "include"


@cache
def folder():
    """Where libcuda.so.1 is."""
    if (given := os.environ.get(BUILT_IN)) and Path(given, "stand-in").exists():
        return given
    path = Path(tempfile.mkdtemp(prefix="anyattn-libcuda-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    source = Path(__file__).with_name("libcuda.c")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1", f"-I{headers()}"]
    subprocess.check_call(["cc", *flags, source, "-o", path / "libcuda.so.1"])
    (path / "libcuda.so").symlink_to("libcuda.so.1")
    (path / "stand-in").touch()
    return str(path)


@cache
def library():
    """Once it is loaded, any `dlopen("libcuda.so.1")` finds it."""
    return ctypes.CDLL(os.path.join(folder(), "libcuda.so.1"))


@contextmanager
def _served_by(functions):
    hooks = (ctypes.c_void_p * len(functions)).in_dll(library(), "hooks")
    before = hooks[:]
    hooks[:] = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    try:
        yield
    finally:
        hooks[:] = before


@contextmanager
def installed():
    with _served_by(_HOOKS), mock.patch.dict(os.environ, {BUILT_IN: folder()}):
        yield


def idle():
    """Any address is on the device, and a launch returns at once."""
    agree = library().agree
    return _served_by([agree if it in (_is_on_device, _launch) else it for it in _HOOKS])


def make_current(device):
    context = ctypes.c_void_p()
    if library().cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        raise RuntimeError(f"there is no device {device}")
    library().cuCtxSetCurrent(context)


def allocations():
    spans = [(it.data_ptr(), it.data_ptr() + it.nbytes()) for it in list(owners.values())]
    return spans + [(start, start + memory.nbytes) for start, memory in _allocated.items()]


@ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_size_t)
def _allocate(size):
    spacious = np.full(size + 2 * _ALIGNMENT, 0xFF, np.uint8)
    memory = spacious[-spacious.ctypes.data % _ALIGNMENT :][:size]
    _allocated[memory.ctypes.data] = memory
    return memory.ctypes.data


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64)
def _release(address):
    return _allocated.pop(address, None) is not None


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64)
def _is_on_device(address):
    return any(start <= address < stop for start, stop in allocations())


def _ptx_in(image):
    """With line information, ptxas copies its input into a section of the cubin."""

    def read(layout, offset):
        return struct.unpack(layout, ctypes.string_at(image + offset, struct.calcsize(layout)))

    table, entry_size, count, names = read("<Q10xHHH", 0x28)
    sections = [read("<I20xQQ", table + index * entry_size) for index in range(count)]
    for name, offset, size in sections:
        if ctypes.string_at(image + sections[names][1] + name).startswith(b".nv_debug_ptx_txt"):
            return ctypes.string_at(image + offset, size).replace(b"\0", b"\n").decode()
    raise ValueError("the cubin was assembled without -lineinfo, so it holds no PTX")


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
def _load(image, capability):
    """Returns the module's number, or 0 if this GPU cannot run it."""
    try:
        is_cubin = ctypes.string_at(image, 4) == b"\x7fELF"
        text = _ptx_in(image) if is_cubin else ctypes.string_at(image).decode()
        target, built_for, is_exact = re.search(r"\.target (sm_(\d+)(a?))", text).groups()
        if int(built_for) > capability or ((is_cubin or is_exact) and int(built_for) < capability):
            return 0
        _modules.append((ptx.parse(text), target))
    except Exception:
        traceback.print_exc()
        return 0
    return len(_modules) - 1


_ARGUMENTS = ctypes.POINTER(ctypes.c_void_p)


@ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_uint), ctypes.c_int, ctypes.c_char_p, _ARGUMENTS
)
def _launch(config, number, name, pointers):
    """An exception cannot cross C, so its text becomes the driver's error string."""
    try:
        (module, target), name = _modules[number], name.decode()
        grid, threads, shared_bytes = tuple(config[:3]), config[3], config[6]
        parameters = enumerate(module.functions[name].parameters)
        arguments = [ctypes.string_at(pointers[index], it.size) for index, it in parameters]
        launches.append(Launched(name, target, grid, threads, shared_bytes))
        run = partial(ptx.launch, module, name, grid, threads, shared_bytes, arguments)
        if captures:
            captures[-1].append(lambda: run(allocations()))
        else:
            run(allocations())
    except BaseException as error:
        traceback.print_exc()
        _launch.error = f"{name}: {error}".encode()
        ctypes.c_char_p.in_dll(library(), "last_error").value = _launch.error
        return False
    return True


_HOOKS = (_allocate, _release, _is_on_device, _load, _launch)
