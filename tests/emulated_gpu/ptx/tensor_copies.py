"""Hopper's tensor memory accelerator (TMA), and the mbarriers on which its copies complete."""

import ctypes
from dataclasses import dataclass

import numpy as np

from emulated_gpu.ptx.parsing import PAIRED, TYPES, UNSIGNED
from emulated_gpu.ptx.threads import S32, U32, U64, Fault, instruction, load, store

# In the order of CUtensorMapDataType.
_MAP_TYPES = "u8 u16 u32 s32 u64 s64 f16 f32 f64 bf16 f32 f32 f32".split()  # noqa: SIM905


class TensorMap(ctypes.Structure):
    """As `cuTensorMapEncodeTiled` in libcuda.c fills it in. Axis 0 is the innermost."""

    _fields_ = (
        ("base", ctypes.c_uint64),
        ("strides", ctypes.c_uint64 * 5),
        ("shape", ctypes.c_uint32 * 5),
        ("box", ctypes.c_uint32 * 5),
        ("rank", ctypes.c_uint32),
        ("type", ctypes.c_uint32),
        ("swizzle", ctypes.c_uint32),
        ("fills_with_nan", ctypes.c_uint32),
    )


@dataclass
class Mbarrier:
    """A phase ends when all its arrivals and all the bytes that they announced have come."""

    arrivals: int
    pending: int
    bytes: int = 0
    phase: int = 0

    def update(self, arrivals=0, announced=0):
        self.pending, self.bytes = self.pending - arrivals, self.bytes + announced
        if self.pending < 0:
            raise Fault("more arrivals than an mbarrier expects")
        if not self.pending and not self.bytes:
            self.pending, self.phase = self.arrivals, self.phase ^ 1


def element_type(it):
    return TYPES[PAIRED.get(it.types[-1], it.types[-1])]


def swizzled(offsets, width):
    """Each row of 128 bytes permutes its 16-byte pieces, within runs of `width` bytes."""
    return offsets ^ ((offsets >> 7 & width // 16 - 1) << 4)


def _each(threads, address, count):
    """Each active thread's mbarrier, by its address, and that thread's number."""
    places = threads.addresses("shared", address, 8).tolist()
    return zip(places, threads.of_active(threads.get(count, U32)).tolist(), strict=True)


@instruction("mbarrier")
def mbarrier(threads, it):
    """Waiting is the scheduler's job."""
    barriers, action = threads.launch.mbarriers, it.modifiers[0]
    address, count, *_ = (*it.operands[action == "arrive" :], "1")
    for place, number in _each(threads, address, count):
        if action == "init":
            barriers[place] = Mbarrier(number, number)
        elif action == "inval":
            barriers.pop(place, None)
        elif "expect_tx" in it.modifiers:
            barriers[place].update(action == "arrive", number)
        elif action == "arrive":
            barriers[place].update(number)
        else:
            raise NotImplementedError(action)


def arrive_after_copies(threads, it):
    for place, _ in _each(threads, it.operands[0], "1"):
        threads.launch.mbarriers[place].update("noinc" in it.modifiers)


def copy_tile(threads, it):
    """Loads a box of a tensor into shared memory, stores one, or adds one to the tensor."""
    is_load = not it.operands[0].coordinates
    shared, tensor = it.operands[:2] if is_load else it.operands[1::-1]
    corners, maps = threads.get_all(tensor.coordinates, S32), threads.get(tensor.base, U64)
    starts = threads.checked("shared", threads.of_active(threads.offsets("shared", shared)), 128)
    for start, thread in zip(starts, threads.of_active(np.arange(threads.count)), strict=True):
        layout = TensorMap.from_address(int(maps[thread]))
        dtype, base = TYPES[_MAP_TYPES[layout.type]], int(threads.bases["shared"][thread])
        places, is_inside = _box(layout, corners[thread].tolist())
        places = threads.checked("global", places[is_inside], dtype.itemsize)
        offsets = swizzled(start + dtype.itemsize * np.arange(is_inside.size), 16 << layout.swizzle)
        tile = base + threads.checked("shared", offsets, dtype.itemsize)
        if is_load:
            values = np.full(tile.shape, -layout.fills_with_nan).astype(UNSIGNED[dtype.itemsize])
            values[is_inside] = load(places, values.dtype)
            store(tile, values)
            barrier = base + int(threads.offsets("shared", it.operands[2])[thread])
            threads.launch.mbarriers[barrier].update(announced=-values.nbytes)
        elif "reduce" not in it.modifiers:
            store(places, load(tile[is_inside], dtype))
        elif "add" in it.modifiers:
            store(places, load(places, dtype) + load(tile[is_inside], dtype))
        else:
            raise NotImplementedError("a reduction other than a sum")


def _box(layout, corner):
    """The address of each element of the box, and whether it is within the tensor."""
    if corner[0] * layout.strides[0] % 16:
        raise Fault("a tensor copy that does not start at a multiple of 16 bytes")
    places, is_inside = np.array(layout.base), np.array(True)
    for axis in reversed(range(layout.rank)):
        index = corner[axis] + np.arange(layout.box[axis])
        places = places[..., None] + index * layout.strides[axis]
        is_inside = is_inside[..., None] & (index >= 0) & (index < layout.shape[axis])
    return places.ravel(), is_inside.ravel()
