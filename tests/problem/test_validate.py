"""Shapes, dtypes and devices: what is refused and how, and what a valid request becomes."""

import numpy as np
import pytest
from support import bfloat16

import anyattn
from anyattn._api import prepare


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def arguments(**changes):
    return {"q": zeros(2, 4, 3, 8), "k": zeros(2, 2, 5, 8), "v": zeros(2, 2, 5, 6), **changes}


REFUSED = [
    ({"q": zeros(8)}, r"q must be \(B, H, S, D\).* got shape \(8,\)"),
    ({"q": zeros(1, 2, 4, 3, 8)}, r"q must be .* got shape \(1, 2, 4, 3, 8\)"),
    ({"q": zeros(), "layout": "bshd"}, r"q must be \(B, S, H, D\).* got shape \(\)"),
    ({"k": zeros(2, 5, 8)}, r"k must have 4 axes.* got shape \(2, 5, 8\)"),
    ({"v": zeros(5, 6)}, r"v must have 4 axes.* got shape \(5, 6\)"),
    ({"k": zeros(1, 2, 5, 8)}, r"q, k and v must have the same batch size.* k \(1, 2, 5, 8\)"),
    ({"v": zeros(3, 2, 5, 6)}, r"q, k and v must have the same batch size.* v \(3, 2, 5, 6\)"),
    ({"v": zeros(2, 4, 5, 6)}, "k and v must have the same number of heads"),
    ({"v": zeros(2, 2, 4, 6)}, "k and v must have the same length"),
    ({"q": zeros(2, 3, 3, 8)}, "q's 3 heads must be a multiple of k's 2 heads"),
    ({"q": zeros(2, 1, 3, 8)}, "q's 1 heads must be a multiple of k's 2 heads"),
    ({"k": zeros(2, 0, 5, 8), "v": zeros(2, 0, 5, 6)}, "q's 4 heads .* k's 0 heads"),
    ({"layout": "bshd"}, "q's 3 heads .* k's 5 heads.* in layout \"bshd\""),
    ({"k": zeros(2, 2, 5, 7)}, "q and k must have the same head size"),
    ({"v": zeros(2, 2, 5, 0)}, "the head size of q, k and v must be at least 1"),
    ({"q": zeros(2, 4, 3, 0), "k": zeros(2, 2, 5, 0)}, "the head size of q, k and v"),
    ({"layout": "sbhd"}, 'layout must be "bhsd" or "bshd", got \'sbhd\''),
    ({"layout": None}, "layout must be"),
    ({"q": zeros(2, 4, 3, 8, dtype="int64")}, "q must be float64, .* got dtype int64"),
    ({"k": zeros(2, 2, 5, 8, dtype="complex64")}, "k must be .* got dtype complex64"),
    ({"v": zeros(2, 2, 5, 6, dtype=bool)}, "v must be .* got dtype bool"),
    ({"v": zeros(2, 2, 5, 6, dtype=object)}, "v must be .* got dtype object"),
    ({"k": zeros(2, 2, 5, 8, dtype=np.dtype("f4").newbyteorder())}, "k must be .* byte order"),
    ({"k": zeros(2, 2, 5, 8, dtype="float64")}, "k has dtype float64, wider than q's float32"),
    ({"v": zeros(2, 2, 5, 6, dtype="float64")}, "v has dtype float64, wider than q's float32"),
    ({"q": zeros(2, 4, 3, 8, dtype=bfloat16)}, "k has dtype float32, wider than q's bfloat16"),
    ({"mask": zeros(3, 5, dtype="int64")}, "mask must be boolean .* got dtype int64"),
    ({"mask": zeros(3, 5, dtype="uint8")}, "mask must be boolean .* got dtype uint8"),
    ({"mask": zeros(3, 4)}, r"mask must broadcast to .* \(2, 4, 3, 5\), got shape \(3, 4\)"),
    ({"mask": zeros(2, 5)}, r"mask must broadcast .* got shape \(2, 5\)"),
    ({"mask": zeros(2, 2, 3, 5)}, "mask must broadcast"),
    ({"mask": zeros(1, 2, 4, 3, 5)}, "mask must broadcast"),
    ({"mask": zeros(3, 0)}, "mask must broadcast"),
    ({"out_dtype": "int8"}, "out_dtype must be float64, .* got int8"),
    ({"out_dtype": "complex64"}, "out_dtype must be float64, .* got complex64"),
    ({"out": zeros(2, 4, 3, 8)}, r"out must have shape \(2, 4, 3, 6\), got \(2, 4, 3, 8\)"),
    ({"out": zeros(2, 4, 3, 6, dtype="float16")}, "out must have dtype float32, got float16"),
    ({"out": zeros(2, 4, 3, 6), "out_dtype": "float16"}, "out must have dtype float16"),
    ({"scale": 1e39}, r"scale must lie within .* got 1e\+39"),
    ({"scale": -1e39}, r"scale must lie within .* got -1e\+39"),
]


@pytest.mark.parametrize("function", [anyattn.attention, anyattn.explain])
@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[text[:40] for _, text in REFUSED])
def test_error_names_the_argument_and_what_it_got(function, changes, message):
    with pytest.raises(anyattn.InputError, match=f"^{message}"):
        function(**arguments(**changes))


def test_sizes_of_a_problem():
    problem = prepare(**arguments()).problem
    assert (problem.batch, problem.heads, problem.kv_heads, problem.group) == (2, 4, 2, 2)
    assert (problem.queries, problem.keys, problem.head_size, problem.value_size) == (3, 5, 8, 6)
    assert problem.scale == pytest.approx(8**-0.5)
    assert (problem.out_shape, problem.lse_shape) == ((2, 4, 3, 6), None)


@pytest.mark.parametrize(
    ("shape", "layout", "as_bhsd", "strides"),
    [
        ((3, 8), "bhsd", (1, 1, 3, 8), (0, 0, 32, 4)),
        ((3, 8), "bshd", (1, 1, 3, 8), (0, 0, 32, 4)),
        ((2, 3, 8), "bhsd", (1, 2, 3, 8), (0, 96, 32, 4)),
        ((2, 3, 8), "bshd", (1, 3, 2, 8), (0, 32, 96, 4)),
        ((5, 2, 3, 8), "bshd", (5, 3, 2, 8), (192, 32, 96, 4)),
    ],
)
def test_every_rank_and_layout_becomes_bhsd(shape, layout, as_bhsd, strides):
    x = zeros(*shape)
    problem = prepare(x, x, x, layout=layout).problem
    for form in (problem.q, problem.k, problem.v, problem.out):
        assert (form.shape, form.strides) == (as_bhsd, strides)


def test_a_mask_is_broadcast_by_strides_and_not_copied():
    mask = zeros(4, 1, 5, dtype=bool)
    call = prepare(**arguments(mask=mask))
    form = call.problem.options.mask
    assert (form.shape, form.strides) == ((2, 4, 3, 5), (0, 5, 0, 1))
    assert call.inputs.mask.address == mask.ctypes.data
