"""Copies between strided arrays of one shape and dtype, of which at least one is on the device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache

from anyattn._backends.sizes import ceil_div
from anyattn._backends.webgpu import accessors
from anyattn._backends.webgpu.accessors import Storage
from anyattn._backends.webgpu.device import the_device
from anyattn._backends.webgpu.operands import Operand, Window
from anyattn._backends.webgpu.source import Kernel, Source
from anyattn._backends.webgpu.targets import Target
from anyattn._core.arrays import Array
from anyattn._problem.shapes import as_bhsd

_THREADS = 64


def copy(source: Array, destination: Array) -> None:
    """The two must not share a buffer."""
    if 0 in source.form.shape:
        return
    device, storage = the_device(), Storage(source.form.dtype)
    reading, writing = operands = [
        Operand(name, array._replace(form=as_bhsd(array.form, "bhsd")), storage)
        for name, array in (("source", source), ("copy", destination))
    ]
    for window in _windows(reading.whole, operands, device.target):
        read, written = reading.bind(device, window), writing.bind(device, window, is_result=True)
        arguments = read.arguments | written.arguments
        for axis, part in enumerate(window):
            arguments |= {f"start{axis}": part.start, f"length{axis}": len(part)}
        bindings = {"source_words": read.binding, "copy_words": written.binding}
        grid = (ceil_div(math.prod(map(len, window)), _THREADS), 1, 1)
        device.dispatch(_kernel(storage), bindings, arguments, grid)
        writing.bring_back(device)


def _windows(window: Window, operands: list[Operand], target: Target) -> Iterator[Window]:
    largest = max(operands, key=lambda operand: operand.size(window))
    threads = math.prod(map(len, window))
    if largest.size(window) <= target.binding_bytes and threads <= _THREADS * target.workgroups:
        yield window
        return
    strides = largest.array.form.strides
    axis = max(range(4), key=lambda at: (len(window[at]) - 1) * (abs(strides[at]) + 1))
    middle = len(window[axis]) // 2
    for half in (window[axis][:middle], window[axis][middle:]):
        yield from _windows((*window[:axis], half, *window[axis + 1 :]), operands, target)


@cache
def _kernel(storage: Storage) -> Kernel:
    source = Source(THREADS=_THREADS)
    for name, add_access in (("source", accessors.add_fetch), ("copy", accessors.add_put)):
        accessors.add_rows(source, name)
        add_access(source, name, storage)
    return source.kernel("copy", "copy")
