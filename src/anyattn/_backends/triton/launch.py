"""Compiles and starts kernels.

Triton's own launcher compiles again whenever a length becomes 1 or a multiple of 16. Here a kernel
depends only on its spec and on its arrays' dtypes and alignment.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from anyattn._backends.triton.devices import Gpu
from anyattn._backends.triton.records import STORED, Grid, Sizes, Spec, Vectors, View, Wide
from anyattn._core.errors import UnsupportedError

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
# The compiler's caches may not be entered by two threads.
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
    compiled(launch, gpu, device)[launch.programs](*launch.arguments)


def compiled(launch: Launch, gpu: Gpu, device: int) -> Any:
    key = (id(launch.kernel), device, launch[3:], _kind(launch.arguments))
    if key not in _compiled:
        with _lock:
            if key not in _compiled:  # Triton would unload a replaced kernel, which replays use.
                _compiled[key] = _loaded(launch, gpu)
    return _compiled[key]


def _loaded(launch: Launch, gpu: Gpu) -> Any:
    with refusing_what_overflows(gpu):
        kernel = build(launch, gpu)
        _ = kernel.run  # Loads it on the current device, which two threads may not do at once.
    return kernel


@contextmanager
def refusing_what_overflows(gpu: Gpu) -> Iterator[None]:
    try:
        yield
    except triton.OutOfResources as error:
        raise UnsupportedError(
            f'the "triton" back end has no kernel for this call that fits {gpu}; '
            "pass smaller tiles, or use smaller heads"
        ) from error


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
def _stride_kinds(strides: tuple[int, ...], is_vectors: bool) -> tuple[int, ...]:
    """For each stride, a number that divides it, or minus itself if it is fixed in the code."""
    *outer, last = strides
    common = math.gcd(_ALIGNMENT, *outer) if is_vectors and last == 1 else 1
    kinds = [common if common >= 4 else 1] * len(outer)
    # Lengths that happen to be equal have a stride of zero, which must not take another kernel.
    return (*kinds, -last if last in (0, 1) and len(strides) == 4 else 1)


def _kind(value: Any) -> Any:
    """All that `_Signature` takes from an argument, found quickly."""
    form = type(value)
    if form is View:
        return value.stored, _stride_kinds(value.strides, False)
    if form is Vectors:
        return value.stored, value.base % _ALIGNMENT == 0, _stride_kinds(value.strides, True)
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
        is_vectors = type(view) is Vectors
        if is_vectors and view.base % _ALIGNMENT == 0:
            self.attributes[(*path, 0)] = [["tt.divisibility", _ALIGNMENT]]
        strides = []
        for axis, kind in enumerate(_stride_kinds(view.strides, is_vectors)):
            strides.append("i64" if kind > 0 else self._constant(-kind, (*path, 1, axis)))
            if kind > 1:
                self.attributes[(*path, 1, axis)] = [["tt.divisibility", kind]]
        pointer = "*" + self._names.get(STORED[view.stored], "u8")
        return View._make((pointer, tuple(strides), self._constant(view.stored, (*path, 2))))

    def _constant(self, value: Any, path: tuple[int, ...]) -> str:
        self.constants[path] = value
        return "constexpr"


def _like(record: Any, items: Iterable[Any]) -> Any:
    return record._make(items) if hasattr(record, "_make") else tuple(items)
