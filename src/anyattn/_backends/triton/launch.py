"""Compiles and starts kernels.

Triton's own launcher compiles again whenever a length becomes 1 or a multiple of 16. Here a kernel
depends only on its spec and on its arrays' dtypes and alignment.
"""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from anyattn._backends.triton.devices import INTERPRETER, Gpu
from anyattn._backends.triton.records import STORED, Grid, Sizes, Spec, View, Wide

_ALIGNMENT = 16
_TYPE_NAMES = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}
_NATIVE_FLOAT8 = {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
_SCALAR_TYPES = {int: "i32", Wide: "i64", float: "fp32"}

_compiled: dict[Any, Any] = {}
# Neither the compiler's caches nor the interpreter may be entered by two threads.
_lock = threading.Lock()


class Launch(NamedTuple):
    kernel: Any
    programs: tuple[int, int, int]
    arguments: tuple[Any, ...]
    warps: int
    stages: int
    fuses: bool = True
    """Whether a product and a sum may become one instruction."""


def start(launch: Launch, gpu: Gpu, device: int) -> None:
    """Queues the kernel on the current stream."""
    if gpu is INTERPRETER:
        with _lock, np.errstate(all="ignore"):
            launch.kernel[launch.programs](*map(_interpreted, launch.arguments))
        return
    key = (id(launch.kernel), device, launch[3:], _kind(launch.arguments))
    if key not in _compiled:
        with _lock:
            _compiled[key] = build(launch, gpu)
    _compiled[key][launch.programs](*launch.arguments)


def build(launch: Launch, gpu: Gpu) -> Any:
    """Compiles, with fewer stages if those planned overflow shared memory. Needs no GPU."""
    signature = _Signature(gpu)
    types = signature.describe(launch.arguments, ())
    source = ASTSource(
        launch.kernel,
        dict(zip(launch.kernel.arg_names, types, strict=True)),
        # Triton 3.6 forgets the constants within a tuple's members unless one of its own is set
        # after them. So the deepest go first, and every tuple of arrays ends with a None.
        dict(sorted(signature.constants.items(), key=lambda item: -len(item[0]))),
        signature.attributes,
    )
    target = GPUTarget(gpu.platform, gpu.architecture, gpu.warp_size)
    for stages in range(launch.stages, 0, -1):
        options = {"num_warps": launch.warps, "num_stages": stages}
        kernel = triton.compile(source, target, options | {"enable_fp_fusion": launch.fuses})
        if kernel.metadata.shared <= gpu.shared_bytes:
            return kernel
    raise triton.OutOfResources(kernel.metadata.shared, gpu.shared_bytes, "shared memory")


@lru_cache(maxsize=1024)
def _stride_kinds(strides: tuple[int, ...]) -> tuple[int, ...]:
    """For each stride, a number that divides it, or minus itself if it is fixed in the code."""
    *outer, last = strides
    common = math.gcd(_ALIGNMENT, *outer) if len(strides) == 4 and last == 1 else 1
    kinds = [common if common >= 4 else 1] * len(outer)
    if len(strides) == 4 and outer[2] == 0:
        kinds[2] = 0
    return (*kinds, -last if last in (0, 1) else 1)


def _kind(value: Any) -> Any:
    """All that `_Signature` takes from an argument, found quickly."""
    form = type(value)
    if form is View:
        return value.stored, value.base % _ALIGNMENT == 0, _stride_kinds(value.strides)
    if form is Spec:
        return value
    if form is Sizes or form is Grid or not isinstance(value, tuple):
        return form
    return tuple([None if item is None else _kind(item) for item in value])


class _Signature:
    def __init__(self, gpu: Gpu) -> None:
        self._names = _TYPE_NAMES | (_NATIVE_FLOAT8 if gpu.is_nvidia_from(89) else {})
        self.constants: dict[tuple[int, ...], Any] = {}
        self.attributes: dict[tuple[int, ...], Any] = {}

    def describe(self, value: Any, path: tuple[int, ...]) -> Any:
        if isinstance(value, View):
            return self._view(value, path)
        if isinstance(value, tuple):
            each = self._constant if isinstance(value, Spec) else self.describe
            return _like(value, (each(item, (*path, at)) for at, item in enumerate(value)))
        if isinstance(value, TensorDescriptor):
            name = self._names[str(value.base.dtype).removeprefix("torch.")]
            return f"tensordesc<{name}{list(value.block_shape)}>"
        return self._constant(None, path) if value is None else _SCALAR_TYPES[type(value)]

    def _view(self, view: View, path: tuple[int, ...]) -> Any:
        if view.base % _ALIGNMENT == 0:
            self.attributes[(*path, 0)] = [["tt.divisibility", _ALIGNMENT]]
        strides = []
        for axis, kind in enumerate(_stride_kinds(view.strides)):
            strides.append("i64" if kind > 0 else self._constant(-kind, (*path, 1, axis)))
            if kind > 1:
                self.attributes[(*path, 1, axis)] = [["tt.divisibility", kind]]
        pointer = "*" + self._names.get(STORED[view.stored], "u8")
        return View._make((pointer, tuple(strides), self._constant(view.stored, (*path, 2))))

    def _constant(self, value: Any, path: tuple[int, ...]) -> str:
        self.constants[path] = value
        return "constexpr"


def _interpreted(value: Any) -> Any:
    if isinstance(value, View):
        name = STORED[value.stored]
        dtype = getattr(torch, name) if name in _TYPE_NAMES else torch.uint8
        # The interpreter takes an address only from a tensor, and tells storages apart by where
        # they start. This one starts an element early, so as not to pass for a descriptor's.
        memory = (ctypes.c_char * (2 * dtype.itemsize)).from_address(value.base - dtype.itemsize)
        base = torch.frombuffer(memory, dtype=dtype)[1:]
        return View(base, value.strides, tl.constexpr(value.stored))
    if isinstance(value, Spec):
        return _like(value, (None if item is None else tl.constexpr(item) for item in value))
    if isinstance(value, tuple):
        return _like(value, map(_interpreted, value))
    return int(value) if isinstance(value, Wide) else value


def _like(record: Any, items: Iterable[Any]) -> Any:
    return record._make(items) if hasattr(record, "_make") else tuple(items)
