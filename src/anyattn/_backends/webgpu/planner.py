"""Chooses a kernel and its tiles, within an adapter's threads and workgroup storage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anyattn._backends.protocol import Tiles
from anyattn._backends.sizes import ceil_div, power_of_two
from anyattn._backends.webgpu.targets import Target
from anyattn._core.dtypes import FLOAT16
from anyattn._core.errors import UnsupportedError
from anyattn._problem.model import Problem

_MOST_DECODE_ROWS = 16
_ROWS_OF_A_THREAD = 4
_MOST_THREADS = 256


class Tiling(NamedTuple):
    kernel: str
    block_q: int
    block_kv: int
    lanes: int
    """The threads that share their rows in prefill, or their keys in decode."""
    head_size: int
    value_size: int
    q_in_float16: bool
    kv_in_float16: bool = False
    chunk_quads: int = 0
    """How much of each key prefill stages at once."""

    @property
    def head_quads(self) -> int:
        return ceil_div(self.head_size, 4)

    @property
    def value_quads(self) -> int:
        return ceil_div(self.value_size, 4)

    @property
    def threads(self) -> int:
        return self.lanes * (self.block_kv if self.kernel == "decode" else self.block_q) // 4

    @property
    def slab_keys(self) -> int:
        """The values that prefill stages at once, in the room that it has for keys."""
        room = self.chunk_quads * self.block_kv // self.value_quads
        return _power_of_two(room // 2 + 1, 4, self.block_kv)

    @property
    def kv_tile_quads(self) -> int:
        return max(self.chunk_quads * (self.block_kv + 1), self.slab_keys * self.value_quads)

    @property
    def workgroup_bytes(self) -> int:
        """Each of the kernel's workgroup variables, rounded up to 16 bytes as WebGPU counts."""
        q_tile = self.block_q * self.head_quads * (8 if self.q_in_float16 else 16)
        sizes = [q_tile, 16 * self.threads, 4]
        if self.kernel == "decode":
            sizes += [16 * self.block_q * (self.value_quads + 1)]
        else:
            sizes += [self.kv_tile_quads * (8 if self.kv_in_float16 else 16), 64 * self.threads]
        return sum(16 * ceil_div(size, 16) for size in sizes)


def choose(problem: Problem, tiles: Tiles, target: Target) -> Tiling:
    """The number of keys plays no part, and that of queries only in whether they are few."""
    rows = problem.queries * problem.group
    if problem.is_packed:
        rows = ceil_div(problem.q.shape[2] * problem.group, max(problem.batch, 1))
    decodes = tiles.block_q <= _ROWS_OF_A_THREAD if tiles.block_q else rows <= _MOST_DECODE_ROWS
    candidates = _decode(problem, tiles, rows) if decodes else _prefill(problem, tiles, target)
    for tiling in candidates:
        if (
            tiling.threads <= min(target.workgroup_threads, _MOST_THREADS)
            and tiling.workgroup_bytes <= target.workgroup_bytes
        ):
            return tiling
    raise UnsupportedError(
        f'the "webgpu" back end has no kernel for head sizes {problem.head_size} and '
        f"{problem.value_size} that fits the {target.workgroup_bytes:,} bytes of workgroup "
        f"storage of {target.name}"
    )


def _decode(problem: Problem, tiles: Tiles, rows: int) -> Iterator[Tiling]:
    sizes = problem.head_size, problem.value_size
    # Eight lanes read a cache line of a key at once, and fit the smallest subgroups in common use.
    lanes = _power_of_two(ceil_div(max(sizes), 4), 1, 8 if problem.value_size <= 128 else 16)
    block_q = _power_of_two(tiles.block_q or rows, 1, _ROWS_OF_A_THREAD)
    for block_kv in _halvings(_power_of_two(tiles.block_kv or 64, 16, 128), 16):
        yield Tiling("decode", block_q, block_kv, lanes, *sizes, q_in_float16=False)


def _prefill(problem: Problem, tiles: Tiles, target: Target) -> Iterator[Tiling]:
    sizes = problem.head_size, problem.value_size
    q, k, v = (
        target.float16 and (form.dtype == FLOAT16 or form.dtype.size == 1)
        for form in (problem.q, problem.k, problem.v)
    )
    # More keys mean more lanes, and so fewer registers for each one's share of the result.
    keys = _power_of_two(tiles.block_kv or (32 if problem.value_size <= 64 else 64), 16, 128)
    rows = _power_of_two(tiles.block_q or 2048 // keys, 8, 128)
    chunk = _power_of_two(ceil_div(problem.head_size, 4), 4, 16)
    for block_kv in _halvings(keys, 16):
        for block_q in _halvings(rows, 8):
            for quads in _halvings(chunk, 4):
                yield Tiling("prefill", block_q, block_kv, block_kv // 4, *sizes, q, k and v, quads)


def _power_of_two(number: int, least: int, most: int) -> int:
    return min(power_of_two(number, least), most)


def _halvings(most: int, least: int) -> list[int]:
    return [most >> n for n in range((most // least).bit_length())]
