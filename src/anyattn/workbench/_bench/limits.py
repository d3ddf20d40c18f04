"""The machine's ceilings, measured on the spot with the kernels' own compiler and threads."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from anyattn._backends.cpu.mma import FMA, MMAS, Mma
from anyattn._backends.cpu.register_tiles import RegisterTile
from anyattn._core.dtypes import DType
from anyattn._jit.compiler import Program
from anyattn._jit.flow import Variable, loop
from anyattn._jit.ir import F32, I32, I64, POINTER, Value, constant, current, fma
from anyattn._jit.loader import load
from anyattn._jit.memory import Buffer, Record, round_up
from anyattn._jit.runtime import team
from anyattn._jit.runtime.threads import get_num_threads
from anyattn._jit.runtime.worker import ENTRY, HEADER, claims, define_worker
from anyattn._jit.target import host_target
from anyattn.workbench._bench import timing

PAST_EVERY_CACHE = 512 << 20
LARGEST_READ = 1 << 30

_JOB = HEADER + Record(data=POINTER, unit_size=I64)
_SCRATCH_SIZE = 4096
_STREAMS = 4


def products_of(dtype: DType) -> Mma:
    """This processor's fastest for that type."""
    return next(it for it in MMAS if it.operand in (None, dtype) and it.runs_on(host_target()))


def fma_peak(share: float = 1.0, products: Mma = FMA) -> float:
    """FLOP/s of a loop that touches only registers. A matrix instruction has none, and gives 0."""
    if products.takes_matrices:
        return 0.0
    target, steps, units = host_target(), 4_000, 128 * get_num_threads()
    data = np.full(target.registers * target.vector_bytes // 4, 0.5, np.float32)
    lanes = _chains(target.registers) * target.vector_bytes // 4
    flops = units * steps * lanes * 2 * products.depth
    return flops / _best_time(_runner(_Arithmetic(products), units, data.ctypes.data, steps), share)


def read_bandwidth(nbytes: int, share: float = 1.0) -> float:
    """Bytes per second of repeated streaming reads of that much memory."""
    units = 16 * get_num_threads()
    unit_size = round_up(max(1, min(nbytes, LARGEST_READ) // units), 256 * _STREAMS)
    data = np.ones(units * unit_size + 64, np.uint8)
    start = round_up(data.ctypes.data, 64)
    return units * unit_size / _best_time(_runner(_Reading(), units, start, unit_size), share)


def memory_bandwidth() -> float:
    return read_bandwidth(PAST_EVERY_CACHE)


def _runner(program: Program, units: int, data: int, unit_size: int) -> Callable[[], None]:
    """Runs a probe on every thread, the way a short call runs."""
    entry, workers = load(program, host_target(), ENTRY)[ENTRY], get_num_threads()
    scratch = np.empty((workers, _SCRATCH_SIZE), np.uint8)
    fields = dict.fromkeys(_JOB.fields, 0) | {"workers": workers, "units": units, "data": data}
    fields |= {
        "scratch": scratch.ctypes.data,
        "scratch_size": _SCRATCH_SIZE,
        "unit_size": unit_size,
    }

    def run() -> None:
        job = np.frombuffer(_JOB.pack(fields), np.int64).copy()
        team.run(entry, job.ctypes.data, workers, 0, (job, scratch), beside_torch=True)

    return run


def _best_time(run: Callable[[], None], share: float) -> float:
    """The best among the runs that fit in that share of a turn."""
    run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < timing.TURN_SECONDS * share:
        times.append(timing.time_once(run))
    return min(times)


def _chains(registers: int) -> int:
    return registers * 3 // 4


@dataclass(frozen=True)
class _Arithmetic:
    products: Mma

    def emit(self) -> None:
        define_worker(self._work)

    def _work(self, address: Value, scratch: Value) -> None:
        job, target = _JOB.at(address, fixed=True), current().target
        data = Buffer(job.data, F32.vector(target.vector_bytes // 4))
        tile = self.products.new_tile(data.type, 1, _chains(target.registers))
        assert isinstance(tile, RegisterTile)
        (sums,) = tile.sums
        for index, total in enumerate(sums):
            total.set(data.get(index))
        left, right = data.get(len(sums)), data.get(len(sums) + 1)
        with claims(job, operator.add) as (start, stop), loop(0, (stop - start) * job.unit_size):
            if self.products.operand:
                tile.add_product(lambda row: left, [right] * len(sums))
            else:
                for total in sums:  # Without FMA the product must not be the same on every pass.
                    total.set(fma(total.value, left, right))
        for index, total in enumerate(sums):
            Buffer(scratch, data.type).put(index, total.value)


@dataclass(frozen=True)
class _Reading:
    """Several streams at once keep more reads in flight than one does."""

    def emit(self) -> None:
        define_worker(self._work)

    def _work(self, address: Value, scratch: Value) -> None:
        job, chunk = _JOB.at(address, fixed=True), I32.vector(16)
        seen = Variable(constant(chunk, 0))
        with claims(job, operator.add) as (first, stop):
            data = Buffer(job.data + first * job.unit_size, chunk)
            length = (stop - first) * job.unit_size // (chunk.size * _STREAMS)
            with loop(0, length) as index:
                for stream in range(_STREAMS):
                    seen.set(seen.value | data.get(index + length * stream))
        Buffer(scratch, chunk).put(0, seen.value)
