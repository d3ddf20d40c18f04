"""The arguments that are plain values."""

import numpy as np
import pytest
from support import bfloat16, random_qkv

import anyattn
from anyattn._api import prepare

QKV = random_qkv(3, 5, batch=2)

BAD_VALUES = {
    "scale": [
        *[np.nan, np.inf, 10**400, "0.5", b"1", True, np.True_, 1j, np.complex64(1j)],
        *[[0.5], np.ones(1), np.ones(2), np.array("1"), object()],
    ],
    "causal": [None, "False", 2, 1.0, np.ones(2, bool)],
    "return_lse": [None, "yes", -1],
    "window": [3, (), (1,), (1, 2, 3), (-1, 0), (0, -1), (1.0, 0), (True, 0), "12", (np.inf, 0)],
    "kv_lengths": [
        *[-1, 6, [5, 6], [-1, 5], [5], [1, 2, 3], [], [[1, 2]], [1, [2]], [1, None]],
        *[2.0, [1.0, 2.0], True, [True, False], "3", [1, 2**70], np.array([1, 2**63], np.uint64)],
    ],
    "q_offset": [2**60 + 1, -(2**60) - 1, [0, -(2**63)], 0.5, False, [0], np.zeros((2, 1), int)],
    "out_dtype": ["nonsense", 3, "f4,,", object()],
    "tiles": [(8, 8), 64, {"block_q": 8}],
    "backend": ["gpu", "CPU", "", 0, ["cpu"], np.zeros(2)],
    "dropout_p": [None, -0.1, 1.5, np.nan, "0", np.zeros(2)],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in BAD_VALUES.items() for value in values]
)
def test_bad_value_gets_one_line_that_names_it(name, value):
    with pytest.raises(anyattn.InputError, match=rf"^{name} must [^\n]*got [^\n]*\Z"):
        anyattn.attention(*QKV, **{name: value})


def test_a_huge_value_is_cut_short():
    with pytest.raises(anyattn.InputError) as caught:
        anyattn.attention(*QKV, window=list(range(10_000)))
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"window": (1, 0)}, {"window": (1.0, 0)}),
        ({"scale": 1}, {"scale": True}),
        ({"kv_lengths": 5}, {"kv_lengths": 6}),
    ],
)
def test_a_remembered_plan_does_not_excuse_a_bad_value(good, bad):
    anyattn.explain(*QKV, **good)
    with pytest.raises(anyattn.InputError):
        anyattn.explain(*QKV, **bad)


@pytest.mark.parametrize("scale", [2, 2.0, np.float32(2), np.int8(2), bfloat16(2), np.array(2.0)])
def test_spellings_of_a_scale(scale):
    assert prepare(*QKV, scale=scale).problem.scale == 2


@pytest.mark.parametrize("value", [True, 1, np.True_, False, 0, np.False_])
def test_spellings_of_a_flag(value):
    assert prepare(*QKV, causal=value).problem.causal is bool(value)


@pytest.mark.parametrize(
    ("window", "meaning"),
    [([1, 2], (1, 2)), ((np.uint8(1), None), (1, None)), ((10**30, 0), (None, 0))],
)
def test_spellings_of_a_window(window, meaning):
    assert prepare(*QKV, window=window).problem.window == meaning


@pytest.mark.parametrize(
    ("value", "numbers"),
    [
        (3, [3, 3]),
        (np.int16(3), [3, 3]),
        (np.array(3), [3, 3]),
        ((0, 5), [0, 5]),
        (range(2), [0, 1]),
        (np.array([4, 2], np.uint8), [4, 2]),
        (np.array([4, 2], np.dtype("i4").newbyteorder()), [4, 2]),
        (np.arange(4)[::-2], [3, 1]),
        (np.broadcast_to(np.int64(3), 2), [3, 3]),
    ],
)
def test_lengths_and_offsets_become_one_int64_for_each_entry(value, numbers):
    inputs = prepare(*QKV, kv_lengths=value, q_offset=value).inputs
    for array in (inputs.kv_lengths, inputs.q_offset):
        assert (array.tolist(), array.dtype, array.strides) == (numbers, np.int64, (8,))


def test_lengths_cannot_change_after_their_check():
    lengths = np.array([1, 2], np.int64)
    inputs = prepare(*QKV, kv_lengths=lengths).inputs
    lengths[:] = 10**9
    assert inputs.kv_lengths.tolist() == [1, 2]


@pytest.mark.parametrize("name", ["block_q", "block_kv"])
@pytest.mark.parametrize("size", [0, -1, 8193, 8.0, "8", True])
def test_bad_tile_size(name, size):
    with pytest.raises(anyattn.InputError, match=rf"^tiles\.{name} must be .* 1 to 8192, got"):
        anyattn.Tiles(**{name: size})


def test_tiles_are_values():
    assert {anyattn.Tiles(np.int32(8), 16)} == {anyattn.Tiles(block_q=8, block_kv=16)}
