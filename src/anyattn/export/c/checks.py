"""The exported functions' checks. Each leaves the function with an error, or falls through."""

from __future__ import annotations

import struct

from anyattn.backends.cpu.rows import MAX_LENGTH
from anyattn.codegen.flow import loop, when
from anyattn.codegen.ir import I64, Value, absolute, as_value, maximum, select
from anyattn.codegen.memory import Buffer, Fields
from anyattn.export.c.interface import AXES, MAX_ROWS, MAX_THREADS, VERSION, Error
from anyattn.export.c.linking import leave_with
from anyattn.problem.options import MAX_OFFSET

_WITHOUT_SIGN = (1 << 63) - 1


def require(condition: Value, error: Error) -> None:
    with when(~condition):
        leave_with(int(error))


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


def check_tensors(given: Fields, value_size: int) -> None:
    with when(given.batch * given.heads * given.queries > 0):
        require(given.q.differs(0) & given.out.differs(0), Error.NULL)
        require(given.keys.equals(0) | (given.k.differs(0) & given.v.differs(0)), Error.NULL)
        for tensor in "qkv":
            require(given.out.differs(given[tensor]), Error.OVERLAP)
        # Each axis of the output must step over all that those with smaller strides span.
        lengths = (given.batch, given.heads, given.queries)
        strides = [absolute(given[f"out_{axis}"]) for axis in AXES]
        for axis, stride in enumerate(strides):
            span = as_value(value_size, I64)
            for other, step in enumerate(strides):
                if other != axis:
                    span = span + select(step <= stride, step * (lengths[other] - 1), 0)
            require((lengths[axis] < 2) | (stride >= span), Error.OVERLAP)


def copy_per_batch(given: Fields, name: str, copy: Buffer) -> Value:
    """The address of a checked copy, which the caller cannot change afterwards; or null."""
    lowest, highest = (0, given.keys) if name == "kv_lengths" else (-MAX_OFFSET, MAX_OFFSET)
    with when(given[name].differs(0)), loop(0, given.batch) as entry:
        number = Buffer(given[name], I64).get(entry)
        require(_within(number, lowest, highest), Error.LENGTHS)
        if name == "kv_lengths":
            require(~_is_ambiguous(given, number), Error.LENGTHS)
        copy.put(entry, number)
    return select(given[name].differs(0), copy.address, 0)


def _is_ambiguous(given: Fields, length: Value) -> Value:
    """Fewer keys than queries: the queries could be padded on the right, or end with the keys."""
    uses_positions = given.causal.equals(1) | (given.window_left >= 0) | (given.window_right >= 0)
    return uses_positions & given.q_offsets.equals(0) & (length > 0) & (length < given.queries)


def _within(number: Value, lowest: int, highest: Value | int) -> Value:
    return (number >= lowest) & (number <= highest)
