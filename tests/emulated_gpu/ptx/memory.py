"""Moves, loads, stores, atomics and `cp.async`."""

import numpy as np

from emulated_gpu.ptx import tensor_copies
from emulated_gpu.ptx.parsing import UNSIGNED, words
from emulated_gpu.ptx.threads import U32, U64, instruction, load, store

_ATOMICS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}
_LARGEST_PARAMETER = 16


def _space(it):
    return next((word for word in it.modifiers if word in ("shared", "local", "param")), "global")


def _elements(threads, it, address, count):
    """The addresses of a vector's elements, in a row for each active thread."""
    size = it.dtype.itemsize
    return threads.addresses(_space(it), address, size * count)[:, None] + size * np.arange(count)


@instruction("mov")
def move(threads, it):
    """It also packs registers into a wider one, and unpacks them."""
    targets, sources = map(words, it.operands)
    if len(targets) == len(sources):
        threads.set(targets[0], threads.get(sources[0], it.dtype))
    else:
        parts = threads.get_all(sources, UNSIGNED[it.dtype.itemsize // len(sources)])
        threads.set_all(targets, parts.view(UNSIGNED[it.dtype.itemsize // len(targets)]))


@instruction("cvta")
def convert_address(threads, it):
    address = threads.get(it.operands[1], U64)
    if (space := _space(it)) != "global":
        base = threads.bases[space].view(U64)
        address = address - base if "to" in it.modifiers else address + base
    threads.set(it.operands[0], address)


def _is_of_a_call(threads, it, address):
    """Whether it names a function's parameter, which is kept as a register of many bytes."""
    is_named = address.base[0] != "%" and address.base not in threads.launch.symbols
    return is_named and "param" in it.modifiers


@instruction("ld")
def load_registers(threads, it):
    targets, address = words(it.operands[0]), it.operands[1]
    if _is_of_a_call(threads, it, address):
        data = threads.registers[address.base][:, address.offset :].copy()
        threads.set_all(targets, data.view(it.dtype)[:, : len(targets)])
    else:
        values = load(_elements(threads, it, address, len(targets)), it.dtype)
        threads.set_all(targets, threads.spread(values))


@instruction("st")
def store_registers(threads, it):
    address, values = it.operands[0], threads.get_all(it.operands[1], it.dtype)
    if _is_of_a_call(threads, it, address):
        empty = np.zeros((threads.count, _LARGEST_PARAMETER), np.uint8)
        data, new = threads.registers.get(address.base, empty).copy(), values.view(np.uint8)
        rows = slice(None) if threads.active is None else threads.active
        data[rows, address.offset : address.offset + new.shape[1]] = new[rows]
        threads.registers[address.base] = data
    else:
        store(_elements(threads, it, address, values.shape[1]), threads.of_active(values))


@instruction("atom", "red")
def atomic(threads, it):
    address, *sources = it.operands[it.name == "atom" :]
    dtype = tensor_copies.element_type(it)
    operands = [threads.of_active(threads.get_all(word, it.dtype)).view(dtype) for word in sources]
    size = operands[0][0].nbytes
    places = threads.addresses(_space(it), address, size)[:, None]
    places = places + np.arange(0, size, dtype.itemsize)
    (operation,) = (_ATOMICS[word] for word in it.modifiers if word in _ATOMICS)
    found, pending = np.empty(places.shape, dtype), np.arange(len(places))
    while pending.size:  # Each round serves the first thread that waits at each address.
        firsts = np.unique(places[pending, 0], return_index=True)[1]
        served, pending = pending[firsts], np.delete(pending, firsts)
        found[served] = load(places[served], dtype)
        store(places[served], operation(found[served], *(x[served] for x in operands)))
    if it.name == "atom":
        threads.set_all(it.operands[0], threads.spread(found.view(it.dtype)))


@instruction("cp")
def copy_asynchronously(threads, it):
    if {"commit_group", "wait_group", "wait_all"}.intersection(it.modifiers):
        return
    if "tensor" in it.modifiers:
        tensor_copies.copy_tile(threads, it)
    elif "mbarrier" in it.modifiers:
        tensor_copies.arrive_after_copies(threads, it)
    else:
        target, source, size, *rest = it.operands
        size = int(size, 0)
        wanted = threads.of_active(threads.get(rest[0] if rest else str(size), U32))
        sources = threads.of_active(threads.offsets("global", source))
        threads.checked("global", sources[wanted > 0], size)
        steps = np.arange(0, size, 4)
        is_read = steps < wanted[:, None]
        data = np.zeros(is_read.shape, U32)
        data[is_read] = load((sources[:, None] + steps)[is_read], U32)
        store(threads.addresses("shared", target, size)[:, None] + steps, data)
