"""Python's side of the native entry: frames that hold a call, and the running of one."""

from __future__ import annotations

import ctypes
import os
import sys
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from anyattn._backends.cpu import captures
from anyattn._backends.cpu.abi import ALIGNMENT, DROPOUT, DTYPE_CODES, Status
from anyattn._backends.cpu.binding import Binding
from anyattn._backends.cpu.captures import Block
from anyattn._backends.cpu.kernels import Kernels
from anyattn._backends.cpu.readers import FRAME, KNOWN, OF_PYTORCH, TEXTS
from anyattn._backends.protocol import Tiles
from anyattn._core.arrays import Array, address_of, aligned_bytes
from anyattn._core.dtypes import DType
from anyattn._jit import cpython
from anyattn._jit.loader import keep_forever, load
from anyattn._jit.runtime import ready, team
from anyattn._jit.runtime.waiting import sleepers_table
from anyattn._jit.runtime.worker import ENTRY
from anyattn._jit.target import host_target
from anyattn._problem.dropout import dropout_of
from anyattn._problem.options import FUNCTIONS, PLACES, Arguments

_SMALLEST_WORKSPACE = 1 << 18
_LARGEST_WORKSPACE_KEPT = 1 << 26
_MOST_IDLE_FRAMES = 8
_Frame = TypeVar("_Frame")

_OFFSETS = dict(FRAME.offsets)
_WORDS = {name: offset // 8 for name, offset in _OFFSETS.items()}
_SECONDS, _Q_SHAPE, _IN_AUTOGRAD = _WORDS["seconds"], _WORDS["q_shape0"], _WORDS["in_autograd"]
_FUNCTION_PLACES = [PLACES[name] for name in FUNCTIONS]
_SEED_PLACE = PLACES["seed"]


class Frame:
    """The memory of one call at a time. It is kept, so that a warm call allocates nothing."""

    read: Callable[[tuple[Any, ...]], bytes | int]
    launch: Callable[[int, int, Any, Any], int]

    def __init__(self) -> None:
        functions = load(Binding(), host_target(), "read", "place", "launch", ENTRY)
        self._memory = aligned_bytes(FRAME.size, ALIGNMENT)
        self._memory.fill(0)
        self._address, self._worker = address_of(self._memory), functions[ENTRY]
        self._words, self._reals = (self._memory.data.cast(code) for code in "qd")
        self.read, self._place, self.launch = (
            cpython.builtin(name, functions[name], self._address)
            for name in ("read", "place", "launch")
        )
        self.update(known=ctypes.addressof(known_objects()), sleepers=sleepers_table())
        self._grow(_SMALLEST_WORKSPACE)

    def __getitem__(self, field: str) -> int:
        return int(self._words[_WORDS[field]])

    @property
    def seconds(self) -> float:
        """The scheduled call's rough time on one thread."""
        return float(self._reals[_SECONDS])

    def update(self, **fields: int) -> None:
        for name, value in fields.items():
            self._words[_WORDS[name]] = value

    def take_gradients(self, is_on: bool) -> None:
        """Whether tensors that need gradients are read. It must be off when the frame goes back."""
        self._words[_IN_AUTOGRAD] = is_on

    def read_parsed(self, arguments: Arguments) -> tuple[bytes | int, list[Any]]:
        """What `read` gives, and the objects that the frame then points into."""
        values = list(arguments)
        for place in _FUNCTION_PLACES:
            if values[place] is not None:
                values[place] = captures.pack(values[place])
        if dropout := dropout_of(arguments):
            seed = dropout.signed_seed
            fields = {"seed": seed, "threshold": dropout.threshold, "gain": dropout.gain}
            fields |= {"first_row": dropout.first_row, "key_shift": dropout.key_shift}
            values[_SEED_PLACE] = Block(DROPOUT.pack(fields))
        return self.read(tuple(values)), values

    def place(self, name: str, array: Any, is_bshd: bool = False) -> int:
        """Adds an array that is no argument. Gives its structure, or 0 if it needs borrowing."""
        structure: int = self._place(_OFFSETS[name], array, is_bshd)
        return structure

    def result_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the result and of its log-sum-exp, in the caller's rank and layout."""
        batch, heads, queries, _, rank = self._words[_Q_SHAPE : _Q_SHAPE + 5]
        rows = (batch, heads, queries)[4 - rank :]
        is_bshd = rank > 2 and self["layout"]
        return (*((batch, queries, heads)[4 - rank :] if is_bshd else rows), self["v_shape3"]), rows

    def schedule(self, status: int, kernels: Kernels, *launch: Any) -> int:
        """Supplies what `launch` found missing, and launches again. Returns its last result."""
        while status < Status.REFUSED:
            if status == Status.NO_RECIPE:
                kernels.fill(self["wanted_slot"], self["wanted_queries"])
            else:  # The spare room is for a KV cache that grows with every call.
                self._grow(self["workspace_used"] * 5 // 4)
            status = self.launch(kernels.address, *launch)
        return status

    def finish(
        self, status: int, kernels: Kernels, launch: tuple[Any, ...], owners: object, q: Any
    ) -> bool:
        """Takes over from a `launch` that did not give 0. Says whether the call was accepted.

        `owners` holds the call's memory.
        """
        if status < 0:
            status = self.schedule(status, kernels, *launch)
        if status > 0:
            seconds, owners = self.seconds, (self, kernels, launch, owners)
            is_tensor = isinstance(q, getattr(sys.modules.get("torch"), "Tensor", ()))
            team.run(self._worker, self._address, status, seconds, owners, beside_torch=is_tensor)
        if len(self._workspace) > _LARGEST_WORKSPACE_KEPT:
            self._grow(_SMALLEST_WORKSPACE)
        return status >= 0

    def _grow(self, size: int) -> None:
        self._workspace = aligned_bytes(size, ALIGNMENT)
        self.update(workspace=address_of(self._workspace), workspace_size=size)


def raise_any_fault(arguments: tuple[Any, ...], values: list[Any]) -> None:
    """Of a call that has run, with the objects that `read_parsed` gave."""
    for place in _FUNCTION_PLACES:
        if values[place] is not None:
            captures.raise_any_fault(arguments[place], values[place])


class IdleFrames(deque[_Frame]):
    """A deque's pop and append are atomic, so threads and signal handlers need no lock."""

    def __init__(self, make: Callable[[], _Frame]) -> None:
        super().__init__(maxlen=_MOST_IDLE_FRAMES)
        self._make = make
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.clear)

    def take(self) -> _Frame:
        try:
            return self.pop()
        except IndexError:
            return self._make()


# A frame whose call raised is never given back, since threads may still be at work in it.
idle_frames = IdleFrames(Frame)
take_frame, give_back = idle_frames.take, idle_frames.append


@cache
def known_objects() -> Any:
    codes = DTYPE_CODES | {dtype.numpy: code for dtype, code in DTYPE_CODES.items()}
    objects = {text: sys.intern(text) for text in TEXTS} | {
        "ndarray": np.ndarray,
        "array": Array,
        "block": Block,
        "dtype": DType,
        "tiles": Tiles,
        "dtype_codes": codes,
    }
    values = dict.fromkeys(KNOWN.fields, 0) | cpython.api_values() | {"teams": ready.ADDRESS}
    values |= {name: id(keep_forever(thing)) for name, thing in objects.items()}
    return keep_forever((ctypes.c_uint64 * len(values))(*values.values()))


def read_tensors_through(**words: int) -> None:
    """Lets `read` take PyTorch's tensors, given each of `readers.OF_PYTORCH`."""
    for name in OF_PYTORCH:
        known_objects()[KNOWN.offsets[name] // 8] = words[name]
