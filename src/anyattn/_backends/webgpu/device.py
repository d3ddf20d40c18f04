"""The process's one WebGPU device. Nothing else touches the wgpu package."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._backends.sizes import round_up
from anyattn._backends.webgpu import NEEDS_WGPU
from anyattn._backends.webgpu.source import ENABLE_SUBGROUPS, Kernel
from anyattn._backends.webgpu.targets import LARGEST_BINDING, SOFTWARE_TILES_AT_ONCE, Target
from anyattn._core.errors import UnsupportedError

WIDEST_ACCESS = 16

_FEATURES = {"float16": "shader-f16", "subgroups": "subgroup", "int64": "shader-int64"}
_NO_ADAPTER = (
    'the "webgpu" back end found no adapter. On Linux, install your GPU\'s Vulkan driver; on '
    "Debian and Ubuntu, `apt install mesa-vulkan-drivers libvulkan1` has those of Intel and AMD, "
    "and one that needs no GPU. On Windows, update the graphics driver"
)


class Binding(NamedTuple):
    """A run of bytes in a buffer."""

    buffer: Any
    offset: int
    size: int


class Device:
    def __init__(self, adapter: Any) -> None:
        offered = {name: feature in adapter.features for name, feature in _FEATURES.items()}
        self._device = adapter.request_device_sync(
            required_features=[_FEATURES[name] for name in offered if offered[name]]
        )
        self._queue = self._device.queue
        self._pipeline = lru_cache(maxsize=256)(self._compile)
        self._lock = threading.Lock()
        self.process = os.getpid()
        self.is_software = adapter.info["adapter_type"] == "CPU"
        limits = self._device.limits
        self.largest_buffer: int = limits["max-buffer-size"] // WIDEST_ACCESS * WIDEST_ACCESS
        self.target = Target(
            name=f"{adapter.info['device']} through {adapter.info['backend_type']}",
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
            workgroup_threads=min(
                limits["max-compute-invocations-per-workgroup"],
                limits["max-compute-workgroup-size-x"],
            ),
            workgroups=limits["max-compute-workgroups-per-dimension"],
            binding_bytes=min(
                limits["max-storage-buffer-binding-size"], self.largest_buffer, LARGEST_BINDING
            ),
            bindings=limits["max-storage-buffers-per-shader-stage"],
            **offered,
        )
        if self.is_software:
            self.target = self.target._replace(tiles_at_once=SOFTWARE_TILES_AT_ONCE)

    def zeros(self, size: int, usage: str = "STORAGE") -> Binding:
        size = padded(size)
        if size > self.largest_buffer:
            raise UnsupportedError(
                f"a buffer on {self.target.name} holds at most {self.largest_buffer:,} bytes, "
                f"and this array has {size:,}"
            )
        with self._lock:
            buffer = self._device.create_buffer(size=size, usage=f"{usage}|COPY_SRC|COPY_DST")
        return Binding(buffer, 0, size)

    def upload(self, values: NDArray[Any], usage: str = "STORAGE") -> Binding:
        binding = self.zeros(values.nbytes, usage)
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        whole_words = data.size // 4 * 4
        with self._lock:
            if whole_words:
                self._queue.write_buffer(binding.buffer, 0, data[:whole_words])
            if whole_words < data.size:
                last_word = data[whole_words:].tobytes().ljust(4, b"\0")
                self._queue.write_buffer(binding.buffer, whole_words, last_word)
        return binding

    def download(self, binding: Binding) -> NDArray[np.uint8]:
        """Waits for all earlier work."""
        with self._lock:
            return np.frombuffer(self._queue.read_buffer(*binding), np.uint8)

    def dispatch(
        self,
        kernel: Kernel,
        bindings: Mapping[str, Binding],
        arguments: Mapping[str, int],
        grid: tuple[int, int, int],
    ) -> None:
        if len(kernel.buffers) > self.target.bindings:
            raise UnsupportedError(
                f"this call needs {len(kernel.buffers)} buffers at once, and a kernel on "
                f"{self.target.name} can have {self.target.bindings}; each mask, bias, scale "
                "and table takes one"
            )
        words = np.array(kernel.words(arguments), np.uint32)
        bound = [self.upload(words, "UNIFORM"), *(bindings[each.name] for each in kernel.buffers)]
        entries = [{"binding": n, "resource": each._asdict()} for n, each in enumerate(bound)]
        with self._lock:
            layout, pipeline = self._pipeline(kernel)
            encoder = self._device.create_command_encoder()
            compute = encoder.begin_compute_pass()
            compute.set_pipeline(pipeline)
            compute.set_bind_group(
                0, self._device.create_bind_group(layout=layout, entries=entries)
            )
            compute.dispatch_workgroups(*grid)
            compute.end()
            self._queue.submit([encoder.finish()])

    def _compile(self, kernel: Kernel) -> tuple[Any, Any]:
        types = [each.binding_type for each in kernel.buffers]
        layout = self._device.create_bind_group_layout(
            entries=[
                {"binding": n, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for n, kind in enumerate(["uniform", *types])
            ]
        )
        # WGSL requires this directive, but wgpu refuses it.
        module = self._device.create_shader_module(code=kernel.source.replace(ENABLE_SUBGROUPS, ""))
        return layout, self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": kernel.entry_point},
        )


def padded(size: int) -> int:
    """Room for a whole access at the end. No binding may be empty."""
    return round_up(max(size, 1), WIDEST_ACCESS)


def float_bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))


_opened: list[Device] = []
_opening = threading.Lock()


def the_device() -> Device:
    if not _opened:
        with _opening:
            if not _opened:
                _opened.append(_open())
    if _opened[0].process != os.getpid():
        raise UnsupportedError(
            'the "webgpu" back end cannot run in a forked child once the parent has used it; '
            'start the process with "spawn"'
        )
    return _opened[0]


def _open() -> Device:
    try:
        import wgpu
    except ImportError as error:
        raise UnsupportedError(f'the "webgpu" back end does not support {NEEDS_WGPU}') from error
    if sys.platform == "linux":
        _leave_opengl_unloaded()
    try:
        adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(f"{_NO_ADAPTER} ({' '.join(str(error).split())})") from error
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _release_nothing(wgpu))
    return Device(adapter)


def _leave_opengl_unloaded() -> None:
    """Once wgpu has loaded Mesa's OpenGL driver, a forked child crashes as it exits."""
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    with suppress(RuntimeError):  # The program has used wgpu already, and its choice stands.
        set_instance_extras(backends=["Primary"])


def _release_nothing(wgpu: Any) -> None:
    """The buffers that a forked child inherits are still its parent's."""
    wgpu.GPUObjectBase.__del__ = lambda self: None
