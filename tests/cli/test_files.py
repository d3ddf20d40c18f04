import io
import json
import os
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

from anyattn import InputError, attention
from anyattn._cli.array_files import open_arrays


def read_all(path):
    with open_arrays(path) as stored:
        return {it.name: it.read() for it in stored if not it.is_metadata}


def safetensors_bytes(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def small_file(kind):
    array = np.arange(6, dtype="<f4").reshape(2, 3)
    if kind == "safetensors":
        header = {"q": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}
        return safetensors_bytes(header, array.tobytes())
    file = io.BytesIO()
    np.save(file, array) if kind == "save" else getattr(np, kind)(file, q=array)
    return file.getvalue()


def write_npz_claiming(shape):
    member = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(member, header)
    with zipfile.ZipFile("in.npz", "w") as archive:
        for name in "qkv":
            archive.writestr(f"{name}.npy", member.getvalue() + bytes(64))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_npz_in_any_storage(result_of, qkv, save, order, dtype):
    save("in.npz", **{name: array.astype(dtype, order) for name, array in qkv.items()})
    assert_array_equal(result_of("in.npz"), attention(**qkv))


@pytest.mark.parametrize("name", ["IN.NPZ", "in.safetensors", "in", "données 1.bin"])
def test_content_decides_the_format(result_of, qkv, name):
    with open(name, "wb") as file:
        np.savez(file, **qkv)
    assert_array_equal(result_of(name), attention(**qkv))


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="no path names a pipe")
def test_a_pipe_is_read():
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(small_file("savez"))
    with open(reader, "rb"):
        assert read_all(f"/dev/fd/{reader}")["q"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_several_files_and_npy_by_their_stems(result_of, refusal, qkv):
    Path("saved").mkdir()
    scales = {"qscale": 0.5, "kscale": 1.5, "vscale": 0.25}
    for name, array in {"layer.0.Query": qkv["q"], "k": qkv["k"], **scales}.items():
        np.save(f"saved/{name}.npy", array)
    np.savez("saved/rest.npz", v=qkv["v"])
    paths = sorted(map(str, Path("saved").iterdir()))
    expected = attention(**qkv, q_scale=0.5, k_scale=1.5, v_scale=0.25, backend="reference")
    assert_array_equal(result_of(*paths, "--backend", "reference"), expected)
    assert "the input file" in refusal("run", *paths, "-o", "saved/vscale.npy")
    assert "'k', 'k' could be k" in refusal("run", *paths, "saved/k.npy")
    assert refusal("run", *paths, "absent").startswith("anyattn: absent: cannot be read")


def test_options_in_safetensors_metadata(result_of, refusal, qkv):
    notes = {"format": "pt", "causal": "True", "softmax_scale": "0.5", "window_size": "(2, -1)"}
    save_file(qkv, "in", metadata=notes | {"layout": "bhsd"})
    expected = attention(**qkv, causal=True, scale=0.5, window=(2, None))
    assert_array_equal(result_of("in"), expected)
    save_file(qkv, "in", metadata={"scale": "1/8"})
    assert "'scale' must be made of numbers" in refusal("run", "in")
    assert_array_equal(result_of("in", "--ignore", "scale"), attention(**qkv))


def test_bfloat16_in_npz_is_read_and_its_result_widened(command, qkv):
    halves = {name: array.astype(ml_dtypes.bfloat16) for name, array in qkv.items()}
    np.savez("in.npz", **halves)
    finished = command("run", "in.npz", "-o", "out.npy", "--check")
    assert finished.status == 0
    assert "as float32" in finished.row("result")
    assert_array_equal(np.load("out.npy"), attention(**halves).astype(np.float32), strict=True)


@pytest.mark.parametrize(
    "dtype",
    [
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "int64",
        "bool",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
    ],
)
def test_safetensors_from_its_own_library(qkv, dtype):
    arrays = {name: array.astype(getattr(ml_dtypes, dtype, dtype)) for name, array in qkv.items()}
    save_file(arrays, "in.safetensors", metadata={"format": "np"})
    read = read_all("in.safetensors")
    assert read.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_array_equal(read[name], array, strict=True)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled(refusal, result_of, qkv):
    objects = np.array([MakesFolder()])
    np.savez("objects.npz", **{**qkv, "q": objects})
    assert "never unpickled" in refusal("run", "objects.npz")

    Path("pickle.npz").write_bytes(pickle.dumps(MakesFolder()))
    assert "pickle" in refusal("run", "pickle.npz").split(": ", 2)[2]

    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(MakesFolder()))
    assert "torch.save" in refusal("run", "model.pt")

    np.savez("extra.npz", **qkv, config=objects)
    assert_array_equal(result_of("extra.npz", "--ignore", "config"), attention(**qkv))
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("kind", ["save", "savez", "savez_compressed", "safetensors"])
def test_every_truncation_is_refused(kind):
    whole = small_file(kind)
    for length in range(len(whole)):
        Path("in").write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"truncated|damaged|empty"):
            read_all("in")


@pytest.mark.parametrize("kind", ["savez", "savez_compressed"])
def test_no_changed_byte_of_an_npz_is_misread(kind):
    whole = small_file(kind)
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 0x55
        Path("in").write_bytes(damaged)
        try:
            arrays = read_all("in")
        except InputError:
            continue
        assert all(array.tolist() == [[0, 1, 2], [3, 4, 5]] for array in arrays.values())


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((1 << 14, 1 << 14), "truncated"),
        ((1 << 70, 1 << 70), "truncated"),
        ((1 << 40, 1, 0, 4), "impossible shape"),
        ((-4, -4), "impossible shape"),
        ((2, 2), "more data"),
    ],
)
def test_a_false_npz_shape_allocates_nothing(refusal, shape, cause):
    write_npz_claiming(shape)
    tracemalloc.start()
    try:
        line = refusal("run", "in.npz")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert cause in line
    assert peak < 10e6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [1 << 30, 1 << 30]}, "damaged"),
        ({"shape": [1 << 20, 1 << 20], "data_offsets": [0, 1 << 42]}, "truncated"),
        ({"shape": [2.0, 2]}, "damaged"),
        ({"shape": None}, "damaged"),
        ({"data_offsets": [-16, 0]}, "damaged"),
        ({"dtype": "C64", "shape": [2]}, "C64"),
        ({"shape": [4] + [1] * 99}, "impossible shape"),
    ],
)
def test_false_safetensors_headers(refusal, change, cause):
    entry = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16], **change}
    Path("in").write_bytes(safetensors_bytes({"q": entry}, bytes(16)))
    np.savez("rest.npz", k=0, v=0)
    assert cause in refusal("run", "in", "rest.npz")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"q,k,v\n1,2,3\n", "not an .npy, .npz or .safetensors"),
        (b"\x93NUMPY\x01\x00v\x00{'descr'", "no array for q, k, v"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ((1 << 60).to_bytes(8, "little") + b"{}", "damaged .safetensors"),
        ((3).to_bytes(8, "little") + b"{\xff}", "damaged .safetensors"),
    ],
)
def test_other_content_is_named(refusal, content, cause):
    Path("in.npz").write_bytes(content)
    assert cause in refusal("run", "in.npz")


@pytest.mark.parametrize("path", ["absent.npz", ".", "two\nlines.npz", ""])
def test_unreadable_paths(refusal, path):
    assert "cannot be read" in refusal("run", path)
