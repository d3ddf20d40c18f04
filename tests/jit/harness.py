"""Runs small pieces of the kernel language on NumPy arrays."""

import ctypes
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from anyattn._jit.flow import define, loop
from anyattn._jit.ir import POINTER, Type
from anyattn._jit.loader import load
from anyattn._jit.memory import Buffer
from anyattn._jit.processor import own_float_mode
from anyattn._jit.target import host_target


@dataclass(frozen=True)
class Snippet:
    """A program that exports `snippet(source, result)`. No two share a place in the cache."""

    body: Callable = field(repr=False)
    identity: uuid.UUID = field(default_factory=uuid.uuid4)

    def emit(self):
        define("snippet", [POINTER, POINTER], self.body, exported=True)


def type_of(dtype):
    dtype = np.dtype(dtype)
    return Type("float" if dtype.kind == "f" else "int", 8 * dtype.itemsize)


def run(body, source, result, target=None):
    """Calls `body` with a buffer over each array, in a kernel's floating-point mode."""

    def on_buffers(*addresses):
        with own_float_mode():
            body(*map(Buffer, addresses, (type_of(source.dtype), type_of(result.dtype))))

    address = load(Snippet(on_buffers), target or host_target(), "snippet")["snippet"]
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address)
    call(source.ctypes.data, result.ctypes.data)
    return result


def apply(function, values, dtype=None, *, lanes=8, target=None):
    """`function` of every element, a vector at a time."""
    padded = np.resize(values, len(values) + -len(values) % lanes)

    def body(source, result):
        with loop(0, len(padded), lanes) as index:
            result.put(index, function(source.get(index, lanes)))

    return run(body, padded, np.empty_like(padded, dtype), target)[: len(values)]
