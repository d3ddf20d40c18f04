import copy
import pickle

import numpy as np
import pytest
from support import assert_accurate, exact_attention, normal, random_mask, random_qkv

import anyattn
from anyattn import webgpu

pytestmark = pytest.mark.usefixtures("device")

INDICES = [..., 1, (-1, 2, 3), (slice(None), slice(1, 4)), (..., slice(None, None, -2)), slice(0)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_views_read_and_write_as_numpys_do(dtype, index):
    values = (normal((3, 5, 7)) * 20).astype(dtype)
    array = webgpu.to_device(values)
    np.testing.assert_array_equal(array[index].numpy(), values[index], strict=True)
    array[index] = values[index] = (normal(values[index].shape, seed=1) * 20).astype(dtype)
    np.testing.assert_array_equal(np.asarray(array), values, strict=True)


def test_numbers_broadcasts_and_overlapping_views_can_be_written():
    values = normal((4, 6))
    array = webgpu.to_device(values)
    for each in (array, values):
        each[0] = 2.5
        each[2:, :3] = np.array([1.0, 2.0, 3.0])
        each[1:] = each[:-1]
        each.swapaxes(0, 1)[5] = each.reshape((-1, 4))[2]
    np.testing.assert_array_equal(array.numpy(), values)
    assert array.numpy().flags.writeable
    assert array[0, 0].item() == 2.5


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_has_memory_of_its_own(clone):
    array = webgpu.zeros(6).reshape(2, 3)
    twin = clone(array)
    twin[1] = 1
    assert (len(twin), bool(twin[1, 0]), bool(array[1, 0])) == (2, True, False)


def test_a_cache_is_uploaded_once_and_grows_in_place(device, monkeypatch):
    q, k, v = random_qkv(70, 70, batch=2, heads=8, kv_heads=2)
    k_cache, v_cache = (webgpu.zeros((2, 2, 4096, 8)) for _ in "kv")
    k_cache[:, :, :62], v_cache[:, :, :62] = k[:, :, :62], v[:, :, :62]
    uploaded, upload = [], device.upload
    monkeypatch.setattr(
        device, "upload", lambda x, *rest: uploaded.append(x.nbytes) or upload(x, *rest)
    )
    steps = []
    for n in range(62, 70):
        k_cache[:, :, n], v_cache[:, :, n] = k[:, :, n], webgpu.to_device(v[:, :, n])
        query = webgpu.to_device(q[:, :, n : n + 1])
        steps.append(
            anyattn.attention(query, k_cache, v_cache, kv_lengths=n + 1, return_lse=True)[0]
        )
    assert max(uploaded) <= q[:, :, 0].nbytes
    assert isinstance(steps[0], webgpu.DeviceArray)
    out = np.concatenate([step.numpy() for step in steps], axis=2)
    assert_accurate(out, exact_attention(q, k, v, causal=True)[0][:, :, 62:])


def within(values, start, gap):
    """A view on the device whose rows are `gap` apart and begin `start` elements in."""
    size = values.shape[-1]
    wider = np.full((*values.shape[:-1], size + gap), np.nan, values.dtype)
    wider[..., start : start + size] = values
    whole = webgpu.to_device(wider)
    return whole, whole[..., start : start + size]


@pytest.mark.parametrize("queries", [2, 20])
def test_each_view_gets_the_width_that_its_place_allows(queries):
    q, k, v = random_qkv(queries, 72, heads=2, head_size=16, dtype="float16")
    mask = random_mask((queries, 72), "float16")
    places = {"q": (q, 0, 4), "k": (k, 8, 8), "v": (v, 2, 8), "mask": (mask, 0, 2)}
    call = {name: within(*place)[1] for name, place in places.items()}
    around, call["out"] = within(q, 1, 3)
    widths = anyattn.explain(**call).vector_widths
    assert widths == {"q": 4, "k": 8, "v": 2, "mask": 2, "out": 1}
    assert anyattn.attention(**call) is call["out"]
    assert_accurate(call["out"].numpy(), exact_attention(q, k, v, mask=mask)[0])
    assert np.isnan(around.numpy()[..., [0, 17, 18]]).all()


def test_scales_slopes_and_sinks_may_be_on_the_device():
    arrays = dict(zip("qkv", random_qkv(4, 50, heads=2), strict=True))
    arrays |= {"k_scale": normal((2, 50, 1)), "alibi_slopes": normal(2) / 9, "sinks": normal(2)}
    out = anyattn.attention(**{name: webgpu.to_device(x) for name, x in arrays.items()})
    assert_accurate(out.numpy(), exact_attention(**arrays)[0])


def test_tables_may_be_on_the_device():
    arrays = random_qkv(4, 50, heads=2)
    tables = [normal((100, 2), "float16"), np.arange(100, dtype=np.int32) % 3, normal(100) > -1]

    def options(place):
        bias, kinds, kept = (anyattn.table(place(x)[::-2]) for x in tables)
        return {
            "score_mod": lambda score, b, h, i, j: score + bias[j, h],
            "mask_mod": lambda b, h, i, j: (kinds[i] == kinds[j]) & kept[j],
        }

    out = anyattn.attention(*map(webgpu.to_device, arrays), **options(webgpu.to_device))
    exact = anyattn.attention(*arrays, **options(np.asarray), backend="reference")
    assert_accurate(out.numpy(), exact.astype(np.float64))
    with pytest.raises(anyattn.InputError, match="on device webgpu and q on cpu"):
        anyattn.attention(*arrays, **options(webgpu.to_device))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: webgpu.to_device(np.zeros(3)), "must be float32, .*got float64"),
        (lambda x: webgpu.to_device([1.0]), "must be a NumPy array"),
        (lambda x: webgpu.zeros((1,) * 5), "at most 4 axes"),
        (lambda x: webgpu.zeros((2, -1)), "each length of shape"),
        (lambda x: x[[0, 1]], "ints, slices and"),
        (lambda x: x.swapaxes(0, 2), "each axis"),
        (lambda x: x[:, 1:].reshape((-1,)), "only a contiguous array"),
        (lambda x: x.__setitem__(0, np.zeros(7, np.float32)), "must broadcast"),
        (lambda x: x.__setitem__(0, np.zeros(8, np.int8)), "array's dtype float32"),
        (lambda x: anyattn.attention(x.numpy(), x, x), "k is on device webgpu and q on cpu"),
        (lambda x: anyattn.attention(x, x, x, out=x), "out overlaps q"),
        (lambda x: anyattn.attention(x, x, x, kv_lengths=x[0, :1]), "in host memory"),
    ],
)
def test_bad_input(action, message):
    with pytest.raises(anyattn.InputError, match=message):
        action(webgpu.zeros((4, 8)))


def test_what_cannot_be_done_says_so(device):
    x = webgpu.zeros((4, 8))
    with pytest.raises(IndexError, match="out of range"):
        x[4]
    with pytest.raises(anyattn.UnsupportedError, match="back ends that do: webgpu"):
        anyattn.attention(x, x, x, backend="cpu")
    results = webgpu.zeros((5, 8))
    with pytest.raises(anyattn.UnsupportedError, match="views of one device array"):
        anyattn.attention(x, x, x, out=results[:4], sinks=results[4, :1])
    with pytest.raises(anyattn.UnsupportedError, match="holds at most"):
        webgpu.zeros((device.largest_buffer // 1024, 1024))
