"""The state of some threads that run in step: their registers, and the memory that they can reach.

Device memory is this process's own, so an address is an index into one array that spans it all.
"""

import copy
import ctypes
from functools import cache

import numpy as np

from emulated_gpu.ptx.parsing import TYPES, UNSIGNED, words

INSTRUCTIONS = {}
PREDICATE, U32, U64, S32 = (TYPES[name] for name in ("pred", "u32", "u64", "s32"))
WARP = 32
WARPGROUP = 128

_LOWEST_ADDRESS = 4096
_EVERYTHING = np.frombuffer((ctypes.c_char * 2**56).from_address(_LOWEST_ADDRESS), np.uint8)
_VIEWS = {size: _EVERYTHING.view(dtype) for size, dtype in UNSIGNED.items()}


class Fault(AssertionError):
    """The kernel did what would crash or hang a GPU."""


def instruction(*names):
    """Registers `function(threads, instruction)` as the meaning of these opcodes."""

    def register(function):
        INSTRUCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def load(addresses, dtype):
    size = dtype.itemsize
    return _VIEWS[size][(addresses - _LOWEST_ADDRESS) // size].view(dtype)


def store(addresses, values):
    size = values.itemsize
    _VIEWS[size][(addresses - _LOWEST_ADDRESS) // size] = values.view(UNSIGNED[size])


class Threads:
    def __init__(self, launch, registers, bases, windows):
        self.launch, self.registers = launch, registers
        self.bases = bases
        """For each thread, the address at which its shared, local and parameter memory start."""
        self.windows = windows
        """The offsets from there that are in bounds."""
        self.count = len(registers["%tid.x"])
        self.active = None
        """Which threads run the current instruction. None stands for all."""

    def subset(self, chosen):
        part = copy.copy(self)
        part.registers = {name: values[chosen] for name, values in self.registers.items()}
        part.bases = {space: values[chosen] for space, values in self.bases.items()}
        part.count, part.active = len(part.registers["%tid.x"]), None
        return part

    @property
    def lanes(self):
        return self.registers["%laneid"]

    def of_active(self, values):
        return values if self.active is None else values[self.active]

    def get(self, word, dtype):
        values = self.registers.get(word)
        if values is None:
            if word[0] == "!":
                return ~self.get(word[1:], dtype)
            return _constant(self.launch.symbols.get(word, word), dtype, self.count)
        return values if values.dtype == dtype else _as_type(values, dtype)

    def get_all(self, operand, dtype):
        """A row for each thread, and a column for each register."""
        return np.stack([self.get(word, dtype) for word in words(operand)], 1)

    def set(self, word, values):
        if self.active is not None:
            old = self.registers.get(word, values)
            dtype = old.dtype if old.itemsize > values.itemsize else values.dtype
            values = np.where(self.active, _as_type(values, dtype), self.get(word, dtype))
        self.registers[word] = values

    def set_all(self, operand, columns):
        for word, values in zip(words(operand), np.ascontiguousarray(columns.T), strict=True):
            self.set(word, values)

    def spread(self, values):
        """From a row for each active thread to one for each thread."""
        if self.active is None:
            return values
        rows = np.zeros((self.count, *values.shape[1:]), values.dtype)
        rows[self.active] = values
        return rows

    def offsets(self, space, address):
        dtype = U64 if space == "global" else U32
        return self.get(address.base, dtype).astype(np.int64) + address.offset

    def addresses(self, space, address, size):
        """Where the active threads' accesses of `size` bytes fall, once checked."""
        offsets = self.of_active(self.offsets(space, address))
        if space == "global":
            return self.checked(space, offsets, size)
        return self.checked(space, offsets & 0xFFFFFFFF, size) + self.of_active(self.bases[space])

    def checked(self, space, offsets, size):
        if not offsets.size:
            return offsets
        if np.bitwise_or.reduce(offsets, None) % size:
            raise Fault(f"a misaligned access of {size} bytes to {space} memory")
        if space == "global":
            starts, stops = self.launch.allocations
            excess = (offsets + size - stops[np.searchsorted(starts, offsets, "right") - 1]).max()
            if excess > 0 or offsets.min() < starts[0]:
                raise Fault(f"an access outside every allocation, {excess} bytes past one's end")
        else:
            window = self.windows[space]
            if offsets.min() < window.start or offsets.max() + size > window.stop:
                raise Fault(f"an access outside the {len(window)} bytes of {space} memory")
        return offsets


def _as_type(values, dtype):
    """A register may be wider than the type that an instruction gives it."""
    if values.itemsize == dtype.itemsize:
        return values.view(dtype)
    bits = values if values.dtype.kind == "i" else values.view(UNSIGNED[values.itemsize])
    return bits.astype(UNSIGNED[dtype.itemsize]).view(dtype)


@cache
def _constant(word, dtype, count):
    """A register that nothing has written reads as all ones, which is NaN."""
    if isinstance(word, int):
        bits = word
    elif word[:2] in ("0f", "0F", "0d", "0D"):
        bits = int(word[2:], 16)
    elif word[0] not in "-0123456789":
        bits = -1
    elif "." in word:
        return np.full(count, float(word), dtype)
    else:
        bits = int(word.rstrip("U"), 0)
    if dtype == PREDICATE:
        return np.full(count, bits != 0)
    return np.full(count, bits % 256**dtype.itemsize, UNSIGNED[dtype.itemsize]).view(dtype)
