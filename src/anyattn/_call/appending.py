"""The way from new keys and values to their slots, in three steps of which only the last writes.

Generated code checks a call whose structure has been seen before. Its caller must check any other
in Python, and come back with `checked`.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._backends.cpu import entry
from anyattn._backends.cpu.abi import ALIGNMENT
from anyattn._backends.cpu.append import DETAILS, TENSORS, Append, Fault
from anyattn._backends.cpu.append_binding import READERS_AT, AppendBinding
from anyattn._backends.cpu.readers import FRAME
from anyattn._backends.cpu.slots import JOB, Appended
from anyattn._call.adapters import adapter
from anyattn._core.arrays import address_of, aligned_bytes, share_memory, without_repeats
from anyattn._core.dtypes import dtype_of, largest_of
from anyattn._core.errors import InputError
from anyattn._jit import cpython
from anyattn._jit.loader import load
from anyattn._jit.runtime import team
from anyattn._jit.runtime.threads import get_num_threads
from anyattn._jit.runtime.worker import ENTRY
from anyattn._jit.target import host_target

_SMALLEST_WORKSPACE = 1 << 16
_LARGEST_WORKSPACE_KEPT = 1 << 24
_WORDS = {name: offset // 8 for name, offset in JOB.offsets.items()}
_BATCH, _FAULT = _WORDS["batch"], _WORDS["fault"]
_NO_MEMORY = int(Fault.NO_MEMORY)
_READS_TENSORS, _WRITTEN_TENSORS = _WORDS["reads_tensors"], _WORDS["written_tensors"]


class _Kernel(NamedTuple):
    worker: int
    checks_values: bool


_kernels: dict[bytes, _Kernel] = {}


class Frame:
    """The memory of one append at a time. The caller keeps its arguments alive."""

    kernel: _Kernel
    read: Callable[[tuple[Any, ...], bool], bytes | int]

    def __init__(self) -> None:
        names = ("read", "locate", "start")
        functions = load(AppendBinding(), host_target(), *names)
        self._memory = aligned_bytes(READERS_AT + FRAME.size, ALIGNMENT)
        self._memory.fill(0)
        self._address, self.words = address_of(self._memory), self._memory.data.cast("q")
        self.read, self._locate, self._start = (
            cpython.builtin(name, functions[name], self._address) for name in names
        )
        known = ctypes.addressof(entry.known_objects())
        self.words[(READERS_AT + FRAME.offsets["known"]) // 8] = known
        self._grow(_SMALLEST_WORKSPACE)

    def accepts(self, new_lengths: Any, *, checks_values: bool = True) -> bool:
        """Checks the lengths, slots and values, and fills in `new_lengths`, B integers."""
        threads, words = get_num_threads(), self.words
        while (fault := self._locate(new_lengths, threads)) == _NO_MEMORY:
            self._grow(2 * words[_WORDS["workspace_used"]])
        if fault:
            words[_FAULT] = fault
            return False
        if checks_values and self.kernel.checks_values:
            self._run(True)
        return not words[_FAULT]

    @property
    def batch(self) -> int:
        return int(self.words[_BATCH])

    def write(self, arguments: tuple[Any, ...]) -> None:
        """Writes a call that has been accepted, and gives the frame back."""
        if written := self.words[_WRITTEN_TENSORS]:
            mark_written = adapter("torch.tensors").mark_written
            for place in _bits(written):
                mark_written(arguments[place])
        self._run(False)
        if len(self._workspace) > _LARGEST_WORKSPACE_KEPT:
            self._grow(_SMALLEST_WORKSPACE)
        idle_frames.append(self)

    def error(self, call: Appended) -> InputError:
        """Why a checked call was not accepted."""
        return InputError(_worded(self, call))

    def _run(self, is_checking: bool) -> None:
        worker = self.kernel.worker
        if workers := self._start(worker, is_checking):
            beside_torch = bool(self.words[_READS_TENSORS])
            # No time is estimated, since Ctrl-C must not leave the tokens half written.
            team.run(worker, self._address, workers, 0, None, beside_torch=beside_torch)

    def _grow(self, size: int) -> None:
        self._workspace = aligned_bytes(size, ALIGNMENT)
        self.words[_WORDS["workspace"]] = address_of(self._workspace)
        self.words[_WORDS["workspace_size"]] = size


# A frame whose call was not written is dropped.
idle_frames = entry.IdleFrames(Frame)


def warm(arguments: tuple[Any, ...]) -> Frame | None:
    """A frame that holds these fields of an `Appended`, unless Python must check them."""
    frame = idle_frames.take()
    kernel = _kernels.get(frame.read(arguments, False))  # type: ignore[arg-type]
    if not kernel or (frame.words[_READS_TENSORS] and adapter("torch.private").is_recording()):
        idle_frames.append(frame)
        return None
    frame.kernel = kernel
    return frame


def checked(call: Appended, like: Any) -> Frame:
    """A frame that holds a call on NumPy arrays, whose dtypes, shapes and memory are right.

    `like` is an array as the caller gave it, which tells whose threads to use.
    """
    frame = idle_frames.take()
    structure = frame.read(call, True)
    assert type(structure) is bytes, "the native checks refused shapes that Python accepts"
    if structure not in _kernels:
        program = Append.of(structure)
        worker = load(program, host_target(), ENTRY)[ENTRY]
        _kernels[structure] = _Kernel(worker, any(it.needs_check for it in program.tensors))
    frame.kernel = _kernels[structure]
    frame.words[_READS_TENSORS] = isinstance(like, getattr(sys.modules.get("torch"), "Tensor", ()))
    return frame


def check_own_slots(name: str, pages: NDArray[Any]) -> None:
    if without_repeats(pages).shape != pages.shape:
        raise InputError(f"{name} is a broadcast view; pass an array with memory for every slot")


def apart(source: NDArray[Any], targets: list[NDArray[Any]]) -> NDArray[Any]:
    """The source, or a copy if writing the targets could change it."""
    return source.copy() if any(share_memory(source, it) for it in targets) else source


@lru_cache
def _bits(number: int) -> tuple[int, ...]:
    return tuple(place for place in range(number.bit_length()) if number >> place & 1)


def _worded(frame: Frame, call: Appended) -> str:
    fault, (pages, page_size) = frame.words[_FAULT], call.k_pages.shape[:2]
    writer, holder, page, slot = (frame.words[_WORDS[name]] for name in DETAILS)
    name = TENSORS[frame.words[_WORDS["tensor"]]]
    if fault == Fault.FULL:
        return (
            f"sequence {writer} would have {slot} tokens, but block_table has room for "
            f"{call.block_table.shape[1]} pages of {page_size}; pass a wider table"
        )
    if fault == Fault.BAD_PAGE:
        return (
            f"block_table[{writer}, {slot}] must be a page number from 0 to {pages - 1}, "
            f"got {call.block_table[writer, slot]}"
        )
    if fault == Fault.WRITTEN_TWICE:
        return (
            f"block_table sends two new tokens to slot {slot} of page {page}; "
            "copy a shared page before appending to it"
        )
    if fault == Fault.TAKEN:
        return (
            f"block_table sends a new token of sequence {writer} to slot {slot} of page {page}, "
            f"which holds a token of sequence {holder}; assign a free page, or copy a shared one "
            "before appending to it"
        )
    if fault == Fault.BAD_SCALE:
        return f"{name}_scale must be finite and not zero where tokens are written"
    if fault == Fault.NOT_FINITE:
        return not_finite(name)
    if fault == Fault.OUT_OF_RANGE:
        dtype = dtype_of(getattr(call, f"{name}_pages").dtype)
        magnitude = np.int64(frame.words[_WORDS["magnitude"]]).view(np.float64)
        return (
            f"{name} holds a value of size {magnitude:g}, but {name}_pages is {dtype}, which ends "
            f"at {largest_of(dtype):g}; pass a {name}_scale that brings it within range, or use "
            "wider pages"
        )
    return "a length or an offset changed during the call"


def not_finite(name: str) -> str:
    return (
        f"{name} holds a NaN or an infinity, which a scale shared by many tokens cannot stand "
        "for; use a scale for each token, or replace those values"
    )
