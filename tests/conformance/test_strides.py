"""Every tensor may lie anywhere in memory, and only `out`'s own elements are written."""

import numpy as np
import pytest
from support import FLOATING, random_mask, random_qkv

KEYS = 150
FILL = 0xFF  # NaN in every floating type, so that a stray read shows.


def placed(array, *, order=(0, 1, 2, 3), step=1, gap=0, start=0, flip=()):
    """A copy inside a larger buffer, with `gap` bytes after each run along an axis."""
    strides, span = [0] * 4, array.itemsize * step
    for axis in reversed(order):
        strides[axis] = span
        span = span * array.shape[axis] + gap
    buffer = np.full(start + span + 64, FILL, np.uint8)
    view = np.flip(np.ndarray(array.shape, array.dtype, buffer, start, strides), flip)
    view[...] = array
    return view, buffer


PLACEMENTS = {
    "padded rows": {"gap": 24},
    "heads inside tokens": {"order": (0, 2, 1, 3)},
    "batch inside": {"order": (2, 1, 0, 3)},
    "column major": {"order": (3, 2, 1, 0)},
    "transposed": {"order": (0, 1, 3, 2)},
    "every third": {"step": 3},
    "reversed rows": {"flip": (2,)},
    "reversed outer axes": {"flip": (0, 1, 2)},
    "reversed last axis": {"flip": (3,)},
    "odd address": {"start": 1},
    "odd strides": {"gap": 3},
    "odd and reversed": {"order": (0, 1, 3, 2), "gap": 1, "start": 3, "flip": (0, 1, 2, 3)},
}


def tensors(queries, dtype="float32", mask_dtype="float32"):
    q, k, v = random_qkv(queries, KEYS, batch=2, heads=4, kv_heads=2, dtype=dtype)
    mask = random_mask((2, 4, queries, KEYS), mask_dtype)
    return {"q": q, "k": k, "v": v, "mask": mask, "out": np.full_like(q, np.nan)}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "out"])
def test_one_tensor_placed(check, queries, name, placement):
    arrays = tensors(queries)
    arrays[name], _ = placed(arrays[name], **PLACEMENTS[placement])
    out, _ = check(**arrays, causal=True)
    assert out is arrays["out"]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_boolean_mask_placed(check, queries, placement):
    arrays = tensors(queries, mask_dtype="bool")
    arrays["mask"][..., :64] = False
    arrays["mask"][1, 3, 2, 40] = True
    arrays["mask"], _ = placed(arrays["mask"], **PLACEMENTS[placement])
    check(**arrays)


@pytest.mark.parametrize("dtype", FLOATING)
def test_all_tensors_placed_at_once(check, queries, dtype):
    arrays = tensors(queries, dtype, dtype)
    check(**{name: placed(x, **PLACEMENTS["odd and reversed"])[0] for name, x in arrays.items()})


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", ["q", "k", "v", "mask"])
def test_zero_strides(check, queries, name, axis):
    arrays = tensors(queries)
    arrays[name] = np.broadcast_to(arrays[name].take([0], axis), arrays[name].shape)
    check(**arrays, causal=True)


def test_overlapping_rows(check, queries):
    arrays = tensors(queries)
    for name in ("q", "k", "v", "mask"):
        x = arrays[name]
        arrays[name] = np.lib.stride_tricks.as_strided(x, strides=(*x.strides[:2], 4, 4))
    check(**arrays)


def test_one_array_as_q_k_and_v(check, queries):
    x, _, _ = random_qkv(queries, 0, heads=2)
    check(x, x, x, causal=True)


def test_slices_of_one_fused_projection(check, queries):
    fused, _, _ = random_qkv(8, 0, batch=2, heads=queries)
    check(fused[:, :, :4], fused[:, :, 4:6], fused[:, :, 6:], layout="bshd", causal=True)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_bytes_around_out_are_left_alone(check, queries, placement):
    arrays = tensors(queries)
    arrays["out"], buffer = placed(arrays["out"], **{"start": 64, **PLACEMENTS[placement]})
    check(**arrays, kv_lengths=[KEYS, 0])
    arrays["out"][...] = np.full(4, FILL, np.uint8).view(np.float32)
    assert (buffer == FILL).all()


def test_bytes_after_a_short_row_of_out_are_left_alone(check, queries):
    q, k, v = random_qkv(queries, KEYS, heads=2, value_size=5)
    wider = np.full((1, 2, queries, 21), 7, np.float32)
    check(q, k, v, out=wider[..., :5])
    assert (wider[..., 5:] == 7).all()


@pytest.mark.parametrize("mask_dtype", ["bool", "float32"])
def test_inputs_are_never_written(attend, queries, mask_dtype):
    arrays = tensors(queries, mask_dtype=mask_dtype)
    del arrays["out"]
    arrays |= {"kv_lengths": np.array([KEYS, 70]), "q_offset": np.array([10**9, -1])}
    arrays["k"][:, :, 80] = arrays["v"][:, :, 60] = np.nan
    before = {name: x.tobytes() for name, x in arrays.items()}
    for x in arrays.values():
        x.flags.writeable = False
    attend(**arrays, scale=0.7, causal=True)
    assert {name: x.tobytes() for name, x in arrays.items()} == before
