"""The parts of `torch.cuda` that anyattn, Triton and the benchmark call.

All work is done at once, so streams order nothing and events read the host's clock.
"""

import ctypes
import time
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from emulated_gpu import DEVICES, driver

_MEMORY_BYTES = 4 << 30
_MULTIPROCESSOR_COUNT, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97  # Of CUdevice_attribute.

state = SimpleNamespace(device=0, waits=0, forbids_waiting=False)
"""`waits` counts the times that the host has waited for a device."""


def wait(device=None):
    state.waits += 1
    if driver.captures:
        raise RuntimeError("operation not permitted when stream is capturing")
    if state.forbids_waiting:
        raise RuntimeError("called a synchronizing CUDA operation")


def index_of(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return state.device if index is None else index


def _set_device(device):
    driver.make_current(index_of(device))
    state.device = index_of(device)


@contextmanager
def _using_device(device):
    before = state.device
    _set_device(device)
    try:
        yield
    finally:
        _set_device(before)


def _properties(device=None):
    def ask(attribute):
        value = ctypes.c_int()
        driver.library().cuDeviceGetAttribute(ctypes.byref(value), attribute, index_of(device))
        return value.value

    return SimpleNamespace(
        name=f"emulated sm_{ask(_MAJOR)}{ask(_MINOR)}",
        major=ask(_MAJOR),
        minor=ask(_MINOR),
        multi_processor_count=ask(_MULTIPROCESSOR_COUNT),
        shared_memory_per_block_optin=ask(_SHARED_BYTES),
        total_memory=_MEMORY_BYTES,
        L2_cache_size=1 << 20,
    )


def _nothing(*arguments, **options):
    pass


class Stream:
    cuda_stream = 0
    __init__ = wait_stream = wait_event = _nothing
    synchronize = staticmethod(wait)


class Event:
    __init__ = _nothing
    synchronize = staticmethod(wait)

    def record(self, stream=None):
        self._seconds = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end._seconds - self._seconds)


class Graph:
    def __init__(self):
        self.steps = []

    def replay(self):
        for step in self.steps:
            step()


@contextmanager
def _capturing(graph, *arguments, **options):
    driver.captures.append(graph.steps)
    try:
        yield
    finally:
        driver.captures.pop()


def _set_sync_debug_mode(mode):
    state.forbids_waiting = mode in ("error", 2)


_IN_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: len(DEVICES),
    "current_device": index_of,
    "set_device": _set_device,
    "device": _using_device,
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties(device).name,
    "get_device_capability": lambda it=None: (_properties(it).major, _properties(it).minor),
    "mem_get_info": lambda device=None: (_MEMORY_BYTES, _MEMORY_BYTES),
    "synchronize": wait,
    "set_sync_debug_mode": _set_sync_debug_mode,
    "Stream": Stream,
    "current_stream": Stream,
    "default_stream": Stream,
    "stream": nullcontext,
    "Event": Event,
    "CUDAGraph": Graph,
    "graph": _capturing,
    "is_current_stream_capturing": lambda: bool(driver.captures),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    **dict.fromkeys(("_lazy_init", "_sleep", "empty_cache", "manual_seed_all"), _nothing),
}
_IN_C = {
    "_cuda_getDevice": index_of,
    "_cuda_getCurrentRawStream": lambda device: 0,
    "_cuda_isCurrentStreamCapturing": _IN_CUDA["is_current_stream_capturing"],
}


@contextmanager
def installed():
    with ExitStack() as stack:
        for module, replacements in ((torch.cuda, _IN_CUDA), (torch._C, _IN_C)):
            stack.enter_context(mock.patch.multiple(module, create=True, **replacements))
        yield
