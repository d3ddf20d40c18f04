import numpy as np
import pytest
from optional import require
from support import FLOATING, assert_accurate, exact_attention, normal, random_qkv

import anyattn
from anyattn import InputError, UnsupportedError
from anyattn._api.quantising import quantise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LARGEST = {
    "int8": 127,
    "int32": 2**31 - 1,
    "float8_e4m3fn": 448,
    "float8_e4m3fnuz": 240,
    "float8_e5m2": 57344,
}
every_dtype = pytest.mark.parametrize("dtype", LARGEST)


def real(stored, scale):
    return stored.astype(np.float64) * scale


@pytest.mark.parametrize("source", FLOATING)
@pytest.mark.parametrize("dtype", [name for name in LARGEST if name != "int32"])
def test_each_value_gets_the_nearest_code_and_each_row_fills_the_range(dtype, source):
    x = (normal((2, 9, 16)) * np.logspace(-3, 3, 9)[:, None]).astype(source)
    stored, scale = quantise(x, dtype)
    assert (stored.dtype, scale.dtype) == (dtype, "float64" if source == "float64" else "float32")
    assert (np.abs(stored.astype(np.float64)).max(-1) == LARGEST[dtype]).all()
    codes = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    ratios = x.astype(np.float64) / scale
    nearest = np.abs(ratios[..., None] - codes[np.isfinite(codes)]).min(-1)
    assert (np.abs(stored.astype(np.float64) - ratios) <= nearest + 1e-6 * np.abs(ratios)).all()


@pytest.mark.parametrize(("source", "error"), [("float32", 1e-7), ("float64", 2.4e-10)])
def test_int32_keeps_its_precision_and_never_wraps(source, error):
    x = normal((500, 4), source)
    difference = np.abs(real(*quantise(x, "int32")) - x)
    assert (difference <= error * np.abs(x).max(-1, keepdims=True)).all()


@pytest.mark.parametrize(
    ("shape", "per", "layout", "scale_shape"),
    [
        ((2, 3, 5, 4), "token", "bhsd", (2, 3, 5, 1)),
        ((2, 3, 5, 4), "head", "bhsd", (2, 3, 1, 1)),
        ((2, 5, 3, 4), "head", "bshd", (2, 1, 3, 1)),
        ((5, 3, 4), "head", "bshd", (1, 3, 1)),
        ((5, 4), "head", "bshd", (1, 1)),
        ((2, 3, 5, 4), "tensor", "bhsd", (1, 1, 1, 1)),
        ((2, 3, 5, 4), "channel", "bhsd", (2, 3, 1, 4)),
        ((2, 5, 3, 4), "channel", "bshd", (2, 1, 3, 4)),
        ((5, 4), "channel", "bhsd", (1, 4)),
        ((1, 3, 1, 4), "tensor", "bhsd", (1, 1, 1, 1)),
        ((2, 5, 3, 4), "head", "bhsd", (2, 5, 1, 1)),
        ((2, 3, 0, 4), "head", "bhsd", (2, 3, 1, 1)),
    ],
)
def test_what_shares_a_scale(shape, per, layout, scale_shape):
    x = normal(shape)
    stored, scale = quantise(x, "int8", per=per, layout=layout)
    assert (stored.shape, scale.shape) == (shape, scale_shape)
    assert (np.abs(real(stored, scale) - x) <= 0.5001 * scale).all()
    if x.size:
        shared = tuple(axis for axis, length in enumerate(scale_shape) if length == 1)
        np.testing.assert_allclose(scale, np.abs(x).max(shared, keepdims=True) / 127, 1e-7)


@every_dtype
def test_zeros_get_a_scale_of_one(dtype):
    stored, scale = quantise(np.array([[0, -0.0], [0, 3]], np.float32), dtype)
    assert scale[0, 0] == 1
    np.testing.assert_allclose(real(stored, scale), [[0, 0], [0, 3]], rtol=1e-6)


@every_dtype
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_the_largest_values_come_back_finite(dtype, source):
    x = np.finfo(source).max * np.array([[1, -1, 0.5]], source)
    stored, scale = quantise(x, dtype)
    np.testing.assert_allclose(stored.astype(source) * scale, x, rtol=0.01)


@every_dtype
def test_tiny_values_never_get_a_denormal_scale(dtype):
    tiny = np.finfo(np.float32).tiny
    stored, scale = quantise(np.array([[4 * tiny, 0], [1e-45, 0]], np.float32), dtype)
    assert (scale == tiny).all()
    assert stored.astype(np.float64).tolist() == [[4, 0], [0, 0]]


@every_dtype
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_marks_its_token_or_is_refused(dtype, bad):
    x = np.array([[1, bad], [1, -1]], np.float32)
    stored, scale = quantise(x, dtype)
    assert not stored[0].astype(np.float64).any()
    np.testing.assert_allclose(real(stored, scale), [[np.nan, np.nan], [1, -1]], rtol=1e-6)
    for per in ("channel", "head", "tensor"):
        with pytest.raises(InputError, match="a scale for each token"):
            quantise(x, dtype, per=per)


@pytest.mark.parametrize(
    ("dtype", "per", "layout", "source"),
    [
        ("int8", "token", "bshd", "float64"),
        ("int32", "tensor", "bhsd", "float32"),
        ("float8_e4m3fn", "head", "bshd", "bfloat16"),
    ],
)
def test_attention_takes_the_results_as_they_are(dtype, per, layout, source):
    arrays = random_qkv(5, 30, batch=2, heads=4, kv_heads=2, dtype=source)
    arrays = [x.swapaxes(1, 2) if layout == "bshd" else x for x in arrays]
    pairs = [quantise(x, dtype, per=per, layout=layout) for x in arrays]
    stored, scales = zip(*pairs, strict=True)
    options = dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))
    out = anyattn.attention(*stored, **options, layout=layout)
    assert_accurate(out, exact_attention(*(real(*pair) for pair in pairs), layout=layout)[0])


@pytest.mark.parametrize("spoilt", ["k", "v"])
def test_a_marked_token_shows_in_the_queries_that_see_it(spoilt):
    q, k, v = random_qkv(4, 4)
    (k if spoilt == "k" else v)[0, 0, 2, 1] = np.nan
    (k, k_scale), (v, v_scale) = quantise(k, "int8"), quantise(v, "int8")
    out = anyattn.attention(q, k, v, k_scale=k_scale, v_scale=v_scale, causal=True)
    assert np.isnan(out).any(-1).ravel().tolist() == [False, False, True, True]


@every_dtype
def test_torch(dtype):
    torch = require("torch")
    x = torch.tensor(normal((3, 8, 5))).bfloat16().transpose(1, 2)
    stored, scale = quantise(x, getattr(torch, dtype))
    assert (stored.dtype, scale.dtype) == (getattr(torch, dtype), torch.float32)
    expected = real(*quantise(x.float().numpy(), dtype))
    np.testing.assert_equal((stored.double() * scale).numpy(), expected)
    with pytest.raises(UnsupportedError, match="x requires gradients"):
        quantise(x.requires_grad_(), dtype)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": [[1.0]]}, "x must be a NumPy array"),
        ({"x": np.ones((2, 2), np.int8)}, "got dtype int8"),
        ({"x": np.ones(3)}, "2 to 4 axes"),
        ({"dtype": "float16"}, "int8, int32, float8_e4m3fn"),
        ({"dtype": "fp8"}, "dtype must be"),
        ({"per": "page"}, "per must be"),
        ({"layout": "sbhd"}, "layout must be"),
    ],
)
def test_bad_arguments(change, cause):
    with pytest.raises(InputError, match=cause):
        quantise(**{"x": np.ones((2, 2)), "dtype": "int8", **change})
