"""`out` may share a buffer with the inputs, but no byte with them or with itself."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import assert_matches_reference, normal

import anyattn


def square_inputs():
    return {name: normal((8, 8), seed=seed) for seed, name in enumerate(["q", "k", "v", "mask"])}


@pytest.mark.parametrize("name", ["q", "k", "v", "mask"])
@pytest.mark.parametrize("view", [np.asarray, np.transpose, np.flip])
def test_out_may_not_be_an_input(name, view):
    inputs = square_inputs()
    with pytest.raises(anyattn.InputError, match=f"^out overlaps {name} in memory"):
        anyattn.attention(**inputs, out=view(inputs[name]))


@pytest.mark.parametrize("view", [np.asarray, np.flip])
@pytest.mark.parametrize(("k_start", "out_start"), [(0, 255), (255, 0)])
def test_one_shared_byte_is_an_overlap(k_start, out_start, view):
    buffer = np.zeros(511, np.uint8)
    k, out = (view(np.ndarray((8, 8), np.float32, buffer, at)) for at in (k_start, out_start))
    with pytest.raises(anyattn.InputError, match=r"^out overlaps k"):
        anyattn.attention(**{**square_inputs(), "k": k}, out=out)


@pytest.mark.parametrize("axis", [0, 1], ids=["end to end", "rows interleaved"])
def test_out_may_be_another_slice_of_the_inputs_buffer(axis):
    q, k, out, v = np.split(normal((32, 8) if axis == 0 else (8, 32)), 4, axis)
    assert assert_matches_reference(q, k, v, out=out) is out


@pytest.mark.parametrize("strides", [(0, 4), (32, 0), (4, 4), (28, 4), (32, 2)])
def test_out_may_not_overlap_itself(strides):
    out = as_strided(np.zeros((8, 8), np.float32), strides=strides)
    with pytest.raises(anyattn.InputError, match=r"^out has elements that share memory"):
        anyattn.attention(**square_inputs(), out=out)


def test_the_stride_of_an_axis_of_one_does_not_matter():
    q, k, v = (normal((1, 8, 8), seed=seed) for seed in range(3))
    out = np.zeros((8, 8), np.float32)[None]
    assert out.strides[0] == 0
    assert_matches_reference(q, k, v, out=out)


def test_empty_arrays_overlap_nothing():
    k = normal((8, 8))
    assert anyattn.attention(k[:0], k, k, out=k[:0]).shape == (0, 8)
