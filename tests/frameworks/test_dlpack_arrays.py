import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from optional import require
from support import assert_accurate, exact_attention, random_mask, random_qkv

import anyattn
from anyattn._frameworks import dlpack_arrays

pytestmark = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy exports DLPack 1 from version 2.1"
)


class Versioned:
    """An array of an unknown library: it has `__dlpack__` and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class Legacy(Versioned):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


class Edited(Versioned):
    """Exports what NumPy never would, by changing the fields of its capsule."""

    def __init__(self, array, major=1, **fields):
        super().__init__(array)
        self._major, self._fields = major, fields

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        address = dlpack_arrays._contents(capsule, b"dltensor_versioned")
        managed = dlpack_arrays._VersionedTensor.from_address(address)
        managed.major = self._major
        for name, value in self._fields.items():
            setattr(managed.tensor, name, value)
        return capsule


either_version = pytest.mark.parametrize("wrap", [Versioned, Legacy])


@either_version
def test_every_array_argument(wrap):
    q, k, v = random_qkv(4, 20, batch=2, heads=2)
    arrays = {
        "q": q,
        "k": k[:, :, ::-2],
        "v": v[:, :, 5:15],
        "mask": random_mask((4, 10)),
        "kv_lengths": np.array([10, 7], np.int32),
        "q_offset": np.array([3, -1]),
        "scale": np.array(0.5),
    }
    out = anyattn.attention(**{name: wrap(x) for name, x in arrays.items()}, causal=True)
    assert type(out) is np.ndarray
    assert_accurate(out, exact_attention(**arrays, causal=True)[0])


@either_version
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_dtypes(wrap, dtype):
    torch = require("torch")
    arrays = random_qkv(4, 20, dtype=dtype)
    tensors = [torch.tensor(x.astype(np.float64)).to(getattr(torch, dtype)) for x in arrays]
    out = anyattn.attention(*map(wrap, tensors))
    assert out.dtype == dtype
    assert_accurate(out, exact_attention(*arrays)[0])


def test_read_only_inputs():
    q, k, v = random_qkv(4, 20)
    k.flags.writeable = False
    assert_accurate(anyattn.attention(q, Versioned(k), v), exact_attention(q, k, v)[0])


def test_a_byte_offset_and_absent_strides():
    q, k, v = random_qkv(4, 20, heads=2)
    edited = Edited(k, data=k.ctypes.data - 256, byte_offset=256, strides=None)
    assert_accurate(anyattn.attention(q, edited, v), exact_attention(q, k, v)[0])


def test_out_is_written_and_returned():
    q, k, v = random_qkv(4, 20)
    buffer = np.zeros_like(q)
    out = Versioned(buffer)
    assert anyattn.attention(q, k, v, out=out) is out
    assert_accurate(buffer, exact_attention(q, k, v)[0])


def test_out_must_be_declared_writable():
    q, k, v = random_qkv(4, 20)
    read_only = np.zeros_like(q)
    read_only.flags.writeable = False
    for out in (Legacy(np.zeros_like(q)), Versioned(read_only)):
        with pytest.raises(anyattn.InputError, match=r"^out is not exported as writable"):
            anyattn.attention(q, k, v, out=out)


def test_an_array_api_library_gets_its_own_kind_on_its_own_device():
    class Standard(Versioned):
        def __init__(self, array, device):
            super().__init__(array)
            self.device = device

        def __array_namespace__(self):
            return SimpleNamespace(asarray=Standard)

    q, k, v = random_qkv(4, 20)
    out, lse = anyattn.attention(Standard(q, "cpu:1"), k, v, return_lse=True)
    assert (out.device, lse.device) == ("cpu:1", "cpu:1")
    assert_accurate(out._array, exact_attention(q, k, v)[0])


@either_version
def test_memory_is_held_while_borrowed_and_then_released(wrap):
    array = np.ones((4, 8), np.float32)
    alive = weakref.ref(array)
    borrowed = dlpack_arrays.borrow("q", wrap(array))
    del array
    gc.collect()
    assert alive() is not None
    del borrowed
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"major": 2}, "k uses DLPack 2"),
        ({"lanes": 4}, "k must be .* got dtype float32x4"),
        ({"code": 3}, "k must be .* got dtype DLPack type 3"),
        ({"device_type": 2, "device_id": 1}, "k is on device cuda:1 and q on cpu"),
    ],
)
def test_exports_that_cannot_be_read(fields, message):
    q, k, v = random_qkv(4, 20)
    with pytest.raises(anyattn.InputError, match=f"^{message}"):
        anyattn.attention(q, Edited(k, **fields), v)


def test_device_memory_is_never_read_as_host_memory():
    q, k, v = random_qkv(4, 20)
    with pytest.raises(anyattn.UnsupportedError, match="arrays on device cuda:0"):
        anyattn.attention(*(Edited(x, device_type=2) for x in (q, k, v)))
    with pytest.raises(anyattn.InputError, match=r"^kv_lengths must .* host memory"):
        anyattn.attention(q, k, v, kv_lengths=Edited(np.array([3]), device_type=2))


def test_a_producer_that_fails_or_returns_no_capsule():
    def refuse(**options):
        raise BufferError("deleted\nand a long story")

    q, k, _ = random_qkv(4, 20)
    with pytest.raises(anyattn.InputError, match=r"^v could not be exported .*: deleted\Z"):
        anyattn.attention(q, k, SimpleNamespace(__dlpack__=refuse))
    with pytest.raises(anyattn.InputError, match=r"^v.__dlpack__\(\) must return"):
        anyattn.attention(q, k, SimpleNamespace(__dlpack__=lambda **options: None))


class MlxArray(Legacy):
    """As in MLX 0.32: an unversioned capsule, and a namespace but no device."""

    is_traced = False

    def __array_namespace__(self):
        return sys.modules["mlx.core"]


@pytest.fixture
def mlx(monkeypatch):
    def asarray(values, dtype=None, *, copy=None):
        if values.dtype.name.startswith("float8"):
            raise RuntimeError("std::bad_cast")
        narrowed = np.float32 if values.dtype == np.float64 else values.dtype
        return MlxArray(values.astype(dtype or narrowed))

    def async_eval(array):
        if array.is_traced:
            raise ValueError("[async_eval] Not allowed inside a graph transformation.")

    core = SimpleNamespace(array=MlxArray, asarray=asarray, async_eval=async_eval)
    core.stop_gradient, core.float32, core.float64 = (lambda x: x), np.float32, np.float64
    monkeypatch.setitem(sys.modules, "mlx.core", core)


@pytest.mark.usefixtures("mlx")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_mlx_arrays_give_mlx_arrays_of_their_dtype(dtype):
    arrays = random_qkv(4, 20, dtype=dtype)
    out = anyattn.attention(*map(MlxArray, arrays))
    assert (type(out), out._array.dtype) == (MlxArray, dtype)
    assert_accurate(out._array, exact_attention(*arrays)[0])


@pytest.mark.usefixtures("mlx")
def test_what_mlx_cannot_follow_or_hold_is_refused():
    q, k, v = map(MlxArray, random_qkv(4, 20))
    with pytest.raises(anyattn.UnsupportedError, match="dtype float8_e4m3fn"):
        anyattn.quantise(k, "float8_e4m3fn")
    k.is_traced = True
    with pytest.raises(anyattn.UnsupportedError, match=r"^k is being traced by MLX"):
        anyattn.attention(q, k, v)
