import numpy as np
import pytest
from support import assert_matches_reference, bfloat16, random_qkv

import anyattn
from anyattn._api import prepare


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "out"])
@pytest.mark.parametrize("value", [[[1.0]], 1.0, "q.npy", b"\0" * 4])
def test_what_is_not_an_array_is_refused(name, value):
    arrays = dict(zip("qkv", random_qkv(4, 5), strict=True))
    message = f"^{name} must be a NumPy array, .* got {type(value).__name__}$"
    with pytest.raises(anyattn.InputError, match=message):
        anyattn.attention(**{**arrays, name: value})


def test_a_masked_array_is_refused_rather_than_unmasked():
    q, k, v = random_qkv(4, 5)
    with pytest.raises(anyattn.InputError, match=r"^k is a masked array"):
        anyattn.attention(q, np.ma.masked_less(k, 0), v)


def test_read_only_out_is_refused():
    q, k, v = random_qkv(4, 5)
    out = np.zeros_like(q)
    out.flags.writeable = False
    with pytest.raises(anyattn.InputError, match=r"^out is read-only"):
        anyattn.attention(q, k, v, out=out)


def test_views_are_borrowed_in_place():
    q, k, v = (x[:, :, ::-2] for x in random_qkv(4, 6))
    inputs = prepare(q, k, v).inputs
    assert [array.address for array in inputs[:3]] == [x.ctypes.data for x in (q, k, v)]


def test_files_mapped_read_only(tmp_path):
    mapped = []
    for name, array in zip("qkv", random_qkv(4, 5), strict=True):
        np.save(tmp_path / f"{name}.npy", array)
        mapped.append(np.load(tmp_path / f"{name}.npy", mmap_mode="r"))
    assert type(assert_matches_reference(*mapped)) is np.ndarray


def test_each_call_returns_new_writable_arrays():
    first, second = (anyattn.attention(*random_qkv(4, 5), return_lse=True) for _ in range(2))
    for one, other in zip(first, second, strict=True):
        assert one.flags.writeable
        assert not np.shares_memory(one, other)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("float16", "float16"),
        ("f2", "float16"),
        (np.float16, "float16"),
        (np.dtype("float16"), "float16"),
        ("bfloat16", "bfloat16"),
        (bfloat16, "bfloat16"),
        (float, "float64"),
    ],
)
def test_spellings_of_out_dtype(spelling, name):
    assert prepare(*random_qkv(4, 5), out_dtype=spelling).problem.out.dtype.name == name
