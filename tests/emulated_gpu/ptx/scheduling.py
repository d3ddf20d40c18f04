"""Runs a grid: which threads take which instruction, and when.

Many blocks run in step as one group, which splits where they branch apart. The threads of a block
stay together, so its barriers need no work. With warp specialisation, each warpgroup is a group of
its own, and they take turns in a random order, so that a missing wait can show.
"""

import math
import random
from collections import Counter

import numpy as np

from emulated_gpu.ptx.threads import (
    INSTRUCTIONS,
    PREDICATE,
    U32,
    WARP,
    WARPGROUP,
    Fault,
    Threads,
    instruction,
)

_THREADS_AT_ONCE = 8192
_SHARED_START = 1024  # The hardware keeps the first kilobyte for itself.
_BRANCHES = {"bra", "brx", "ret", "exit"}
_BARRIERS = {"bar", "barrier"}
_COLLECTIVE = _BARRIERS | {"shfl", "vote", "redux", "mma", "wgmma", "ldmatrix", "stmatrix", "ret"}


class Launch:
    """What all the threads of a grid share."""

    def __init__(self, module, name, arguments, allocations):
        self.module, self.kernel = module, module.functions[name]
        self.symbols = {"global_smem": _SHARED_START}
        self.parameters = np.zeros(self._place(self.kernel.parameters), np.uint8)
        for variable, value in zip(self.kernel.parameters, arguments, strict=True):
            self.parameters[self.symbols[variable.name] :][: variable.size] = list(value)
        self.local_bytes = self._place(it for f in module.functions.values() for it in f.locals)
        self.symbols |= {name: table.ctypes.data for name, table in module.tables.items()}
        self._spans = [*allocations, *map(_span, module.tables.values())]
        self.mbarriers, self.arrivals, self.rounds = {}, Counter(), Counter()

    def _place(self, variables):
        end = 0
        for name, size, alignment in variables:
            self.symbols[name] = end + -end % alignment
            end = self.symbols[name] + size
        return end + -end % 16

    def threads(self, blocks, grid, size, shared_bytes):
        """Those of `blocks`, with new memory."""
        block, tid = np.divmod(np.arange(len(blocks) * size), size)
        registers = {"%tid.x": tid, "%laneid": tid % WARP, "%warpid": tid // WARP}
        registers |= {"%ntid.x": tid * 0 + size, "%cluster_ctarank": tid * 0}
        indices = np.unravel_index(blocks[block], grid, order="F")
        for axis, index, length in zip("xyz", indices, grid, strict=True):
            registers |= dict.fromkeys((f"%ctaid.{axis}", f"%clusterid.{axis}"), index)
            registers |= dict.fromkeys((f"%nctaid.{axis}", f"%nclusterid.{axis}"), tid * 0 + length)
        stride = _SHARED_START + shared_bytes + -shared_bytes % 16
        self._shared = np.full(len(blocks) * stride, 0xFF, np.uint8)
        self._local = np.full(len(tid) * self.local_bytes, 0xFF, np.uint8)
        starts, stops = np.array(sorted([*self._spans, _span(self._local)])).T
        self.allocations = starts, np.maximum.accumulate(stops)
        bases = {
            "shared": self._shared.ctypes.data + block * stride,
            "local": self._local.ctypes.data + np.arange(len(tid)) * self.local_bytes,
            "param": self.parameters.ctypes.data + tid * 0,
        }
        windows = {
            "shared": range(_SHARED_START, _SHARED_START + shared_bytes),
            "local": range(self.local_bytes),
            "param": range(self.parameters.size),
        }
        registers = {name: values.astype(U32) for name, values in registers.items()}
        return Threads(self, registers, bases, windows)


def _span(array):
    return array.ctypes.data, array.ctypes.data + array.nbytes


def launch(module, name, grid, block_size, shared_bytes, arguments, allocations):
    """`arguments` are bytes, and `allocations` the `(start, stop)` of all device memory."""
    shared = Launch(module, name, arguments, allocations)
    at_once = 1 if module.specialises_warps else max(_THREADS_AT_ONCE // block_size, 1)
    together = WARPGROUP if module.specialises_warps else block_size
    blocks = np.arange(math.prod(grid))
    with np.errstate(all="ignore"):
        for first in range(0, len(blocks), at_once):
            some = blocks[first : first + at_once]
            threads = shared.threads(some, grid, block_size, shared_bytes)
            _take_turns(shared.kernel, threads, together, random.Random(first))


def _take_turns(function, threads, together, order):
    """A group yields what it waits for, or None, and returns the groups that it split into."""
    groups, waiting = [_run(function, threads, 0, together)], {}
    while groups:
        group = order.choice(groups)
        try:
            awaited = next(group)
        except StopIteration as end:
            groups.remove(group)
            groups += [_run(function, *part, together) for part in end.value]
            awaited = None
        waiting = waiting | {group: awaited} if awaited else {}
        if groups and len(waiting) == len(groups):
            raise Fault(f"a deadlock at {sorted(set(waiting.values()))}")


def _run(function, threads, place, together):
    code = function.code
    while place < len(code):
        it = code[place]
        threads.active = None
        if it.guard and not _apply_guard(threads, it):
            place += 1
        elif it.name in _BRANCHES:
            places = _destinations(function, threads, it, place)
            if (places != places[0]).any():
                # Warps go to their specialised parts through a table of branches.
                unit = WARP if it.name == "brx" and threads.launch.module.specialises_warps else 0
                unit = math.gcd(unit or together, threads.count)
                places = _run_apart(function, threads, places, unit)
                if (places != places[0]).any():
                    going_on = np.unique(places[places < len(code)]).tolist()
                    return [(threads.subset(places == at), at) for at in going_on]
            place = int(places[0])
        else:
            if it.name in _BARRIERS and threads.launch.module.specialises_warps:
                yield from _meet(threads, it)
            elif it.name == "mbarrier" and "try_wait" in it.modifiers:
                yield from _await_phase(threads, it)
            else:
                _execute(threads, it)
            place += 1
    return []


def _run_apart(function, threads, places, unit):
    """Runs threads under masks until each `unit` of them is at one place again."""
    code = function.code

    def urgency(place):
        return place == len(code) or code[place].name in _COLLECTIVE, place

    while True:
        by_unit = places.reshape(-1, unit)
        is_apart = (by_unit != by_unit[:, :1]).any(1).repeat(unit)
        if not is_apart.any():
            return places
        place = min(np.unique(places[is_apart]).tolist(), key=urgency)
        here = threads.active = is_apart & (places == place)
        while True:
            it, following = code[place], place + 1
            if not it.guard or _apply_guard(threads, it):
                if it.name in _BRANCHES:
                    following = _destinations(function, threads, it, place)
                    break
                _execute(threads, it)
            if urgency(following)[0] or (places[is_apart] == following).any():
                break
            place, threads.active = following, here
        places = np.where(here, following, places)


def _apply_guard(threads, it):
    """Returns whether any thread is left."""
    passes = threads.get(it.guard, PREDICATE)
    passes = passes if threads.active is None else passes & threads.active
    count = np.count_nonzero(passes)
    threads.active = None if count == threads.count else passes
    return count > 0


def _destinations(function, threads, it, place):
    if it.name == "brx":
        table = np.array([function.labels[label] for label in function.labels[it.operands[1]]])
        target = table[threads.get(it.operands[0], U32)]
    else:
        target = function.labels[it.operands[0]] if it.name == "bra" else len(function.code)
    if threads.active is None:
        return np.broadcast_to(target, threads.count)
    return np.where(threads.active, target, place + 1)


def _execute(threads, it):
    try:
        INSTRUCTIONS[it.name](threads, it)
    except Fault as fault:
        raise Fault(f"{fault}, in `{it.text[:200]}`") from None
    except Exception as error:
        raise NotImplementedError(f"the emulator cannot run `{it.text[:200]}`") from error


def _meet(threads, it):
    if "warp" in it.modifiers:
        return
    launch = threads.launch
    number, *expected = (int(threads.get(word, U32)[0]) for word in it.operands)
    this_round = launch.rounds[number]
    launch.arrivals[number] += len(threads.of_active(threads.lanes))
    if launch.arrivals[number] >= (expected or threads.registers["%ntid.x"])[0]:
        launch.arrivals[number], launch.rounds[number] = 0, this_round + 1
    yield None
    while "arrive" not in it.modifiers and launch.rounds[number] == this_round:
        yield it.text
    yield None


def _await_phase(threads, it):
    done, address, parity = it.operands[:3]
    parities = threads.of_active(threads.get(parity, U32)) & 1
    awaited = np.unique(threads.addresses("shared", address, 8) + parities).tolist()
    yield None
    while any(threads.launch.mbarriers[at & ~1].phase == at & 1 for at in awaited):
        yield it.text
    threads.set(done, np.ones(threads.count, bool))
    yield None


@instruction("call")
def call(threads, it):
    """Parameters are registers here. The callee keeps its threads together, and so never splits."""
    results, name, arguments = it.operands
    function = threads.launch.module.functions[name]
    callee = threads.subset(slice(None) if threads.active is None else threads.active)
    for variable, argument in zip(function.parameters, arguments, strict=True):
        callee.registers[variable.name] = callee.registers[argument]
    _take_turns(function, callee, callee.count, random.Random(0))
    for variable, result in zip(function.results, results, strict=True):
        threads.registers[result] = threads.spread(callee.registers[variable.name])


@instruction("trap")
def trap(threads, it):
    raise Fault("a trap")


@instruction(*_BARRIERS, "fence", "membar", "prefetch", "setmaxnreg", "griddepcontrol")
def no_effect(threads, it):
    """Threads that run in step, on memory that is always up to date, have nothing to wait for."""
