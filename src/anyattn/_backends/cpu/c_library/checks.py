"""The exported functions' checks. Each leaves the function with an error, or falls through."""

from __future__ import annotations

import struct

from anyattn._backends.cpu.abi import MAX_LENGTH
from anyattn._backends.cpu.c_library.interface import MAX_ROWS, MAX_THREADS, VERSION, Error
from anyattn._jit.flow import require, when
from anyattn._jit.ir import I64, Value, as_value, maximum
from anyattn._jit.memory import Fields

_WITHOUT_SIGN = (1 << 63) - 1


def check_sizes(given: Fields, threads: Value) -> None:
    """All that the size of the workspace depends on."""
    require(given.address.differs(0), Error.NULL)
    require(given.version.equals(VERSION), Error.VERSION)
    require(_within(threads, 1, MAX_THREADS), Error.THREADS)
    for name in ("batch", "heads", "kv_heads", "queries", "keys"):
        require(_within(given[name], 0, MAX_LENGTH), Error.SIZE)
    require(given.kv_heads > 0, Error.HEADS)
    require((given.heads % given.kv_heads).equals(0), Error.HEADS)
    all_heads = given.batch * maximum(given.heads, given.kv_heads)
    longest = maximum(maximum(given.queries, given.keys), 1)
    require(all_heads <= as_value(MAX_ROWS, I64) // longest, Error.SIZE)


def is_scale_within(given: Fields, smallest: float, largest: float) -> Value:
    # The bits of doubles without their signs have the numbers' order, with NaN last.
    lowest, highest = struct.unpack("=2q", struct.pack("=2d", smallest, largest))
    return _within(given.scale & _WITHOUT_SIGN, lowest, highest)


def check_options(given: Fields, largest_scale: float) -> None:
    require(is_scale_within(given, 0, largest_scale), Error.SCALE)
    windows_fit = (given.window_left >= -1) & (given.window_right >= -1)
    require(_within(given.causal, 0, 1) & windows_fit, Error.VISIBILITY)


def check_pointers(given: Fields) -> None:
    with when(given.batch * given.heads * given.queries > 0):
        require(given.q.differs(0) & given.out.differs(0), Error.NULL)
        require(given.keys.equals(0) | (given.k.differs(0) & given.v.differs(0)), Error.NULL)
        for tensor in "qkv":
            require(given.out.differs(given[tensor]), Error.OVERLAP)


def _within(number: Value, lowest: int, highest: Value | int) -> Value:
    return (number >= lowest) & (number <= highest)
